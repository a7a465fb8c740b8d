# docker compose -f docker/compose.yaml up                        the server, on port 8000
# docker compose -f docker/compose.yaml --profile monitoring up   with Prometheus (9090) and Grafana (3000)
name: thinkgate

services:
  thinkgate:
    extends:
      file: ports.yaml
      service: published${THINKGATE_API_KEY:+-with-key}
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args: [TORCH_VERSION, TORCH_INDEX_URL]
    image: thinkgate
    command: ${THINKGATE_ARGS:-Qwen/Qwen3-8B --draft Qwen/Qwen3-0.6B --max-model-len 8192}
    environment:
      - THINKGATE_API_KEY
      - HF_TOKEN
    volumes:
      - models:/cache
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: ${THINKGATE_GPUS:-1}
              capabilities: [gpu]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health')"]
      interval: 15s
      timeout: 5s
      start_period: 30m
    init: true
    restart: unless-stopped
    # Longer than --shutdown-timeout, so that requests in flight can finish.
    stop_grace_period: 45s
    # NCCL passes messages between GPUs through shared memory.
    shm_size: 2gb

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    configs:
      - source: api-key
        target: /etc/prometheus/api-key
    volumes:
      - ./monitoring/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - metrics:/prometheus
    restart: unless-stopped

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/thinkgate.json
    volumes:
      - ./monitoring/datasource.yaml:/etc/grafana/provisioning/datasources/thinkgate.yaml:ro
      - ./monitoring/dashboards.yaml:/etc/grafana/provisioning/dashboards/thinkgate.yaml:ro
      - ./monitoring/dashboard.json:/etc/grafana/dashboards/thinkgate.json:ro
    depends_on: [prometheus]
    restart: unless-stopped

configs:
  # The key guards /metrics too. A server without one ignores what Prometheus sends.
  api-key:
    content: ${THINKGATE_API_KEY:-none}

volumes:
  models:
  metrics:
