# compose.yaml extends one of these two, so that a server with no key is never open to the network.
services:
  published:
    ports: ["127.0.0.1:${THINKGATE_PORT:-8000}:8000"]
  published-with-key:
    ports: ["0.0.0.0:${THINKGATE_PORT:-8000}:8000"]
