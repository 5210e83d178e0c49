apiVersion: 1
providers:
  - name: kvstore
    type: file
    options:
      path: /var/lib/grafana/dashboards
