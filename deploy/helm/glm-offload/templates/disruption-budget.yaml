{{- if .Values.podDisruptionBudget.enabled }}
{{- range $shard := include "glm-offload.shards" . | fromJsonArray }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "glm-offload.metadata" (dict "root" $ "shard" $shard) | nindent 2 }}
spec:
  maxUnavailable: {{ $.Values.podDisruptionBudget.maxUnavailable }}
  # A pod that is still downloading serves no one, and need not hold up a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- toYaml $shard.selector | nindent 6 }}
{{- end }}
{{- end }}
