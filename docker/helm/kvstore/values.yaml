# Build docker/Dockerfile, push it to your registry, and name it here.
image: llm-kvstore
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# StatefulSet: `replicas` nodes, each with volumes of its own.
# DaemonSet: a node on each host of `nodeSelector`, whose socket engines mount for the shm lane.
mode: StatefulSet
replicas: 3

# The arena, in Mi, Gi or Ti. The pod's memory follows from it.
ram: 8Gi
# Requested. There is no limit, since a throttled node answers late.
# The node takes a shard for each two drives and four of the host's cores, so request two cores
# for each drive, or set `settings.shards`.
cpu: 4
# The host's link. A pod's own interface reports 10 Gbit/s, whatever is behind it.
linkSpeed: 100Gbit/s

drives:
  # Of each volume or host path. The node takes 90% of it.
  size: 100Gi
  # For a StatefulSet: volumes for each node, of a class of local NVMe with XFS or ext4.
  count: 1
  storageClass: ""
  # For a DaemonSet: a folder on each of the host's drives, which is handed to the node's user.
  hostPaths: [/var/lib/kvstore]
  # Encrypt them with at-rest.key from the secret.
  encrypt: false

# A Secret with the files of `kvstore secrets`. Without one, the chart makes its own and keeps it.
# That needs a real `helm install`: tools that only render would make a new one each time.
existingSecret: ""

# Before a pod stops, it hands its blocks to the others for up to this long. 0 turns that off.
# A node that has handed them all on leaves the cluster, and starts again empty.
drain:
  seconds: 300
  # The copies to keep on the others. 0 stands for the number that the cluster has recorded.
  copies: 0

# Any other flag of kvstore-server, such as `max-age: 7d`.
settings: {}

# For the Prometheus operator.
podMonitor:
  enabled: false
  labels: {}

nodeSelector: {}
tolerations: []
priorityClassName: ""
