{{- $autoscaled := include "glm-offload.autoscaled" . }}
{{- if or .Values.prometheusRule.enabled $autoscaled }}
{{- $series := include "glm-offload.series" . }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "glm-offload.metadata" (dict "root" . "labels" (merge dict .Values.prometheusRule.labels .Values.serviceMonitor.labels)) | nindent 2 }}
spec:
  groups:
    {{- if .Values.prometheusRule.enabled }}
    {{- /* With its own copy of the rules, a shard that has no pod is missed by name. */}}
    {{- range $shard := include "glm-offload.shards" . | fromJsonArray }}
    {{- $alerts := $.Files.Get "monitoring/alerts.yaml"
          | replace "job=\"glm-offload\"" $shard.series
          | replace "> 1 # seconds" (print "> " $.Values.prometheusRule.latencySeconds) }}
    {{- $group := first (fromYaml $alerts).groups }}
    {{- if $shard.sharded }}{{ $_ := set $group "name" $shard.name }}{{ end }}
    {{- toYaml (list $group) | nindent 4 }}
    {{- end }}
    {{- end }}
    {{- if $autoscaled }}
    - name: glm-offload-autoscaling
      interval: {{ .Values.serviceMonitor.interval }}
      rules:
        # An idle pod gives 0, not NaN, so that it counts towards scaling down.
        - record: {{ include "glm-offload.queueMetric" . }}
          expr: |
            1e6 * sum by (namespace, pod) (rate(glm_offload_queue_seconds_sum{ {{- $series -}} }[1m]))
            / clamp_min(sum by (namespace, pod) (rate(glm_offload_queue_seconds_count{ {{- $series -}} }[1m])), 0.001)
    {{- end }}
{{- end }}
