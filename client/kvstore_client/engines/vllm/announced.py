"""The prompts that an engine has served, and how much of each it has announced to routers.

A node knows keys, but a router needs tokens. So the engine remembers its prompts, as a tree of
*segments*, and keeps asking this host's nodes about them. That finds a loss whatever its cause.

    a b c d e f     A segment is a run of blocks. Its first few are announced: those that the host
         \\          holds, together with every block before them.
          x y z     This one's parent is the segment above, and it branches off after 3 blocks.

Routers count the announcements of a block, so each is announced once and removed once.

Asking about every key would take too long. Eviction takes a prompt's last blocks, expiry its first,
and a clear or a restart all of them. So a *round* asks about each segment's *sentinels*: its first
key, and those keys of its last announced block that eviction takes first. It asks about all keys
only where a sentinel is gone, and in a few segments in turn. That *audit* finds a block that was
lost from the middle.
"""

import math
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from kvstore import Keys
from kvstore.arrays import Array, Mask, leading
from kvstore.keys import DIGEST, KEY_BYTES, LINEAGE

# Beyond any of these, the prompts that were served longest ago are forgotten.
MOST_BYTES = 512 << 20
MOST_SEGMENTS = 1 << 15
_MOST_SENTINELS = 1 << 20

_ABSENT_S = 60.0  # a segment that the host lacks is kept for so long: its save may be under way
_SEGMENT_TOKENS = 4096
_OVERHEAD_BYTES = 800  # of a segment's objects
_CALL_KEYS = 8192  # about; a node serves nobody else while it looks them up
_AUDIT_KEYS = 1 << 15  # in a round
_GAIN_KEYS = 1 << 18  # checked in a round for more to announce, which must not hold up removals

_KEY = np.dtype([("digest", DIGEST), ("lineage", LINEAGE)])

BlockHash = int | bytes  # vLLM's, as its events give it


class Scope(NamedTuple):
    """What holds for all blocks of a prompt."""

    lora_id: int | None = None
    lora_name: str | None = None
    salt: str | None = None


class Prompt(NamedTuple):
    """The whole blocks of a request, with its reply."""

    hashes: Array
    tokens: Array  # a row for each block
    keys: Keys  # those of the first block, then those of the second, and so on
    leaves: list[int]  # which of a block's keys eviction takes first
    extra_keys: list[Any] | None = None  # for each block: its LoRA, images and salt
    scope: Scope = Scope()


class Stored(NamedTuple):
    hashes: list[BlockHash]
    parent_hash: BlockHash | None
    tokens: list[int]
    extra_keys: list[Any] | None
    scope: Scope


class Removed(NamedTuple):
    hashes: list[BlockHash]


Change = Stored | Removed
Steps = Iterator[Change | None]  # long work, which its caller may pause after any item


@dataclass(slots=True, eq=False)
class _Segment:
    hashes: Array
    tokens: Array
    keys: bytes  # an array of `_KEY`. Bytes are far quicker to cut and to join.
    extra_keys: list[Any] | None
    scope: Scope
    size_bytes: int
    parent: "_Segment | None"
    branch: int  # how many of the parent's blocks come before this segment
    children: "dict[BlockHash, _Segment]" = field(default_factory=dict)
    announced: int = 0
    wanted_at: float = 0.0  # when it was last served, or not known to be absent

    @property
    def name(self) -> BlockHash:
        name: BlockHash = self.hashes.item(0)
        return name

    @property
    def reachable(self) -> bool:
        """Whether all blocks before it are announced."""
        return self.parent is None or self.parent.announced >= self.branch

    def keys_of(self, block: int) -> bytes:
        width = len(self.keys) // len(self.hashes)
        return self.keys[block * width : (block + 1) * width]

    def sentinels(self, leaves: list[int]) -> bytes:
        last, size = self.keys_of(self.announced - 1), _KEY.itemsize
        return self.keys[:size] + b"".join([last[n * size : (n + 1) * size] for n in leaves])

    def descendants(self, after: int) -> "list[_Segment]":
        """Those that need more than so many of its blocks. Children come before their parents."""
        found = [child for child in self.children.values() if child.branch > after]
        for segment in found:  # which grows meanwhile
            found += segment.children.values()
        return found[::-1]

    def announce(self, count: int) -> Change:
        """Makes so many of its blocks the announced ones."""
        start, self.announced = self.announced, count
        if count < start:
            return Removed(self.hashes[count:start].tolist())
        parent_hash = None
        if start:
            parent_hash = self.hashes.item(start - 1)
        elif self.parent:
            parent_hash = self.parent.hashes.item(self.branch - 1)
        hashes, tokens = self.hashes[start:count].tolist(), self.tokens[start:count].ravel()
        extra_keys = self.extra_keys and self.extra_keys[start:count]
        return Stored(hashes, parent_hash, tokens.tolist(), extra_keys, self.scope)


class _Sentinels:
    """Those of all segments with announced blocks, in one table.

    So a round runs no Python for a segment that has lost nothing.
    """

    def __init__(self) -> None:
        self.segments: list[_Segment] = []
        self._rows: dict[_Segment, int] = {}
        self._table = bytearray()
        self._row_bytes = 0

    def set(self, segment: _Segment, keys: bytes) -> None:
        self._row_bytes = len(keys)
        if (row := self._rows.setdefault(segment, len(self.segments))) == len(self.segments):
            self.segments.append(segment)
        self._table[self._bytes_of(row, row + 1)] = keys

    def remove(self, segment: _Segment) -> None:
        """The last row takes its place."""
        row, last = self._rows.pop(segment), self.segments.pop()
        if last is not segment:
            self.segments[row], self._rows[last] = last, row
            self._table[self._bytes_of(row, row + 1)] = self._table[-self._row_bytes :]
        del self._table[-self._row_bytes :]

    def batches(self, rows: int) -> Iterator[tuple[list[_Segment], bytes]]:
        """From the end, so that a removal meanwhile makes this skip no row."""
        end = len(self.segments)
        while end := min(end, len(self.segments)):
            start = max(end - rows, 0)
            yield self.segments[start:end], bytes(self._table[self._bytes_of(start, end)])
            end = start

    def _bytes_of(self, start: int, end: int) -> slice:
        return slice(start * self._row_bytes, end * self._row_bytes)


class Announced:
    """It does no I/O of its own. All prompts must agree on a block's count of keys and leaves."""

    def __init__(self, holds: Callable[[Keys], Mask | None], clock: Callable[[], float]) -> None:
        """`holds` says which keys this host has, or None if its nodes do not answer."""
        self.size_bytes = 0
        self.answering = True  # the nodes, so far in this round
        self._holds, self._clock = holds, clock
        # The least recently served first. So a parent comes after its children.
        self._segments: OrderedDict[BlockHash, _Segment] = OrderedDict()
        self._sentinels = _Sentinels()
        self._with_unannounced: dict[_Segment, None] = {}  # an ordered set
        self._unaudited: list[BlockHash] = []
        self._parts = 1  # keys for a block
        self._leaves: list[int] = []

    def add(self, prompt: Prompt) -> Steps:
        """The next round announces what the host has of it. This only removes, to make room."""
        self._parts, self._leaves = len(prompt.keys) // len(prompt.hashes), prompt.leaves
        root = self._segments.get(prompt.hashes.item(0))
        if root and root.keys[:KEY_BYTES] != prompt.keys[0]:
            yield from self._forget(root)  # vLLM's hashes go by a LoRA's name; its files changed
        path: list[_Segment] = []
        start = shared = 0
        while start < len(prompt.hashes):
            if segment := self._segments.get(prompt.hashes.item(start)):
                rest = prompt.hashes[start : start + len(segment.hashes)]
                shared = leading(segment.hashes[: len(rest)] == rest)
            else:
                segment = self._new_segment(prompt, start, path[-1] if path else None, shared)
                shared = len(segment.hashes)
            path.append(segment)
            start += shared
        for segment in reversed(path):
            segment.wanted_at = self._clock()
            self._segments.move_to_end(segment.name)
        most_segments = min(MOST_SEGMENTS, _MOST_SENTINELS // len(self._leaves))
        while self.size_bytes > MOST_BYTES or len(self._segments) > most_segments:
            yield from self._forget(next(iter(self._segments.values())))
        yield None

    def forget_all(self) -> Steps:
        while self._segments:
            yield from self._forget(next(iter(self._segments.values())))

    def note_wipe(self) -> None:
        """Routers have dropped all that was announced, so the next rounds announce it again."""
        for segment in self._sentinels.segments:
            segment.announced = 0
        self._sentinels = _Sentinels()
        self._with_unannounced = dict.fromkeys(self._segments.values())

    def round(self) -> Steps:
        """Compares what is announced with what the host holds."""
        self.answering = True
        yield from self._find_losses()
        yield from self._check(self._next_to_audit(), _GAIN_KEYS)
        yield from self._find_gains()

    def _find_losses(self) -> Steps:
        width = 1 + len(self._leaves)
        for segments, keys in self._sentinels.batches(max(_CALL_KEYS // width, 1)):
            held, shortened = self._ask(keys).reshape(-1, width), []
            for row in np.unique(np.flatnonzero(~held) // width).tolist():
                if held[row, 0]:
                    shortened.append(segments[row])
                else:
                    yield from self._announce(segments[row], 0)
            yield None
            yield from self._check(shortened, math.inf)

    def _find_gains(self) -> Steps:
        """Also forgets the segments that have been absent for long."""
        grown, absent, now = [], [], self._clock()
        waiting, count = list(reversed(self._with_unannounced)), max(_CALL_KEYS // self._parts, 1)
        for start in range(0, len(waiting), count):
            segments = waiting[start : start + count]
            held = self._whole_blocks([segment.keys_of(segment.announced) for segment in segments])
            for segment, has_next in zip(segments, held.tolist(), strict=True):
                # A node that does not answer may come back with its blocks.
                if has_next or segment.announced or not self.answering:
                    segment.wanted_at = now
                if has_next and segment.reachable:
                    grown.append(segment)
                elif now - segment.wanted_at > _ABSENT_S:
                    absent.append(segment)
            yield None
        yield from self._check(grown, _GAIN_KEYS)
        for segment in absent:
            if segment.name in self._segments and not segment.announced:
                yield from self._forget(segment)

    def _next_to_audit(self) -> list[_Segment]:
        self._unaudited = self._unaudited or list(self._segments)
        segments, keys = [], 0
        while self._unaudited and keys < _AUDIT_KEYS:
            if (segment := self._segments.get(self._unaudited.pop())) and segment.announced:
                segments.append(segment)
                keys += len(segment.hashes) * self._parts
        return segments

    def _check(self, segments: Iterable[_Segment], most_keys: float) -> Steps:
        """Asks about all their keys, and about those of the segments that this makes reachable."""
        queue = deque(segments)
        while queue and most_keys > 0:
            some, keys = [], 0
            while queue and keys < _CALL_KEYS:
                some.append(queue.popleft())
                keys += len(some[-1].hashes) * self._parts
            most_keys -= keys
            # A byte for each block, since NumPy is slow to start on each of many short runs.
            held, end = self._whole_blocks([segment.keys for segment in some]).tobytes(), 0
            for segment in some:
                start, end = end, end + len(segment.hashes)
                present = len(held[start:end].partition(b"\0")[0])
                before, count = segment.announced, present if segment.reachable else 0
                if count != before:
                    yield from self._announce(segment, count)
                if count > before:
                    queue += (c for c in segment.children.values() if before < c.branch <= count)
            yield None

    def _whole_blocks(self, pieces: list[bytes]) -> Mask:
        return np.asarray(self._ask(b"".join(pieces)).reshape(-1, self._parts).all(axis=1))

    def _ask(self, packed: bytes) -> Mask:
        """Which of these keys the host has. After one silence, a round waits no more."""
        keys = np.frombuffer(packed, _KEY)
        if self.answering and len(keys):
            if (held := self._holds(Keys(keys["digest"], keys["lineage"]))) is not None:
                return held
            self.answering = False
        return np.zeros(len(keys), bool)

    def _announce(self, segment: _Segment, count: int) -> Steps:
        """Also removes the segments that this cuts off."""
        cut_off = segment.descendants(count) if count < segment.announced else []
        for each in *cut_off, segment:
            blocks = count if each is segment else 0
            if blocks != each.announced:
                change, each.wanted_at = each.announce(blocks), self._clock()
                if blocks:
                    self._sentinels.set(each, each.sentinels(self._leaves))
                else:
                    self._sentinels.remove(each)
                if blocks < len(each.hashes):
                    self._with_unannounced[each] = None
                else:
                    del self._with_unannounced[each]
                yield change

    def _forget(self, segment: _Segment) -> Steps:
        """With its descendants."""
        yield from self._announce(segment, 0)
        for each in *segment.descendants(0), segment:
            del self._segments[each.name], self._with_unannounced[each]
            if each.parent:
                del each.parent.children[each.name]
            self.size_bytes -= each.size_bytes
            yield None

    def _new_segment(
        self, prompt: Prompt, start: int, parent: _Segment | None, branch: int
    ) -> _Segment:
        run = slice(start, start + max(_SEGMENT_TOKENS // prompt.tokens.shape[1], 1))
        hashes, tokens = prompt.hashes[run].copy(), prompt.tokens[run].copy()
        its = prompt.keys[run.start * self._parts : run.stop * self._parts]
        keys = np.empty(len(its), _KEY)
        keys["digest"], keys["lineage"] = its.digests, its.lineage
        sentinel_bytes = (1 + len(self._leaves)) * _KEY.itemsize
        size_bytes = _OVERHEAD_BYTES + hashes.nbytes + tokens.nbytes + keys.nbytes + sentinel_bytes
        if extra_keys := prompt.extra_keys and prompt.extra_keys[run]:
            size_bytes += len(repr(extra_keys)) + 64 * len(extra_keys)  # about
        segment = _Segment(
            hashes, tokens, keys.tobytes(), extra_keys, prompt.scope, size_bytes, parent, branch
        )
        if parent:
            parent.children[segment.name] = segment
        self._segments[segment.name], self._with_unannounced[segment] = segment, None
        self.size_bytes += size_bytes
        return segment
