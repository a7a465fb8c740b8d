apiVersion: 1
providers:
  - name: thinkgate
    type: file
    options:
      path: /etc/grafana/dashboards
