# Compose loads this file as it is. The chart replaces the job selector and the latency threshold.
groups:
  - name: glm-offload
    rules:
      - alert: GlmOffloadDown
        # Both sides have the same labels, so a server that keeps restarting does not reset the wait.
        expr: |
          max by (namespace, job) (glm_offload_ready{job="glm-offload"}) == 0
          or absent(glm_offload_ready{job="glm-offload"})
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: No replica of {{ $labels.job }} is ready.

      - alert: GlmOffloadReplicaDown
        expr: up{job="glm-offload"} == 0 or glm_offload_ready{job="glm-offload"} == 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} is unreachable or still loading."

      - alert: GlmOffloadErrors
        # The other codes are shedding, or callers' own mistakes.
        expr: |
          sum by (namespace, job) (rate(glm_offload_requests_total{job="glm-offload", code=~"UNAVAILABLE|DEADLINE_EXCEEDED|INTERNAL|UNKNOWN|DATA_LOSS"}[5m]))
          / sum by (namespace, job) (rate(glm_offload_requests_total{job="glm-offload"}[5m]))
          > 0.01
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.job }} fails {{ $value | humanizePercentage }} of its requests."

      - alert: GlmOffloadShedding
        expr: |
          sum by (namespace, job) (rate(glm_offload_requests_total{job="glm-offload", code="RESOURCE_EXHAUSTED"}[5m]))
          / sum by (namespace, job) (rate(glm_offload_requests_total{job="glm-offload"}[5m]))
          > 0.01
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.job }} refuses {{ $value | humanizePercentage }} of its requests for lack of room."

      - alert: GlmOffloadSlow
        expr: |
          histogram_quantile(0.99, sum by (namespace, job, le) (rate(glm_offload_request_seconds_bucket{job="glm-offload"}[5m])))
          > 1 # seconds
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "1% of the requests to {{ $labels.job }} take over {{ $value | humanizeDuration }}."

      - alert: GlmOffloadMixedWeights
        # Longer than a rollout takes.
        expr: |
          count by (namespace, job) (count by (namespace, job, fingerprint) (glm_offload_model_info{job="glm-offload"}))
          > 1
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: The replicas of {{ $labels.job }} hold {{ $value }} different sets of weights.
