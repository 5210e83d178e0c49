"""Deletes that some node did not get. It gets them before any other call from this client."""

import itertools
import logging
import threading
from collections import deque
from collections.abc import Iterable

import numpy as np

from kvstore.arrays import Digests
from kvstore.keys import DIGEST
from kvstore.protocol import MAX_KEYS

log = logging.getLogger(__name__)

_MOST_DELETES, _MOST_KEYS = 4096, 1 << 18


class MissedDeletes:
    """A bounded log of deletes, and how far into it each node has got.

    Nodes are known by their ids, so the deletes follow a node to a new address. A node that the
    client has never seen has had none of them.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._deletes: deque[Digests] = deque()  # the newest; each fits in one request
        self._keys = 0
        self._logged = 0  # deletes so far, with those that have been dropped
        self._applied: dict[str, int] = {}  # how many of those each node has had
        self._warned = False

    def add(self, digests: Digests, applied_by: Iterable[str]) -> None:
        """`applied_by` are the ids of the nodes that did get this delete."""
        with self._lock:
            up_to_date = [node_id for node_id in applied_by if not self.has_for(node_id)]
            for start in range(0, len(digests), MAX_KEYS):
                self._deletes.append(digests[start : start + MAX_KEYS].copy())
                self._logged += 1
            self._keys += len(digests)
            self._applied.update(dict.fromkeys(up_to_date, self._logged))
            while len(self._deletes) > _MOST_DELETES or self._keys > _MOST_KEYS:
                self._drop_oldest()

    def has_for(self, node_id: str) -> bool:
        return self._applied.get(node_id, 0) < self._logged

    def next_for(self, node_id: str) -> tuple[Digests, int]:
        """As many of the node's oldest as fit in a request, and what to tell `applied` then."""
        with self._lock:
            dropped = self._logged - len(self._deletes)
            first = max(self._applied.get(node_id, 0), dropped)
            waiting = list(itertools.islice(self._deletes, first - dropped, None))
        count = int(np.cumsum(list(map(len, waiting))).searchsorted(MAX_KEYS, "right"))
        return np.concatenate([np.empty(0, DIGEST), *waiting[:count]]), first + count

    def applied(self, node_id: str, position: int) -> None:
        with self._lock:
            self._applied[node_id] = max(self._applied.get(node_id, 0), position)

    def after_fork(self) -> None:
        """The lock may be held by a thread that the child does not have."""
        self._lock = threading.Lock()

    def _drop_oldest(self) -> None:
        self._keys -= len(self._deletes.popleft())
        if not self._warned:
            log.warning("kvstore: nodes have missed more deletes than can be kept; the oldest go")
            self._warned = True
