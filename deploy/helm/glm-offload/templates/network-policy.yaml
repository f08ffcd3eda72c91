{{- with .Values.networkPolicy }}
{{- if .enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "glm-offload.metadata" (dict "root" $) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "glm-offload.selector" $ | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    {{- /* A rule with no peers would admit everyone. */}}
    {{- range $port, $peers := dict "grpc" .callers "http" .scrapers }}
    {{- if $peers }}
    - ports: [{protocol: TCP, port: {{ $port }}}]
      from:
        {{- toYaml $peers | nindent 8 }}
    {{- end }}
    {{- end }}
  {{- with .egress }}
  egress:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
{{- end }}
