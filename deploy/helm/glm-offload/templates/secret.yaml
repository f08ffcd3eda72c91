{{- if and .Values.auth.enabled (not .Values.auth.existingSecret) }}
{{- $current := lookup "v1" "Secret" .Release.Namespace (include "glm-offload.tokenSecret" .) }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "glm-offload.metadata" (dict "root" . "suffix" "-token") | nindent 2 }}
data:
  token: {{ .Values.auth.token | default "" | b64enc | default (dig "data" "token" "" $current) | default (randAlphaNum 43 | b64enc) | quote }}
{{- end }}
