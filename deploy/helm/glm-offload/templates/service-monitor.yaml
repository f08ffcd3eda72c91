{{- if .Values.serviceMonitor.enabled }}
{{- range $shard := include "glm-offload.shards" . | fromJsonArray }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "glm-offload.metadata" (dict "root" $ "shard" $shard "labels" $.Values.serviceMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- toYaml $shard.selector | nindent 6 }}
      app.kubernetes.io/component: headless
  endpoints:
    - port: http
      interval: {{ $.Values.serviceMonitor.interval }}
      relabelings:
        - action: replace
          targetLabel: job
          replacement: {{ include "glm-offload.name" $ }}
        {{- if $shard.sharded }}
        {{- /* The server can name its layers only once they have loaded. */}}
        - action: replace
          targetLabel: shard
          replacement: {{ quote $shard.layers }}
        {{- end }}
{{- end }}
{{- end }}
