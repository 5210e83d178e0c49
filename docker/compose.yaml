# Three small nodes with etcd, Prometheus and Grafana, on one host. See docs/operations.md.
name: kvstore

x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-kvstore: &kvstore
  <<: *confined
  image: llm-kvstore
  pull_policy: never  # `secrets` builds it

x-node: &node
  <<: *kvstore
  restart: unless-stopped
  depends_on:
    secrets: {condition: service_completed_successfully}
    etcd: {condition: service_started}
  mem_limit: 1g  # the arena, a full index and the process
  memswap_limit: 1g
  stop_grace_period: 30s  # it writes out what is only in RAM, for up to 20 s
  ulimits: {nofile: 16384, core: 0}
  healthcheck:
    test:
      - CMD
      - python
      - -c
      - from urllib.request import *; build_opener(ProxyHandler({})).open("http://127.0.0.1:9400/readyz")
    interval: 10s
    start_period: 60s

x-settings: &settings
  KVSTORE_RAM: 256MiB
  KVSTORE_DRIVE: /data:2GiB
  KVSTORE_LINK_SPEED: 100Gbit/s  # a container's interface reports 10, whatever is behind it
  KVSTORE_ETCD: etcd:2379
  KVSTORE_METRICS: 0.0.0.0:9400
  KVSTORE_METRICS_NAMES: "true"  # the port is not published
  KVSTORE_TENANTS: /secrets/tenants.toml
  KVSTORE_TLS_CERT: /secrets/node.pem
  KVSTORE_TLS_KEY: /secrets/node.key

services:
  secrets:
    <<: *kvstore
    build: {context: .., dockerfile: docker/Dockerfile}
    pull_policy: build
    network_mode: none
    entrypoint:
      - sh
      - -ec
      - |
        test -s /secrets/tenants.toml || kvstore secrets /secrets --host node1 --host node2 --host node3
        test -s /data/password || python -c 'import secrets; print(secrets.token_hex(16))' > /data/password
    volumes: ["secrets:/secrets", "grafana-password:/data"]

  # A node tells clients the port of its tcp lane, so that must be the same inside and out.
  node1:
    <<: *node
    environment: {<<: *settings, KVSTORE_ADVERTISE: node1, KVSTORE_TCP_PORT: "7401"}
    ports: ["127.0.0.1:7400:7400", "127.0.0.1:7401:7401"]
    volumes: ["secrets:/secrets:ro", "node1:/data"]

  node2:
    <<: *node
    environment: {<<: *settings, KVSTORE_ADVERTISE: node2, KVSTORE_TCP_PORT: "7403"}
    ports: ["127.0.0.1:7402:7400", "127.0.0.1:7403:7403"]
    volumes: ["secrets:/secrets:ro", "node2:/data"]

  node3:
    <<: *node
    environment: {<<: *settings, KVSTORE_ADVERTISE: node3, KVSTORE_TCP_PORT: "7405"}
    ports: ["127.0.0.1:7404:7400", "127.0.0.1:7405:7405"]
    volumes: ["secrets:/secrets:ro", "node3:/data"]

  # It has no login, so it is not published. It keeps nothing: nodes register again.
  etcd:
    <<: *confined
    build: {context: ., dockerfile: etcd.Dockerfile}
    restart: unless-stopped
    command:
      - etcd
      - --data-dir=/tmp/etcd
      - --listen-client-urls=http://0.0.0.0:2379
      - --advertise-client-urls=http://etcd:2379
      - --auto-compaction-retention=1h
    tmpfs: [/tmp]

  prometheus:
    <<: *confined
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]

  grafana:
    <<: *confined
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    depends_on:
      secrets: {condition: service_completed_successfully}
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /etc/grafana/secret/password
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /var/lib/grafana/dashboards/kvstore.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    ports: ["127.0.0.1:3000:3000"]
    tmpfs: [/tmp]
    volumes:
      - grafana:/var/lib/grafana
      - grafana-password:/etc/grafana/secret:ro
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/var/lib/grafana/dashboards:ro

  # docker compose run --rm admin status
  admin:
    <<: *kvstore
    profiles: [admin]
    entrypoint: [kvstore]
    environment:
      KVSTORE_TARGET: etcd://etcd:2379/default
      KVSTORE_CA: /secrets/ca.pem
      KVSTORE_TOKEN_FILE: /secrets/admin.token
    volumes: ["secrets:/secrets:ro"]

volumes:
  secrets:
  node1:
  node2:
  node3:
  prometheus:
  grafana:
  grafana-password:
