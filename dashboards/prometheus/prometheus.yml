global:
  scrape_interval: 5s
  evaluation_interval: 15s
rule_files:
  - alerts.yml
scrape_configs:
  - job_name: polyrank
    static_configs:
      - targets: ["polyrank:9400"]  # --metrics-port
