"""What a node knows of each block: NumPy columns, with a slot for a block.

Slot 0 is never used. It stands for "not held", so a lookup's result can index any column.

A block that is *held* (by a reader, a pin or a pending write) stays where it is. If it is removed
meanwhile, lookups miss it at once, but its slot and its space are freed only with the last hold.
"""

import secrets
from array import array
from collections.abc import Callable, Iterator

import numpy as np

from kvstore.arrays import Array
from kvstore.keys import LINEAGE, fingerprints, fold_one, unfold
from kvstore.protocol import ORIGIN
from kvstore_server.index.hashtable import HashTable
from kvstore_server.index.sources import NUMBERS, Sources

NOWHERE = -1
BYTES_PER_BLOCK = 96  # 84 in the columns, up to 10 in the table, and the rest for spare slots

_SCAN_SLOTS = 1 << 18

Listener = Callable[[Array], None]


class Numbers:
    """The numbers from `start` up to `limit`. Those given back are handed out again first."""

    def __init__(self, start: int, limit: int) -> None:
        self.end = start  # none from here on has been handed out
        self.limit = limit
        self._spare = array("i")

    @property
    def free(self) -> int:
        return self.limit - self.end + len(self._spare)

    def take(self, count: int) -> Array:
        assert count <= self.free
        if not self._spare:
            self.end += count
            return np.arange(self.end - count, self.end)
        keep = max(len(self._spare) - count, 0)
        reused = np.sort(np.frombuffer(self._spare[keep:], np.intc))
        del self._spare[keep:]
        start, self.end = self.end, self.end + count - len(reused)
        return np.concatenate((reused, np.arange(start, self.end)))

    def give(self, numbers: Array) -> None:
        self._spare.frombytes(numbers.astype(np.intc).tobytes())


class Index:
    def __init__(self, max_blocks: int) -> None:
        self.max_blocks = max_blocks
        self.count = 0
        self.evicted_blocks = 0

        # Zeroed arrays take no memory until they are written to.
        slots = max_blocks + 1
        self.fingerprint = np.zeros(slots, np.uint64)
        self._high = np.zeros(slots, np.uint64)
        self.checksum = np.zeros(slots, np.uint64)
        self.size = np.zeros(slots, np.int32)
        self._parent = np.zeros(slots, np.uint64)
        self.depth = np.zeros(slots, np.uint16)  # wraps, which keeps its place in a route's run
        self._route = np.zeros(slots, np.uint32)
        self.salt = np.zeros(slots, np.uint32)
        self.source = np.zeros(slots, np.uint16)  # its model and writer, as numbered in `sources`
        self.born = np.zeros(slots, np.uint32)  # when it was first stored, in seconds since 1970
        self.rank = np.zeros(slots, np.float64)  # the policy's; the lowest leaves first
        self.ram_lag = np.zeros(slots, np.float16)  # how much lower it ranks in RAM above flash
        self.holds = np.zeros(slots, np.uint16)
        self.ram = np.zeros(slots, np.int64)  # offset in the arena, or NOWHERE
        self.flash = np.zeros(slots, np.int64)  # location on a drive, or a negative state
        self.record = np.zeros(slots, np.int32)  # number in that drive's index file

        self.sources = Sources(self._sources_in_use)

        self.on_evict: list[Listener] = []  # about to be removed for lack of room
        self.on_leave_ram: list[Listener] = []  # picked to make room there
        self.on_remove: list[Listener] = []  # about to be removed, for any reason
        self.on_free: list[Listener] = []  # removed, and no longer held
        self.on_release: list[Callable[[], None]] = []

        self._dead = np.uint64(secrets.randbits(64))  # both halves of an empty slot's key
        self.fingerprint[0] = self._high[0] = self._dead
        self.ram[0] = self.flash[0] = NOWHERE
        self.born[0] = np.iinfo(np.uint32).max  # a miss never expires
        self._slots = Numbers(1, slots)
        self.lingering = 0  # removed, but still held
        self._table = self._new_table(0)
        self._next_table: HashTable | None = None
        self._moved = 0  # slots below this are in the next table too

    @property
    def room(self) -> int:
        return self._slots.free

    def find(self, digests: Array) -> Array:
        """Each key's slot, or 0."""
        return self._table.find(fingerprints(digests), digests[:, 1])

    def find_one(self, key: bytes) -> int:
        return self._table.find_one(*fold_one(key))

    def parents(self, slots: Array | slice) -> Array:
        return self._table.find(self._parent[slots], None)

    def parent(self, slot: int) -> int:
        return self.find_fingerprint(self._parent.item(slot))

    def lacks_parent(self, slot: int) -> bool:
        return bool(self._parent.item(slot)) and not self.parent(slot)

    def find_fingerprint(self, fingerprint: int) -> int:
        return self._table.find_one(fingerprint) if fingerprint else 0

    def digests(self, slots: Array) -> Array:
        return unfold(self.fingerprint[slots], self._high[slots])

    def lineage(self, slots: Array) -> Array:
        lineage = np.empty(len(slots), LINEAGE)
        lineage["parent"] = self._parent[slots]
        lineage["depth"] = self.depth[slots]
        lineage["route"] = self._route[slots]
        lineage["model"] = self.models(slots)
        lineage["salt"] = self.salt[slots]
        return lineage

    def origins(self, slots: Array) -> Array:
        origins = np.empty(len(slots), ORIGIN)
        origins["checksum"] = self.checksum[slots]
        origins["writer"] = self.writers(slots)
        origins["born"] = self.born[slots]
        return origins

    def models(self, slots: Array | slice) -> Array:
        return self.sources.model.take(self.source[slots])

    def writers(self, slots: Array | slice) -> Array:
        return self.sources.writer.take(self.source[slots])

    def alive(self, slots: Array | slice) -> Array:
        alive: Array = self._high[slots] != self._dead
        return alive

    def ram_rank(self, slots: Array | slice) -> Array:
        rank: Array = self.rank[slots] - self.ram_lag[slots]
        return rank

    def sample(self, count: int) -> Array:
        """About this many blocks, evenly spread, or all if there are no more."""
        slots = np.arange(1, self._slots.end, max(self.count / count, 1)).astype(np.intp)
        alive: Array = slots[self.alive(slots)]
        return alive

    def stretches(self, length: int = _SCAN_SLOTS) -> Iterator[slice]:
        """All slots ever used, cut up so that a scan needs little memory."""
        for start in range(1, self._slots.end, length):
            yield slice(start, min(start + length, self._slots.end))

    def where(self, test: Callable[[slice], Array]) -> Array:
        found = [test(part).nonzero()[0] + part.start for part in self.stretches()]
        return np.concatenate([np.empty(0, np.intp), *found])

    def add(
        self,
        digests: Array,
        sizes: Array,
        checksums: Array,
        lineage: Array,
        writers: Array | int = 0,
        born: Array | int = 0,
    ) -> Array:
        """Adds keys that are distinct and new, as blocks that are in no tier yet."""
        sources = self.sources.number(lineage["model"], writers)
        self.expect(len(digests))
        slots = self._slots.take(len(digests))
        self.fingerprint[slots] = fingerprints(digests)
        self._high[slots] = digests[:, 1]
        self.size[slots] = sizes
        self.checksum[slots] = checksums
        self._parent[slots] = lineage["parent"]
        self.depth[slots] = lineage["depth"]
        self._route[slots] = lineage["route"]
        self.salt[slots] = lineage["salt"]
        self.source[slots] = sources
        self.born[slots] = born
        self.ram[slots] = self.flash[slots] = NOWHERE
        self.count += len(slots)
        self._table.add(slots)
        if self._next_table:
            self._next_table.add(slots[slots < self._moved])
        return slots

    def evict(self, slots: Array) -> None:
        self.evicted_blocks += len(slots)
        _tell(self.on_evict, slots)
        self.remove(slots)

    def leave_ram(self, slots: Array) -> None:
        _tell(self.on_leave_ram, slots)

    def remove(self, slots: Array) -> None:
        """Removes blocks that are distinct and alive."""
        _tell(self.on_remove, slots)
        self.fingerprint[slots] = self._high[slots] = self._dead
        self.count -= len(slots)
        self.lingering += len(slots)
        self._free(slots[self.holds[slots] == 0])

    def hold(self, slots: Array) -> None:
        """A slot that appears twice counts once, so release exactly what was held."""
        self.holds[slots] = self.holds.take(slots) + 1

    def release(self, slots: Array) -> None:
        self.holds[slots] = left = self.holds.take(slots) - 1
        if self.lingering:
            self._free(np.unique(slots[(left == 0) & ~self.alive(slots)]))
        for listener in self.on_release:
            listener()

    def expect(self, count: int) -> None:
        """Does the share of rebuilding the table that `count` more blocks call for.

        The old table answers until the new one is whole, so no call pauses for long.
        """
        table = self._table
        if self._next_table is None:
            if table.taken + count <= table.crowded:
                return
            self._next_table, self._moved = self._new_table(self.count + count), 1
        left = self._slots.end - self._moved
        share = count / max(table.full - table.taken, count, 1)
        if not self._next_table.touch(4 * share):
            return
        stop = min(self._moved + int(left * share) + 4096, self._slots.end)
        self._next_table.add(self.alive(slice(self._moved, stop)).nonzero()[0] + self._moved)
        self._moved = stop
        if stop == self._slots.end:
            self._table, self._next_table = self._next_table, None

    def _sources_in_use(self) -> Array:
        used = np.zeros(NUMBERS, bool)
        for part in self.stretches():
            used[self.source[part][self.alive(part) | (self.holds[part] > 0)]] = True
        return used

    def _new_table(self, blocks: int) -> HashTable:
        return HashTable(blocks, self.fingerprint, self._high)

    def _free(self, slots: Array) -> None:
        _tell(self.on_free, slots)
        self.ram[slots] = self.flash[slots] = NOWHERE
        self.lingering -= len(slots)
        self._slots.give(slots)


def _tell(listeners: list[Listener], slots: Array) -> None:
    if len(slots):
        for listener in listeners:
            listener(slots)
