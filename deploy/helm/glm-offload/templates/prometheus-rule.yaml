{{- if or .Values.prometheusRule.enabled .Values.autoscaling.enabled }}
{{- $series := include "glm-offload.series" . }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "glm-offload.metadata" (dict "root" . "labels" (merge dict .Values.prometheusRule.labels .Values.serviceMonitor.labels)) | nindent 2 }}
spec:
  groups:
    {{- if .Values.prometheusRule.enabled }}
    {{- $alerts := .Files.Get "monitoring/alerts.yaml"
          | replace "job=\"glm-offload\"" $series
          | replace "> 1 # seconds" (print "> " .Values.prometheusRule.latencySeconds) }}
    {{- toYaml (fromYaml $alerts).groups | nindent 4 }}
    {{- end }}
    {{- if .Values.autoscaling.enabled }}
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
