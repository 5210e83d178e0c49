"""A *group* is a run of small puts that have been answered, and enter the index together.

Most of the cost of adding blocks is the same for one as for dozens. So the put of one small block
does only what decides its answer: the checks, and the copy into room that the group has reserved.
The rest waits for the *commit*, which comes when the group is full, after 20 milliseconds, or
before any other call on the Store. So no later call can tell that it waited.

Only a small get of one of the group's own blocks is answered without a commit, as in a hand-over.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from kvstore.arrays import CacheTags, Checksums
from kvstore.keys import DIGEST, LINEAGE, Keys, fingerprints
from kvstore.protocol import CHECKSUM
from kvstore_server.admission.control import Caller
from kvstore_server.ram import Reservation

T = TypeVar("T")

_NEEDS_NO_COMMIT: set[object] = set()


class SmallPut(NamedTuple):
    """A put of one block, with its fields still packed."""

    key: bytes
    lineage: bytes
    block: memoryview
    checksum: bytes
    writer: int
    began: float  # as in `Provenance`
    continuing: bool
    caller: Caller
    cache: int = 0

    def keys(self) -> Keys:
        return _keys(self.key, self.lineage)


@dataclass(slots=True)
class Group:
    """Its blocks have one size, as all of an engine's do."""

    size: int
    reservation: Reservation  # an extent for each put that it can take
    began: float  # when the earliest of its puts was sent
    puts: dict[bytes, SmallPut] = field(default_factory=dict)  # by key, in the order they came
    reads: list[bytes] = field(default_factory=list)  # keys; no put may join after one

    @property
    def is_full(self) -> bool:
        return len(self.puts) == len(self.reservation.offsets)

    def take(self, put: SmallPut, arena: memoryview) -> None:
        offset = self.reservation.offsets.item(len(self.puts))
        arena[offset : offset + self.size] = put.block
        self.puts[put.key] = put

    def keys(self) -> Keys:
        return _keys(b"".join(self.puts), b"".join([put.lineage for put in self.puts.values()]))

    def caches(self) -> CacheTags | int:
        tags = [put.cache for put in self.puts.values()]
        return tags[0] if len(set(tags)) == 1 else np.array(tags, np.uint16)

    def checksums(self) -> Checksums:
        return np.frombuffer(b"".join([put.checksum for put in self.puts.values()]), CHECKSUM)


def chains(keys: Keys) -> list[list[int]]:
    """Sorts these blocks into runs in which each follows the one before, by when the runs end.

    A run counts as one put, since it makes no difference how a prompt's later puts are cut up. The
    first block of a prompt stays alone, as the eviction policy judges a prompt by its first put.
    """
    if len(keys) == 1:
        return [[0]]
    runs: list[list[int]] = []
    by_last: dict[int, list[int]] = {}
    pairs = zip(fingerprints(keys.digests).tolist(), keys.lineage["parent"].tolist(), strict=True)
    for position, (fingerprint, parent) in enumerate(pairs):
        if not (run := by_last.pop(parent, [])):
            runs.append(run)
        run.append(position)
        if parent:
            by_last[fingerprint] = run
    return sorted(runs, key=lambda run: run[-1])


def commits_before_each_call(store: type[T]) -> type[T]:
    """Has each public method and property of a class begin with its `_commit`."""

    def committing(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(self: Any, *args: Any, **options: Any) -> Any:
            self._commit()
            return method(self, *args, **options)

        return call

    for name, member in list(vars(store).items()):
        if not name.startswith("_") and member not in _NEEDS_NO_COMMIT:
            getter = getattr(member, "fget", None)
            setattr(store, name, property(committing(getter)) if getter else committing(member))
    return store


def needs_no_commit(method: T) -> T:
    """Exempts a method that looks at no block, or that sees to the open group itself."""
    _NEEDS_NO_COMMIT.add(method)
    return method


def _keys(digests: bytes, lineage: bytes) -> Keys:
    return Keys(np.frombuffer(digests, DIGEST), np.frombuffer(lineage, LINEAGE))
