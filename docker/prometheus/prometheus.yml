global:
  scrape_interval: 10s
  evaluation_interval: 10s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: kvstore  # the alerts know the nodes by this name
    static_configs:
      - targets: ["node1:9400", "node2:9400", "node3:9400"]
