"""The rules of keeps: what may be kept, and until when.

A keep only marks its blocks as *kept*, which no tier evicts. With drives it is the copy on flash
that stays, so a keep takes no RAM. Without drives the node also pins the blocks, in its own name.

Anything else that removes a block, such as a delete, a clear or its age, takes it out of its keeps.
Storing it again does not put it back. But a block that went with a drive is only *away*, and
rejoins its keeps if that drive brings it back.
"""

import asyncio
import logging
import math
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from kvstore.arrays import Digests, among, distinct, total
from kvstore.keys import DIGEST, fingerprints, first_of_each
from kvstore.protocol import MAX_KEYS, SIZE
from kvstore.units import show_size
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_server.blocks.pins import Pins
from kvstore_server.blocks.states import BlockStates
from kvstore_server.erasure.visibility import Visibility
from kvstore_server.flash import Flash
from kvstore_server.index import Slots
from kvstore_server.keeping.keep_file import DRIVE_BYTES_A_KEY, KeepFile, SavedKeep
from kvstore_server.space import footprints
from kvstore_server.waiting import Clock, Tasks

log = logging.getLogger(__name__)

_MAX_KEEPS = 512  # so that a list of them fits in one message
_LEAST_KEYS, _MOST_KEYS = 1 << 14, 1 << 18  # in all keeps together
_PINNER = secrets.token_bytes(33)  # an id that no client can give
_NO_SLOTS: Slots = np.empty(0, np.intp)
_NO_KEYS: Digests = np.empty(0, DIGEST)


@dataclass
class _Keep:
    model: str
    tokens: int
    blocks: int  # in the whole keep, of which this node may have only some
    until: float  # in seconds since 1970
    slots: Slots = field(default_factory=_NO_SLOTS.copy)  # sorted
    away: Digests = field(default_factory=_NO_KEYS.copy)

    def __len__(self) -> int:
        return len(self.slots) + len(self.away)


class Keeps:
    def __init__(
        self,
        states: BlockStates,
        visibility: Visibility,
        pins: Pins,
        flash: Flash,
        released: Callable[[Slots], None],
        quota_bytes: int,
        encryption_key: bytes | None,
        clock: Clock,
        wall_clock: Clock,
    ) -> None:
        """`released` is told of blocks that may be evicted again."""
        self.quota_bytes = quota_bytes
        self._states, self._index, self._visibility = states, states.index, visibility
        self._pins, self._flash, self._released = pins, flash, released
        self._clock, self._wall_clock = clock, wall_clock
        self._keeps: dict[tuple[str, int], _Keep] = {}  # by name and version
        self._slots, self._bytes = _NO_SLOTS, 0  # of all keeps, with each block once
        self._next_expiry, self._removals_seen, self._any_away = math.inf, 0, False
        self._tasks = Tasks()
        smallest = min((drive.size for drive in flash.drives), default=math.inf)
        self._max_keys = int(min(max(smallest / DRIVE_BYTES_A_KEY, _LEAST_KEYS), _MOST_KEYS))
        self._file = KeepFile(
            flash.drives, flash.siblings, encryption_key, self._to_save, self._load, wall_clock
        )
        self._load(self._file.found)

    def __bool__(self) -> bool:
        return bool(self._keeps)

    @property
    def kept_bytes(self) -> int:
        self.settle()
        return self._bytes

    async def keep(self, info: pb.KeepInfo, digests: Digests, deadline: float) -> pb.KeepReply:
        """Adds all these blocks to a keep, or none. It answers once a crash could not undo that."""
        self.settle()
        slots, label = self._visibility.find(digests), (info.name, info.version)
        if not slots.all() or not len(slots):
            return pb.KeepReply(refusal="it lacks some of the blocks", lacks_blocks=True)
        now = self._wall_clock()
        new = _Keep(info.model, info.tokens, info.blocks, now + info.seconds)
        keep = self._keeps.setdefault(label, new)
        added = distinct(slots[~among(slots, keep.slots)])
        keep.slots, added_digests = _merged(keep.slots, added), self._index.digests(added)
        refusal = self._over_limit(self.quota_bytes) or self._apply()
        if not refusal and self._flash.drives:
            refusal = await self._make_durable(digests, deadline)
        self.settle()
        slots = self._visibility.find(digests)
        lost = self._keeps.get(label) is not keep or not among(slots, keep.slots).all()
        if refusal or lost:
            keep.slots = keep.slots[~among(keep.slots, np.sort(self._index.find(added_digests)))]
            keep.away = keep.away[~np.isin(fingerprints(keep.away), fingerprints(added_digests))]
            self._apply()
            refusal = refusal or "the blocks were removed or released meanwhile"
            return pb.KeepReply(refusal=refusal)
        sizes = self._index.size[slots].astype(SIZE).tobytes()
        return pb.KeepReply(keep=self._describe(label, keep), sizes=sizes)

    async def release(self, name: str, versions: range, deadline: float) -> pb.ReleaseReply:
        """Ends the keeps of this name whose versions are in that range."""
        self.settle()
        ended = [(its, v) for its, v in self._keeps if its == name and v in versions]
        for label in ended:
            del self._keeps[label]
        if ended:
            self._apply()
        return pb.ReleaseReply(released=bool(ended), saved=await self.save(deadline))

    def listing(self) -> pb.ListKeepsReply:
        self.settle()
        return pb.ListKeepsReply(keeps=(self._describe(*each) for each in self._keeps.items()))

    def page(self, name: str, version: int, start: int) -> pb.ListKeptReply:
        """Some of a keep's blocks, less those that no call can see."""
        self.settle()
        keep, index = self._keeps.get((name, version)), self._index
        slots = _NO_SLOTS if keep is None else keep.slots[start : start + MAX_KEYS]
        slots = slots[self._visibility.find(index.digests(slots)) != 0]
        return pb.ListKeptReply(
            fingerprints=index.fingerprint[slots].tobytes(),
            sizes=index.size[slots].astype(SIZE).tobytes(),
        )

    def settle(self) -> None:
        """Ends the keeps whose time is up, and takes removed blocks out of the others."""
        now = self._wall_clock()
        if now >= self._next_expiry or self._states.kept_removals != self._removals_seen:
            self._removals_seen = self._states.kept_removals
            lost, self._states.lost_kept = self._states.lost_kept, []
            self._keeps = {label: keep for label, keep in self._keeps.items() if keep.until > now}
            for keep in self._keeps.values():
                if lost:
                    went = (digests[among(slots, keep.slots)] for slots, digests in lost)
                    keep.away = np.concatenate([keep.away, *went])
                keep.slots = keep.slots[self._index.kept[keep.slots]]
            self._apply()
        if self._any_away and not self._flash.lacks_a_drive:
            self._rejoin()
            for keep in self._keeps.values():
                keep.away = _NO_KEYS
            self._apply()

    async def read_returned(self) -> None:
        """Call before a drive brings back blocks. It may have the only list of the keeps."""
        await self._file.read_returned()

    def note_returned(self) -> None:
        """A drive has brought back blocks. Call it before any of them can be evicted."""
        self.settle()
        if self._any_away and self._rejoin():
            self._apply()

    async def save(self, deadline: float) -> bool:
        """Whether the drives had every change in time."""
        self.settle()
        if not self._file.unsaved:
            return True
        saving = self._tasks.start(self._file.save())
        await asyncio.wait([saving], timeout=max(deadline - self._clock(), 0))
        return saving.done() and not saving.cancelled() and saving.result()

    async def stop(self) -> None:
        await self._tasks.cancel()
        self.settle()
        await self._file.stop()

    def _load(self, saved: list[SavedKeep]) -> None:
        self.settle()
        for each in saved:
            if each.until > self._wall_clock():
                new = _Keep(each.model, each.tokens, each.blocks, each.until)
                keep = self._keeps.setdefault((each.name, each.version), new)
                keys = np.concatenate((keep.away, np.frombuffer(each.keys, DIGEST)))
                keep.away = keys[first_of_each(keys)]
        if saved:
            self._rejoin()
            self._apply()

    def _rejoin(self) -> bool:
        """Takes back the blocks that were away and are in the index. Returns whether any are.

        A keep outlasts a lower quota, but not a loss of room that leaves too little for puts.
        """
        back = _NO_SLOTS
        for keep in self._keeps.values():
            if (found := (slots := self._index.find(keep.away)) != 0).any():
                keep.slots, keep.away = _merged(keep.slots, slots[found]), keep.away[~found]
                back = np.append(back, slots[found])
        self._flash.write_behind(distinct(back))  # one that was stored again may be only in RAM
        while len(back) and self._keeps and (cause := self._over_limit(math.inf)):
            (name, _), _ = self._keeps.popitem()
            log.warning("the keep %r has ended, since %s", name, cause)
        return len(back) > 0

    def _over_limit(self, quota_bytes: float) -> str:
        """Why the node cannot have all of `_keeps`, if it cannot."""
        slots, drives = self._union(), self._flash.drives
        needed = total(footprints(self._index.size[slots]))
        if needed > quota_bytes and needed > self._bytes:
            return (
                f"that takes {show_size(needed - self._bytes)}, and {show_size(self._bytes)} of "
                f"its quota of {show_size(quota_bytes)} is in use; release a keep, or raise "
                "--keep-quota or the tenant's keep_quota"
            )
        if drives and needed > sum(drive.size for drive in drives if not drive.fault) // 2:
            return "keeps would take over half of its working drives"
        if len(self._keeps) > _MAX_KEEPS:
            return f"it has {_MAX_KEEPS} keeps, which is the most"
        if len(slots) > self._index.max_blocks // 2:
            return "keeps would take over half of its index; raise --max-blocks"
        if sum(map(len, self._keeps.values())) > self._max_keys:
            return f"its keeps would name over {self._max_keys:,} blocks, which is the most"
        return ""

    def _apply(self) -> str:
        """Makes the blocks' states agree with `_keeps`. Returns why they do not, if so."""
        self._keeps = {label: keep for label, keep in self._keeps.items() if len(keep)}
        self._any_away = any(len(keep.away) for keep in self._keeps.values())
        before, slots = self._slots, self._union()
        self._slots, self._bytes = slots, total(footprints(self._index.size[slots]))
        self._next_expiry = min((keep.until for keep in self._keeps.values()), default=math.inf)
        self._states.keep(slots)
        self._states.release(ended := before[~among(before, slots)])
        self._released(ended[self._index.alive(ended)])
        self._file.note_change()
        if self._flash.drives:
            return ""
        self._pins.unpin_all(_PINNER)
        if self._pins.pin(_PINNER, slots, math.inf).all():
            return ""
        return "it has no drives, so keeps share the RAM for pins, and that is full"

    async def _make_durable(self, digests: Digests, deadline: float) -> str:
        flash = self._flash
        flash.write_behind(distinct(self._index.find(digests)))
        synced = await flash.flush(deadline)
        slots = self._index.find(digests)
        if not self._states.on_flash(slots[slots != 0]).all():
            return "its drives did not take the blocks in time; see `kvstore status`"
        # A flush also fails for other blocks that no drive could take.
        if not ((synced or await flash.flush_deletes(deadline)) and await self.save(deadline)):
            return "its drives did not sync in time; see `kvstore status`"
        return ""

    def _describe(self, label: tuple[str, int], keep: _Keep) -> pb.KeepInfo:
        until = keep.until
        if len(keep.slots) and (max_age_s := self._visibility.max_age_s):
            until = min(until, int(self._index.births(keep.slots).min()) + max_age_s)
        return pb.KeepInfo(
            name=label[0],
            version=label[1],
            model=keep.model,
            tokens=keep.tokens,
            blocks=keep.blocks,
            seconds=until - self._wall_clock(),
            blocks_here=len(keep.slots),
            cut_short=until < keep.until,
        )

    def _union(self) -> Slots:
        return _merged(*(keep.slots for keep in self._keeps.values()))

    def _to_save(self) -> list[SavedKeep]:
        self.settle()
        return [
            SavedKeep(
                name=name,
                version=version,
                model=keep.model,
                tokens=keep.tokens,
                blocks=keep.blocks,
                until=keep.until,
                keys=self._index.digests(keep.slots).tobytes() + keep.away.tobytes(),
            )
            for (name, version), keep in self._keeps.items()
        ]


def _merged(*parts: Slots) -> Slots:
    return distinct(np.concatenate([_NO_SLOTS, *parts]))
