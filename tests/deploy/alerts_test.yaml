rule_files:
  - ../../deploy/helm/glm-offload/monitoring/alerts.yaml
evaluation_interval: 1m

tests:
  - name: a healthy service whose callers make mistakes, beside another job in trouble
    interval: 1m
    input_series:
      - {series: 'up{job="glm-offload", instance="a"}', values: 1x90}
      - {series: 'up{job="other", instance="b"}', values: 0x90}
      - {series: 'glm_offload_ready{job="glm-offload", instance="a"}', values: 1x90}
      - {series: 'glm_offload_model_info{job="glm-offload", instance="a", fingerprint="1"}', values: 1x90}
      - {series: 'glm_offload_model_info{job="glm-offload", instance="c", fingerprint="1"}', values: 1x90}
      - {series: 'glm_offload_requests_total{job="glm-offload", code="OK"}', values: 0+882x90}
      - {series: 'glm_offload_requests_total{job="glm-offload", code="INVALID_ARGUMENT"}', values: 0+100x90}
      - {series: 'glm_offload_requests_total{job="glm-offload", code="UNAVAILABLE"}', values: 0+9x90}
      - {series: 'glm_offload_requests_total{job="glm-offload", code="RESOURCE_EXHAUSTED"}', values: 0+9x90}
      - {series: 'glm_offload_requests_total{job="other", code="INTERNAL"}', values: 0+1000x90}
      - {series: 'glm_offload_request_seconds_bucket{job="glm-offload", le="1"}', values: 0+995x90}
      - {series: 'glm_offload_request_seconds_bucket{job="glm-offload", le="5"}', values: 0+1000x90}
      - {series: 'glm_offload_request_seconds_bucket{job="glm-offload", le="+Inf"}', values: 0+1000x90}
    promql_expr_test:
      - {expr: "count_over_time(ALERTS[90m])", eval_time: 90m, exp_samples: []}

  - name: an idle service
    interval: 1m
    input_series:
      - {series: 'glm_offload_ready{job="glm-offload"}', values: 1x30}
      - {series: 'glm_offload_requests_total{job="glm-offload", code="OK"}', values: 5x30}
      - {series: 'glm_offload_requests_total{job="glm-offload", code="INTERNAL"}', values: 5x30}
      - {series: 'glm_offload_request_seconds_bucket{job="glm-offload", le="1"}', values: 0x30}
      - {series: 'glm_offload_request_seconds_bucket{job="glm-offload", le="+Inf"}', values: 10x30}
    promql_expr_test:
      - {expr: "count_over_time(ALERTS[30m])", eval_time: 30m, exp_samples: []}

  - name: the only replica keeps restarting
    interval: 1m
    input_series:
      - {series: 'glm_offload_ready{job="glm-offload", instance="a"}', values: 1 0 stale 0 stale 1}
    alert_rule_test:
      - {alertname: GlmOffloadDown, eval_time: 2m}
      - alertname: GlmOffloadDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {job: glm-offload, severity: critical}
            exp_annotations: {summary: No replica of glm-offload is ready.}
      - {alertname: GlmOffloadDown, eval_time: 5m}

  - name: of three replicas, one is gone and one never loads
    interval: 1m
    input_series:
      - {series: 'up{job="glm-offload", instance="gone"}', values: 0x20}
      - {series: 'glm_offload_ready{job="glm-offload", instance="loading"}', values: 0x20}
      - {series: 'glm_offload_ready{job="glm-offload", instance="ready"}', values: 1x20}
    alert_rule_test:
      - {alertname: GlmOffloadDown, eval_time: 15m}
      - {alertname: GlmOffloadReplicaDown, eval_time: 14m}
      - alertname: GlmOffloadReplicaDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: glm-offload, instance: gone, severity: warning}
            exp_annotations: {summary: gone is unreachable or still loading.}
          - exp_labels: {job: glm-offload, instance: loading, severity: warning}
            exp_annotations: {summary: loading is unreachable or still loading.}

  - name: an overloaded service
    interval: 1m
    input_series:
      - {series: 'glm_offload_requests_total{job="glm-offload", code="OK"}', values: 0+930x20}
      - {series: 'glm_offload_requests_total{job="glm-offload", code="DEADLINE_EXCEEDED"}', values: 0+15x20}
      - {series: 'glm_offload_requests_total{job="glm-offload", code="UNAVAILABLE"}', values: 0+5x20}
      - {series: 'glm_offload_requests_total{job="glm-offload", code="RESOURCE_EXHAUSTED"}', values: 0+50x20}
      - {series: 'glm_offload_request_seconds_bucket{job="glm-offload", le="1"}', values: 0+980x20}
      - {series: 'glm_offload_request_seconds_bucket{job="glm-offload", le="5"}', values: 0+1000x20}
      - {series: 'glm_offload_request_seconds_bucket{job="glm-offload", le="+Inf"}', values: 0+1000x20}
    alert_rule_test:
      - {alertname: GlmOffloadErrors, eval_time: 5m}
      - alertname: GlmOffloadErrors
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: glm-offload, severity: critical}
            exp_annotations: {summary: glm-offload fails 2% of its requests.}
      - {alertname: GlmOffloadShedding, eval_time: 5m}
      - alertname: GlmOffloadShedding
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: glm-offload, severity: warning}
            exp_annotations: {summary: glm-offload refuses 5% of its requests for lack of room.}
      - {alertname: GlmOffloadSlow, eval_time: 10m}
      - alertname: GlmOffloadSlow
        eval_time: 11m
        exp_alerts:
          - exp_labels: {job: glm-offload, severity: warning}
            exp_annotations: {summary: 1% of the requests to glm-offload take over 3s.}

  - name: replicas that fetched different commits
    interval: 1m
    input_series:
      - {series: 'glm_offload_model_info{job="glm-offload", instance="a", fingerprint="1"}', values: 1x60}
      - {series: 'glm_offload_model_info{job="glm-offload", instance="b", fingerprint="2"}', values: 1x60}
    alert_rule_test:
      - {alertname: GlmOffloadMixedWeights, eval_time: 59m}
      - alertname: GlmOffloadMixedWeights
        eval_time: 60m
        exp_alerts:
          - exp_labels: {job: glm-offload, severity: warning}
            exp_annotations: {summary: The replicas of glm-offload hold 2 different sets of weights.}
