{{- range $shard := include "glm-offload.shards" . | fromJsonArray }}
{{- with $shard.autoscaling }}
{{- if .enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "glm-offload.metadata" (dict "root" $ "shard" $shard) | nindent 2 }}
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: {{ $shard.name }}
  minReplicas: {{ .minReplicas | int }}
  maxReplicas: {{ .maxReplicas | int }}
  metrics:
    - type: Pods
      pods:
        metric:
          name: {{ include "glm-offload.queueMetric" $ }}
        target:
          type: AverageValue
          averageValue: {{ .targetQueueMicroseconds | int | quote }}
  {{- with .behavior }}
  behavior:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
{{- end }}
{{- end }}
