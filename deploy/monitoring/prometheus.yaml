global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  # Each replica, not the proxy. With a token, add:  authorization: { credentials_file: /etc/vkserve/token }
  - job_name: vkserve
    static_configs:
      - targets: ["127.0.0.1:8000"]
