global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

# Once any key exists, /metrics needs one. This file holds a read-only key.
scrape_configs:
  - job_name: fleetmeter-api
    authorization: &key
      credentials_file: /run/secrets/metrics_key
    static_configs:
      - targets: [api:8401]

  # List every node's proxy here.
  - job_name: fleetmeter-proxy
    authorization: *key
    static_configs:
      - targets: [proxy:8400]
