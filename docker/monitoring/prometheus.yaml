global:
  scrape_interval: 5s

scrape_configs:
  - job_name: thinkgate
    authorization:
      credentials_file: /etc/prometheus/api-key
    static_configs:
      - targets: ["thinkgate:8000"]
