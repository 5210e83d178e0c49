# Run before a page's examples, in network and mount namespaces that hold nothing else.
set -eux

ip link set lo up
ip address add 10.0.0.11 dev lo
ip address add 10.0.1.11 dev lo
printf '127.0.0.1 localhost node1 etcd1 etcd2 etcd3\n10.0.1.11 kvstore\n' >hosts
mount --bind hosts /etc/hosts

SECURE="--tenants secrets/tenants.toml --tls-cert secrets/node.pem --tls-key secrets/node.key"

# Stands for another terminal: leaves the node running, and returns once it is ready.
serve() {
    read -r _ < <(exec "$@")
    node=$!
}

stop() {
    kill "$node"
    wait "$node"
}
