# POLYRANK_ADMIN_KEY=... GRAFANA_PASSWORD=... docker compose -f dashboards/compose.yaml up
name: polyrank
services:
  polyrank:
    build:
      context: ..
      dockerfile: docker/cpu.Dockerfile
    command: ["${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}", --state-dir, /data/state, --metrics-port, "9400"]
    environment:
      POLYRANK_ADMIN_KEY: ${POLYRANK_ADMIN_KEY:?choose an admin key}
    ports: ["127.0.0.1:8000:8000"]
    volumes: [polyrank:/data]
    stop_grace_period: 40s  # above --drain-seconds
  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./prometheus:/etc/prometheus:ro", prometheus:/prometheus]
  grafana:
    image: grafana/grafana:11.6.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?choose a password for Grafana's user admin}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/boards/overview.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    ports: ["127.0.0.1:3000:3000"]
    volumes: ["./grafana/provisioning:/etc/grafana/provisioning:ro", "./grafana/boards:/etc/grafana/boards:ro"]
volumes:
  polyrank:
  prometheus:
