"""What a node knows of each block: NumPy columns, in which a block's row is called its *slot*.

No block has slot 0. A lookup returns that for a miss, so its result can index any column.

Anyone may read a column, but only its owner writes it:

| columns                                      | owner              | what they say              |
| -------------------------------------------- | ------------------ | -------------------------- |
| `fingerprint`, `_high`                       | `index/columns.py` | the block's key            |
| `size`, `checksum`                           | `index/columns.py` | its bytes                  |
| `_parent`, `depth`, `_route`                 | `index/columns.py` | its place in a prompt      |
| `salt`, `source`, `_born`                    | `index/columns.py` | whose it is, and how old   |
| `ram`, `flash`, `holds`, `kept`              | `blocks/states.py` | its state                  |
| `record`                                     | `flash/stripe.py`  | its record on its drive    |
| `rank`, `kind`                               | `eviction/`        | how soon it is evicted     |

A node adds and removes blocks through `BlockStates`, which keeps the tiers in step with the index.
"""

import secrets
from array import array
from collections.abc import Callable, Iterator

import numpy as np

from kvstore.arrays import Births, CacheTags, Checksums, Digests, Lineage, Mask, Origins, Sizes
from kvstore.keys import LINEAGE, fingerprints, fold_one, follows_another, unfold
from kvstore.protocol import ORIGIN
from kvstore_server.index.arrays import Rows, Slots, Tags, sparse_column
from kvstore_server.index.hashtable import HashTable
from kvstore_server.index.sources import Sources
from kvstore_server.turns import in_steps

BYTES_PER_BLOCK = 96  # 85 in the columns, up to 10 in the hash table, and the rest for free slots

_SCAN_SLOTS = 1 << 16  # that one step looks at
_NEVER = np.uint32(2**32 - 1)  # the birth of a miss, which so never counts as expired


class Index:
    def __init__(self, max_blocks: int) -> None:
        self.max_blocks = max_blocks
        self.count = 0  # of live blocks
        self.latest_birth = 0  # of all that were ever added

        # Zeroed arrays take no memory until they are written to.
        slots = max_blocks + 1
        self.fingerprint = np.zeros(slots, np.uint64)
        self._high = np.zeros(slots, np.uint64)  # the key's second half
        self.checksum = np.zeros(slots, np.uint64)
        self.size = np.zeros(slots, np.int32)
        self._parent = np.zeros(slots, np.uint64)  # the fingerprint of the block before, or 0
        self.depth = np.zeros(slots, np.uint16)  # modulo 65,536, which is all that routing needs
        self._route = np.zeros(slots, np.uint32)
        self.salt = np.zeros(slots, np.uint32)
        self.source = np.zeros(slots, np.uint16)  # its model, writer and cache; see `sources`
        self._born = np.zeros(slots, np.uint32)  # its birth plus `_set_back_s`, modulo 2^32
        self.rank = np.zeros(slots, np.float64)  # when it was last used, in requests
        self.kind = np.zeros(slots, np.uint16)  # which other blocks it is likely to behave as
        self.holds = np.zeros(slots, np.uint16)  # how many keep it from eviction
        self.kept: Mask = sparse_column(slots, np.bool_)  # whether it is in a keep
        self.ram = np.zeros(slots, np.int64)  # its offset in the arena, if it is there
        self.flash = np.zeros(slots, np.int64)  # its location on a drive, if it has one
        self.record = np.zeros(slots, np.int32)  # its number in that drive's index file

        self.sources = Sources()
        self._set_back_s = 0  # how far all births have been moved back

        # Both halves of the key in a slot that has no live block. It is random, so that no client
        # can send it and find such a slot.
        self._no_key = np.uint64(secrets.randbits(64))
        self.fingerprint[0] = self._high[0] = self._no_key
        self._born[0] = _NEVER
        self._free_slots = _FreeSlots(slots)
        self._table = self._new_table(0)
        self._next_table: HashTable | None = None  # being filled, to replace `_table`
        self._old_table: HashTable | None = None  # its memory is being given back
        self._copied = 0  # the slots below this are in `_next_table` already

    @property
    def room(self) -> int:
        """How many more blocks there are slots for."""
        return self._free_slots.count

    @property
    def end(self) -> int:
        """No slot from here on has ever been used."""
        return self._free_slots.end

    def find(self, digests: Digests) -> Slots:
        """Each key's slot, or 0."""
        return self._table.find(fingerprints(digests), digests[:, 1])

    def find_one(self, key: bytes) -> int:
        return self._table.find_one(*fold_one(key))

    def find_fingerprint(self, fingerprint: int) -> int:
        return self._table.find_one(fingerprint) if fingerprint else 0

    def parents(self, slots: Rows) -> Slots:
        return self._table.find(self._parent[slots], None)

    def parent(self, slot: int) -> int:
        return self.find_fingerprint(self._parent.item(slot))

    def parent_fingerprint(self, slot: int) -> int:
        fingerprint: int = self._parent.item(slot)
        return fingerprint

    def lacks_parent(self, slot: int) -> bool:
        """Whether the block follows another in its prompt, and that one is not in the index."""
        return bool(self._parent.item(slot)) and not self.parent(slot)

    def follows_another(self, slots: Rows) -> Mask:
        return follows_another(self._parent[slots], self.depth[slots])

    def digests(self, slots: Slots) -> Digests:
        return unfold(self.fingerprint[slots], self._high[slots])

    def lineage(self, slots: Slots) -> Lineage:
        lineage = np.empty(len(slots), LINEAGE)
        lineage["parent"] = self._parent[slots]
        lineage["depth"] = self.depth[slots]
        lineage["route"] = self._route[slots]
        lineage["model"] = self.models(slots)
        lineage["salt"] = self.salt[slots]
        return lineage

    def births(self, slots: Rows) -> Births:
        """When each block was first stored, in seconds since 1970."""
        if not self._set_back_s:
            return self._born[slots]
        births = self._born[slots] - np.uint32(self._set_back_s)
        births[births > self.latest_birth] = 0  # they were moved back to before 1970
        return np.where(self.alive(slots), births, _NEVER)

    def move_births_back(self, seconds: int) -> None:
        self._set_back_s = (self._set_back_s + seconds) % 2**32
        self.latest_birth = max(self.latest_birth - seconds, 0)

    def origins(self, slots: Slots) -> Origins:
        origins = np.empty(len(slots), ORIGIN)
        origins["checksum"] = self.checksum[slots]
        origins["writer"] = self.writers(slots)
        origins["born"] = self.births(slots)
        origins["cache"] = self.caches(slots)
        return origins

    def models(self, slots: Rows) -> Tags:
        return self.sources.model.take(self.source[slots])

    def writers(self, slots: Rows) -> Tags:
        return self.sources.writer.take(self.source[slots])

    def caches(self, slots: Rows) -> CacheTags:
        return self.sources.cache.take(self.source[slots])

    def count_hit(self, slot: int) -> None:
        self.sources.count_hit(self.source.item(slot))

    def count_hits(self, slots: Slots) -> None:
        self.sources.count_hits(self.source.take(slots))

    def alive(self, slots: Rows) -> Mask:
        """Whether each slot has a block that lookups can find."""
        alive: Mask = self._high[slots] != self._no_key
        return alive

    def held(self, slots: Rows) -> Mask:
        """Whether something keeps each block from being evicted."""
        return self.holds[slots].astype(bool)

    def sample(self, count: int) -> Slots:
        """About this many live blocks, evenly spread. Fewer if nearly all slots are free."""
        step = max(self.count / count, self.end / _SCAN_SLOTS, 1)
        slots = np.arange(1, self.end, step).astype(np.intp)
        return slots[self.alive(slots)]

    def slices(self) -> Iterator[slice]:
        """All the slots that have been used by now, a step's worth at a time."""
        for start in range(1, self.end, _SCAN_SLOTS):
            yield slice(start, min(start + _SCAN_SLOTS, self.end))

    def scan(self, test: Callable[[Rows], Mask]) -> Iterator[Slots]:
        """The slots that pass a test, in steps for `in_turns`. A step may find none.

        Those of each step pass it at that moment. A block that is added or changed during the scan
        may be missed.
        """
        for rows in self.slices():
            steps = in_steps(found := test(rows).nonzero()[0] + rows.start)
            yield next(steps, found)
            for slots in steps:
                yield slots[test(slots)]

    def add(
        self,
        digests: Digests,
        sizes: Sizes,
        checksums: Checksums,
        lineage: Lineage,
        writers: Tags | int = 0,
        born: Births | int = 0,
        caches: CacheTags | int = 0,
    ) -> Slots:
        """Gives a slot to each of these keys, which must be distinct and new."""
        self.rehash_for(len(digests))
        slots = self._free_slots.take(len(digests))
        self.fingerprint[slots] = fingerprints(digests)
        self._high[slots] = digests[:, 1]
        self.size[slots] = sizes
        self.checksum[slots] = checksums
        self._parent[slots] = lineage["parent"]
        self.depth[slots] = lineage["depth"]
        self._route[slots] = lineage["route"]
        self.salt[slots] = lineage["salt"]
        self.source[slots] = self.sources.take(lineage["model"], writers, caches, self.size[slots])
        self._born[slots] = (np.int64(self._set_back_s) + born) if self._set_back_s else born
        latest = born if isinstance(born, int) else int(born.max(initial=0))
        self.latest_birth = max(self.latest_birth, latest)
        self.count += len(slots)
        self._table.add(slots)
        if self._next_table:
            self._next_table.add(slots[slots < self._copied])
        return slots

    def remove(self, slots: Slots) -> None:
        """Makes lookups miss these distinct, live blocks. Their slots stay taken until `free`."""
        self.fingerprint[slots] = self._high[slots] = self._no_key
        self.sources.give(self.source.take(slots), self.size.take(slots))
        self.count -= len(slots)

    def free(self, slots: Slots) -> None:
        """Lets new blocks have the slots of these removed ones."""
        self._free_slots.give(slots)

    def rehash_for(self, count: int) -> None:
        """Does the share of replacing a crowded hash table that `count` more blocks call for.

        Filling the new table at once would pause the node. So each put fills a little, and the old
        table answers until the new one is whole. Then each put frees a little of the old one.
        """
        table = self._table
        if self._old_table and self._old_table.shrink():
            self._old_table = None
        if self._next_table is None:
            if table.taken + count <= table.crowded:
                return
            # Filling it passes every slot, live or not. A table for only the live blocks could be
            # crowded again so soon that each put would have to pass most of the index.
            self._next_table, self._copied = self._new_table(self.end + count), 1
        share = count / max(table.full - table.taken, count, 1)
        if not self._next_table.touch(4 * share):
            return
        stop = min(self._copied + int((self.end - self._copied) * share) + 4096, self.end)
        self._next_table.add(self.alive(slice(self._copied, stop)).nonzero()[0] + self._copied)
        self._copied = stop
        if stop == self.end:
            self._old_table, self._table, self._next_table = table, self._next_table, None

    def _new_table(self, blocks: int) -> HashTable:
        return HashTable(blocks, self.fingerprint, self._high)


class _FreeSlots:
    """Hands out used slots before fresh ones, so that the columns' far ends take no memory."""

    def __init__(self, limit: int) -> None:
        self.end = 1  # the first slot that has never been handed out
        self._limit = limit
        self._returned = array("i")

    @property
    def count(self) -> int:
        return self._limit - self.end + len(self._returned)

    def take(self, count: int) -> Slots:
        assert count <= self.count
        if not self._returned:
            self.end += count
            return np.arange(self.end - count, self.end)
        keep = max(len(self._returned) - count, 0)
        reused = np.sort(np.frombuffer(self._returned[keep:], np.intc))
        del self._returned[keep:]
        start, self.end = self.end, self.end + count - len(reused)
        return np.concatenate((reused, np.arange(start, self.end)))

    def give(self, slots: Slots) -> None:
        self._returned.frombytes(slots.astype(np.intc).tobytes())
