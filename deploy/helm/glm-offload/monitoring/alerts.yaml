# Compose loads this file as it is. The chart copies the first group for each shard, and replaces the job
# selector and the latency threshold. The label "shard" is optional, and comes from the scrape configuration.
groups:
  - name: glm-offload
    rules:
      - alert: GlmOffloadDown
        # Both sides have the same labels, so a server that keeps restarting does not reset the wait.
        expr: |
          max by (namespace, job, shard) (glm_offload_ready{job="glm-offload"} or 0 * up{job="glm-offload"}) == 0
          or absent(glm_offload_ready{job="glm-offload"}) and absent(up{job="glm-offload"})
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: No replica of {{ $labels.job }}{{ with $labels.shard }} shard {{ . }}{{ end }} is ready.

      - alert: GlmOffloadReplicaDown
        expr: up{job="glm-offload"} == 0 or glm_offload_ready{job="glm-offload"} == 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} is unreachable or still loading."

      - alert: GlmOffloadErrors
        # The other codes are shedding, or callers' own mistakes. A flood of refused callers must not hide errors.
        expr: |
          sum by (namespace, job, shard) (rate(glm_offload_requests_total{job="glm-offload", code=~"UNAVAILABLE|DEADLINE_EXCEEDED|INTERNAL|UNKNOWN|DATA_LOSS"}[5m]))
          / sum by (namespace, job, shard) (rate(glm_offload_requests_total{job="glm-offload", code!~"UNAUTHENTICATED|FAILED_PRECONDITION"}[5m]))
          > 0.01
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.job }}{{ with $labels.shard }} shard {{ . }}{{ end }} fails {{ $value | humanizePercentage }} of its requests."

      - alert: GlmOffloadShedding
        # gRPC hides most of the calls that it sheds, so any that keep being counted are enough. They
        # have no layer. One burst ages out before the wait ends.
        expr: |
          sum by (namespace, job, shard) (rate(glm_offload_requests_total{job="glm-offload", code="RESOURCE_EXHAUSTED"}[5m]))
          / sum by (namespace, job, shard) (rate(glm_offload_requests_total{job="glm-offload", code!~"UNAUTHENTICATED|FAILED_PRECONDITION"}[5m]))
          > 0.01
          or
          sum by (namespace, job, shard) (rate(glm_offload_requests_total{job="glm-offload", code="RESOURCE_EXHAUSTED", layer="other"}[4m]))
          / sum by (namespace, job, shard) (rate(glm_offload_requests_total{job="glm-offload"}[4m]))
          > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.job }}{{ with $labels.shard }} shard {{ . }}{{ end }} refuses {{ $value | humanizePercentage }} of its requests for lack of room."

      - alert: GlmOffloadRefusedCallers
        # Not a share, since a caller that is locked out calls rarely. One refusal ages out before the wait ends.
        expr: |
          sum by (namespace, job, shard, code) (rate(glm_offload_requests_total{job="glm-offload", code=~"UNAUTHENTICATED|FAILED_PRECONDITION"}[10m]))
          > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.job }}{{ with $labels.shard }} shard {{ . }}{{ end }} keeps refusing callers
            {{ if eq $labels.code "UNAUTHENTICATED" }}for their token{{ else }}that expect other weights{{ end }}.

      - alert: GlmOffloadSlow
        expr: |
          histogram_quantile(0.99, sum by (namespace, job, shard, le) (rate(glm_offload_request_seconds_bucket{job="glm-offload"}[5m])))
          > 1 # seconds
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "1% of the requests to {{ $labels.job }}{{ with $labels.shard }} shard {{ . }}{{ end }} take over {{ $value | humanizeDuration }}."

      - alert: GlmOffloadMixedWeights
        # A fingerprint covers the served layers, so only replicas of the same layers are compared.
        # The wait is longer than a rollout takes.
        expr: |
          count by (namespace, job, shard, layers) (
            count by (namespace, job, shard, layers, fingerprint) (glm_offload_model_info{job="glm-offload"})
          )
          > 1
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: The replicas of {{ $labels.job }}{{ with $labels.layers }} with layers {{ . }}{{ end }} hold {{ $value }} different sets of weights.

  # For a shard that no target's label names, only the past tells that its layers should be there.
  - name: glm-offload-lost-shards
    interval: 1m
    rules:
      - alert: GlmOffloadShardDown
        # A server that is not ready had a layer that no ready one has. Comparing single layers lets them move
        # between shards; tokens_total lists them from the time they load. The first and last conditions
        # leave to GlmOffloadDown what it can see: a labelled shard, and a whole job.
        expr: |
          group by (namespace, job, layers) (
            last_over_time(glm_offload_model_info{job="glm-offload"}[1d])
            unless on (namespace, job, shard) up{job="glm-offload", shard!=""}
            and on (namespace, job, instance) (
              last_over_time(glm_offload_tokens_total{job="glm-offload"}[1d])
              unless on (namespace, job, instance) glm_offload_ready{job="glm-offload"} == 1
              unless on (namespace, job, layer) (
                glm_offload_tokens_total{job="glm-offload"}
                and on (namespace, job, instance) glm_offload_ready{job="glm-offload"} == 1
              )
            )
          )
          and on (namespace, job) glm_offload_ready{job="glm-offload"} == 1
        for: 2m
        labels:
          severity: critical
          shard: "{{ $labels.layers }}"
        annotations:
          summary: No replica of {{ $labels.job }} with layers {{ $labels.layers }} is ready.
