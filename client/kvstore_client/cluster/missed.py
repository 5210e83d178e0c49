"""Deletes that some node did not get. It gets them before this client reads from it again."""

import logging
import threading
from dataclasses import dataclass, field

from kvstore import Keys

log = logging.getLogger(__name__)

_MOST_DELETES, _MOST_KEYS = 4096, 1 << 18


@dataclass(eq=False)
class Delete:
    keys: Keys
    done_by: set[str] = field(default_factory=set)  # node ids


class MissedDeletes:
    """Deletes are kept by node id, so they follow a node to a new address."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._deletes: dict[Delete, None] = {}
        self._keys = 0
        self._warned = False

    def begin(self, keys: Keys) -> Delete:
        """Call this before looking at which nodes are down, so that none can slip in between."""
        delete = Delete(Keys.join([keys]))  # a slice would keep all of its chain alive
        with self.lock:
            self._deletes[delete] = None
            self._keys += len(keys)
        return delete

    def end(self, delete: Delete, *, complete: bool) -> None:
        with self.lock:
            if complete and delete in self._deletes:
                self._forget(delete)
            while len(self._deletes) > _MOST_DELETES or self._keys > _MOST_KEYS:
                self._forget(next(iter(self._deletes)))
                if not self._warned:
                    log.warning("kvstore: an absent node has missed more deletes than can be kept")
                    self._warned = True

    def of(self, node_id: str) -> list[Delete]:
        with self.lock:
            return [delete for delete in self._deletes if node_id not in delete.done_by]

    def _forget(self, delete: Delete) -> None:
        del self._deletes[delete]
        self._keys -= len(delete.keys)
