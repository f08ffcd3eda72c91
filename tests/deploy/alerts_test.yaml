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

  - name: gRPC sheds a few calls, on one shard for good and on the other once
    interval: 1m
    input_series:
      - {series: 'glm_offload_requests_total{job="glm-offload", shard="0", code="OK"}', values: 0+999x20}
      - {series: 'glm_offload_requests_total{job="glm-offload", shard="0", code="RESOURCE_EXHAUSTED", layer="other"}', values: 0+1x20}
      - {series: 'glm_offload_requests_total{job="glm-offload", shard="1", code="OK"}', values: 0+999x20}
      - {series: 'glm_offload_requests_total{job="glm-offload", shard="1", code="RESOURCE_EXHAUSTED", layer="other"}', values: 0x3 1x16}
    promql_expr_test:
      - expr: group by (shard) (count_over_time(ALERTS{alertname="GlmOffloadShedding", alertstate="firing"}[20m]))
        eval_time: 20m
        exp_samples: [{labels: '{shard="0"}', value: 1}]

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

  - name: shards are not mixed weights, but replicas of one are
    interval: 1m
    input_series:
      - {series: 'glm_offload_model_info{job="glm-offload", instance="a", layers="0-20", fingerprint="1"}', values: 1x60}
      - {series: 'glm_offload_model_info{job="glm-offload", instance="b", layers="21-45", fingerprint="2"}', values: 1x60}
      - {series: 'glm_offload_model_info{job="glm-offload", instance="c", layers="21-45", fingerprint="3"}', values: 1x60}
    alert_rule_test:
      - alertname: GlmOffloadMixedWeights
        eval_time: 60m
        exp_alerts:
          - exp_labels: {job: glm-offload, layers: 21-45, severity: warning}
            exp_annotations: {summary: The replicas of glm-offload with layers 21-45 hold 2 different sets of weights.}

  - name: labelled shards that never loaded, beside one that has a replica left
    interval: 1m
    input_series:
      - {series: 'glm_offload_ready{job="glm-offload", shard="0", instance="a"}', values: 1x5}
      - {series: 'up{job="glm-offload", shard="0", instance="b"}', values: 0x5}
      - {series: 'glm_offload_ready{job="glm-offload", shard="1", instance="loading"}', values: 0x5}
      - {series: 'up{job="glm-offload", shard="1", instance="loading"}', values: 1x5}
      - {series: 'up{job="glm-offload", shard="2", instance="unreachable"}', values: 0x5}
    alert_rule_test:
      - alertname: GlmOffloadDown
        eval_time: 2m
        exp_alerts:
          - exp_labels: {job: glm-offload, shard: "1", severity: critical}
            exp_annotations: {summary: No replica of glm-offload shard 1 is ready.}
          - exp_labels: {job: glm-offload, shard: "2", severity: critical}
            exp_annotations: {summary: No replica of glm-offload shard 2 is ready.}

  - name: an unlabelled shard vanishes, comes back loading under another address, and gets ready
    interval: 1m
    input_series:
      - {series: 'glm_offload_ready{job="glm-offload", instance="a"}', values: 1x130}
      - {series: 'glm_offload_tokens_total{job="glm-offload", instance="a", layer="0"}', values: 0x130}
      - {series: 'glm_offload_ready{job="glm-offload", instance="b"}', values: 1 stale}
      - {series: 'glm_offload_model_info{job="glm-offload", instance="b", layers="1"}', values: 1 stale}
      - {series: 'glm_offload_tokens_total{job="glm-offload", instance="b", layer="1"}', values: 0 stale}
      - {series: 'glm_offload_ready{job="glm-offload", instance="c"}', values: _x60 0x60 1x9}
      - {series: 'glm_offload_tokens_total{job="glm-offload", instance="c", layer="1"}', values: _x120 0x10}
    alert_rule_test:
      - {alertname: GlmOffloadShardDown, eval_time: 2m}
      - alertname: GlmOffloadShardDown
        eval_time: 3m
        exp_alerts: &shard_down
          - exp_labels: {job: glm-offload, layers: "1", shard: "1", severity: critical}
            exp_annotations: {summary: No replica of glm-offload with layers 1 is ready.}
      - {alertname: GlmOffloadShardDown, eval_time: 120m, exp_alerts: *shard_down}
      - {alertname: GlmOffloadShardDown, eval_time: 121m}

  - name: a labelled shard is unreachable, and then leaves service discovery
    interval: 1m
    input_series:
      - {series: 'glm_offload_ready{job="glm-offload", shard="0", instance="a"}', values: 1x10}
      - {series: 'up{job="glm-offload", shard="1", instance="b"}', values: 1 0x4 stale}
      - {series: 'glm_offload_model_info{job="glm-offload", shard="1", instance="b", layers="1"}', values: 1 stale}
      - {series: 'glm_offload_tokens_total{job="glm-offload", shard="1", instance="b", layer="1"}', values: 0 stale}
    promql_expr_test:
      - expr: count by (alertname, shard) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples: [{labels: '{alertname="GlmOffloadDown", shard="1"}', value: 1}]
      - expr: count by (alertname, shard) (ALERTS{alertstate="firing"})
        eval_time: 8m
        exp_samples: [{labels: '{alertname="GlmOffloadShardDown", shard="1"}', value: 1}]

  - name: a server drops a layer on purpose, and another shard's layers move to it
    interval: 1m
    input_series:
      - {series: 'glm_offload_ready{job="glm-offload", instance="a"}', values: 1x10}
      - {series: 'glm_offload_model_info{job="glm-offload", instance="a", layers="0-1"}', values: 1 stale}
      - {series: 'glm_offload_model_info{job="glm-offload", instance="a", layers="1-2"}', values: _ 1x9}
      - {series: 'glm_offload_tokens_total{job="glm-offload", instance="a", layer="0"}', values: 0 stale}
      - {series: 'glm_offload_tokens_total{job="glm-offload", instance="a", layer="1"}', values: 0x10}
      - {series: 'glm_offload_tokens_total{job="glm-offload", instance="a", layer="2"}', values: _ 0x9}
      - {series: 'glm_offload_ready{job="glm-offload", instance="b"}', values: 1 stale}
      - {series: 'glm_offload_model_info{job="glm-offload", instance="b", layers="2"}', values: 1 stale}
      - {series: 'glm_offload_tokens_total{job="glm-offload", instance="b", layer="2"}', values: 0 stale}
    promql_expr_test:
      - {expr: "count_over_time(ALERTS[10m])", eval_time: 10m, exp_samples: []}

  - name: one shard's errors are not hidden by another's traffic, or by refused callers
    interval: 1m
    input_series:
      - {series: 'glm_offload_requests_total{job="glm-offload", shard="0", code="OK"}', values: 0+9000x10}
      - {series: 'glm_offload_requests_total{job="glm-offload", shard="1", code="OK"}', values: 0+98x10}
      - {series: 'glm_offload_requests_total{job="glm-offload", shard="1", code="DEADLINE_EXCEEDED"}', values: 0+2x10}
      - {series: 'glm_offload_requests_total{job="glm-offload", shard="1", code="UNAUTHENTICATED"}', values: 0+9000x10}
    alert_rule_test:
      - alertname: GlmOffloadErrors
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: glm-offload, shard: "1", severity: critical}
            exp_annotations: {summary: glm-offload shard 1 fails 2% of its requests.}

  - name: callers that are locked out try every few minutes, and elsewhere one tries once
    interval: 1m
    input_series:
      - {series: 'glm_offload_requests_total{job="glm-offload", code="OK"}', values: 0+9000x20}
      - {series: 'glm_offload_requests_total{job="glm-offload", code="UNAUTHENTICATED"}', values: 0 1x4 2x4 3x4 4x4}
      - {series: 'glm_offload_requests_total{job="glm-offload", code="FAILED_PRECONDITION"}', values: 0+1x20}
      - {series: 'glm_offload_requests_total{job="glm-offload", shard="once", code="UNAUTHENTICATED"}', values: 0 50x19}
    alert_rule_test:
      - {alertname: GlmOffloadRefusedCallers, eval_time: 15m}
      - alertname: GlmOffloadRefusedCallers
        eval_time: 16m
        exp_alerts:
          - exp_labels: {job: glm-offload, code: UNAUTHENTICATED, severity: warning}
            exp_annotations: {summary: glm-offload keeps refusing callers for their token.}
          - exp_labels: {job: glm-offload, code: FAILED_PRECONDITION, severity: warning}
            exp_annotations: {summary: glm-offload keeps refusing callers that expect other weights.}
