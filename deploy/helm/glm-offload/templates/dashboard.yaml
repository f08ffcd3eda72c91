{{- if .Values.dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "glm-offload.metadata" (dict "root" . "suffix" "-dashboard" "labels" .Values.dashboard.labels) | nindent 2 }}
data:
  glm-offload.json: {{ .Files.Get "monitoring/dashboard.json" | quote }}
{{- end }}
