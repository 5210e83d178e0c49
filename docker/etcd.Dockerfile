# For compose.yaml: Debian's etcd, which is the one that the tests run.

FROM debian:bookworm-slim
RUN apt-get update \
 && apt-get install --yes --no-install-recommends etcd-server \
 && rm -r /var/lib/apt/lists
USER 10002:10002
