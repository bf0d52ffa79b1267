groups:
  - name: polyrank
    rules:
      - alert: PolyrankDown
        expr: up{job="polyrank"} == 0 or polyrank_healthy == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer, or its engine has stopped or stalled"
      - alert: PolyrankRequestsFail
        expr: |
          sum by (instance) (rate(polyrank_tenant_requests_total{outcome="failed"}[5m]))
            / sum by (instance) (rate(polyrank_tenant_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 1% of requests fail on {{ $labels.instance }}"
      - alert: PolyrankStepsFail
        expr: increase(polyrank_failed_steps_total[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "Steps fail on {{ $labels.instance }}, and each empties its caches; its log has the cause"
      - alert: PolyrankRunsWithoutGraphs
        expr: polyrank_graph_fallback == 1
        labels: {severity: warning}
        annotations:
          summary: "A CUDA graph failed the self-check on {{ $labels.instance }}, so it decodes slowly"
      - alert: PolyrankSlowFirstToken
        expr: histogram_quantile(0.95, sum by (instance, le) (rate(polyrank_first_token_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The first token takes over 5 s at p95 on {{ $labels.instance }}"
      - alert: PolyrankShedsLoad
        expr: sum by (instance) (rate(polyrank_refusals_total{reason="server_full"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is full, and sheds load"
      - alert: PolyrankKvPressure
        expr: rate(polyrank_preemptions_total[5m]) > 0.1 and polyrank_kv_cache_usage_ratio > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} preempts for lack of KV; see --kv-cache-memory-bytes"
      - alert: PolyrankAdaptersThrash
        expr: |
          sum by (instance) (rate(polyrank_adapter_host_evictions_total[5m]))
            / sum by (instance) (rate(polyrank_tenant_requests_total[5m])) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Most requests on {{ $labels.instance }} read their adapter from the disk; see --lora-host-memory-bytes"
      - alert: PolyrankStorageFails
        expr: |
          sum by (instance) (
            increase(polyrank_refusals_total{reason="storage"}[10m]) > 0
            or polyrank_refusals_total{reason="storage"} unless polyrank_refusals_total offset 10m
          )
        labels: {severity: warning}
        annotations:
          summary: "The state folder of {{ $labels.instance }} is full or damaged"
