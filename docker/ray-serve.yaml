# pip install '.[ray]'
# RAY_USAGE_STATS_ENABLED=0 serve run docker/ray-serve.yaml
http_options:
  # Set THINKGATE_API_KEY on every node before you open this to a network.
  host: 127.0.0.1
  port: 8000

applications:
  - name: thinkgate
    route_prefix: /
    import_path: thinkgate.server.replicas.deploy:build
    args:
      # What would follow `thinkgate serve`. Each replica reserves --tensor-parallel-size GPUs.
      flags: Qwen/Qwen3-8B --draft Qwen/Qwen3-0.6B --max-model-len 8192
      routing: affinity
    deployments:
      - name: Replica
        health_check_period_s: 5
        autoscaling_config:
          min_replicas: 2
          max_replicas: 8
          target_ongoing_requests: 32
          # A new replica must load its weights, and an old one takes its prefix cache with it.
          upscale_delay_s: 30
          downscale_delay_s: 600
      - name: Front
        autoscaling_config:
          min_replicas: 1
          max_replicas: 16
          target_ongoing_requests: 16
