"""The client's calls, spread over many nodes.

Each call first asks every node that might hold its keys, all at once (lookup.py), and then moves
blocks to or from those that it chose (reading.py, writing.py). The nodes come from the target
(targets.py), are probed (peer.py), and are ranked for each key while they are up (members.py).
"""

from kvstore_client.cluster.calls import Cluster

__all__ = ["Cluster"]
