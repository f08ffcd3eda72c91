global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - glm-offload/alerts.yaml

scrape_configs:
  - job_name: glm-offload
    static_configs:
      - targets: ["server:9464"]
