# promtool test rules alerts_test.yml
# Each case is calm at 14 minutes, and fires at 30.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'polyrank_healthy{instance="a"}', values: 1x14 0x15}
      - {series: 'up{job="other", instance="b"}', values: 0x30}
    alert_rule_test:
      - {alertname: PolyrankDown, eval_time: 14m, exp_alerts: []}
      - alertname: PolyrankDown
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations: {summary: "a does not answer, or its engine has stopped or stalled"}
  - interval: 1m
    input_series:
      - {series: 'up{job="polyrank", instance="a"}', values: 1x14 0x15}
    alert_rule_test:
      - {alertname: PolyrankDown, eval_time: 14m, exp_alerts: []}
      - alertname: PolyrankDown
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: a, job: polyrank, severity: critical}
            exp_annotations: {summary: "a does not answer, or its engine has stopped or stalled"}
  - interval: 1m
    input_series:
      - {series: 'polyrank_tenant_requests_total{instance="a", outcome="completed"}', values: 0+1000x30}
      - {series: 'polyrank_tenant_requests_total{instance="a", outcome="failed"}', values: 0+5x14 100+50x15}
    alert_rule_test:
      - {alertname: PolyrankRequestsFail, eval_time: 14m, exp_alerts: []}
      - alertname: PolyrankRequestsFail
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations: {summary: "Over 1% of requests fail on a"}
  - interval: 1m
    input_series:
      - {series: 'polyrank_failed_steps_total{instance="a"}', values: 0x25 1x5}
    alert_rule_test:
      - {alertname: PolyrankStepsFail, eval_time: 14m, exp_alerts: []}
      - alertname: PolyrankStepsFail
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations: {summary: "Steps fail on a, and each empties its caches; its log has the cause"}
  - interval: 1m
    input_series:
      - {series: 'polyrank_graph_fallback{instance="a"}', values: 0x14 1x15}
    alert_rule_test:
      - {alertname: PolyrankRunsWithoutGraphs, eval_time: 14m, exp_alerts: []}
      - alertname: PolyrankRunsWithoutGraphs
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: "A CUDA graph failed the self-check on a, so it decodes slowly"}
  - interval: 1m
    input_series:
      - {series: 'polyrank_first_token_seconds_bucket{instance="a", le="5.0"}', values: 0+100x14 1450+50x15}
      - {series: 'polyrank_first_token_seconds_bucket{instance="a", le="10.0"}', values: 0+100x30}
      - {series: 'polyrank_first_token_seconds_bucket{instance="a", le="+Inf"}', values: 0+100x30}
    alert_rule_test:
      - {alertname: PolyrankSlowFirstToken, eval_time: 14m, exp_alerts: []}
      - alertname: PolyrankSlowFirstToken
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: "The first token takes over 5 s at p95 on a"}
  - interval: 1m
    input_series:
      - {series: 'polyrank_refusals_total{instance="a", reason="requests_per_minute"}', values: 0+9x30}
      - {series: 'polyrank_refusals_total{instance="a", reason="server_full"}', values: 1x14 2+9x15}
    alert_rule_test:
      - {alertname: PolyrankShedsLoad, eval_time: 14m, exp_alerts: []}
      - alertname: PolyrankShedsLoad
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: "a is full, and sheds load"}
  - interval: 1m
    input_series:
      - {series: 'polyrank_preemptions_total{instance="a"}', values: 0+60x30}
      - {series: 'polyrank_kv_cache_usage_ratio{instance="a"}', values: 0.5x14 0.98x15}
    alert_rule_test:
      - {alertname: PolyrankKvPressure, eval_time: 14m, exp_alerts: []}
      - alertname: PolyrankKvPressure
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: "a preempts for lack of KV; see --kv-cache-memory-bytes"}
  - interval: 1m
    input_series:
      - {series: 'polyrank_tenant_requests_total{instance="a", outcome="completed"}', values: 0+100x30}
      - {series: 'polyrank_adapter_host_evictions_total{instance="a"}', values: 0+10x14 230+90x15}
    alert_rule_test:
      - {alertname: PolyrankAdaptersThrash, eval_time: 14m, exp_alerts: []}
      - alertname: PolyrankAdaptersThrash
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: "Most requests on a read their adapter from the disk; see --lora-host-memory-bytes"}
  - interval: 1m
    input_series:
      - {series: 'polyrank_refusals_total{instance="a", reason="storage"}', values: _x25 1x5}
    alert_rule_test:
      - {alertname: PolyrankStorageFails, eval_time: 14m, exp_alerts: []}
      - alertname: PolyrankStorageFails
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: "The state folder of a is full or damaged"}
