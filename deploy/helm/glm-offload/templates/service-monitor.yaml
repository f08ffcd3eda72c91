{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "glm-offload.metadata" (dict "root" . "labels" .Values.serviceMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "glm-offload.selector" . | nindent 6 }}
      app.kubernetes.io/component: headless
  endpoints:
    - port: http
      interval: {{ .Values.serviceMonitor.interval }}
      relabelings:
        - action: replace
          targetLabel: job
          replacement: {{ include "glm-offload.name" . }}
{{- end }}
