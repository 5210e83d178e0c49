"""The client's calls, spread over many nodes.

Each call first asks which nodes hold its keys (lookup.py), and then moves blocks to or from those
that it chose (reading.py, writing.py), on the caller's thread as far as it can (jobs.py). The nodes
come from the target (targets.py), are probed (peer.py), and are ranked for each key while they are
up (members.py).
"""

from kvstore_client.cluster.calls import Cluster

__all__ = ["Cluster"]
