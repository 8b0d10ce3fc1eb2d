global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # The alerts and the dashboard expect this name.
  - job_name: kvkeep
    static_configs:
      - targets: ["server:9477"] # As in compose.yaml. On the daemon's host, 127.0.0.1:9477.
