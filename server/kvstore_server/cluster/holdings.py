"""What a node does to its blocks for its cluster: hide, show, drop and erase them."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from kvstore.keys import DIGEST
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_server.blocks.selection import EVERY_BLOCK, Selection
from kvstore_server.cluster.ledger import FILE, Ledger
from kvstore_server.cluster.sample import Sampler
from kvstore_server.erasure.eraser import Eraser
from kvstore_server.erasure.visibility import Visibility
from kvstore_server.flash import Flash
from kvstore_server.flash.device.drive import Drive
from kvstore_server.flash.side_file import SideFile
from kvstore_server.waiting import Clock

log = logging.getLogger(__name__)

_RECENT_ERASURES = 1 << 15
_RETRY_S = 10.0


class LedgerMark(NamedTuple):
    """What the ledger says as a Store begins to serve."""

    id: bytes
    version: int
    done_hints: list[bytes]
    may_have_missed_erasures: bool


class Holdings(Protocol):
    """One tenant's blocks on a node: those of a Store, or of a Store in each shard."""

    @property
    def awaits_confirmation(self) -> bool: ...

    async def begin(self, mark: LedgerMark) -> None:
        """Comes before any call is served. It hides the blocks if they may have been erased."""

    def confirm(self) -> None:
        """Shows the blocks that were hidden."""

    async def drop(self, *, only_hidden: bool) -> None:
        """Returns once no restart can bring the blocks back."""

    async def apply(self, hints: Sequence[pb.Hint], deadline: float) -> bool:
        """Makes the erasures that are new. Returns whether the clears' bytes were gone in time."""

    async def flush(self, deadline: float) -> bool: ...

    async def sample(self) -> pb.SampleReply: ...


class StoreHoldings:
    def __init__(
        self,
        sampler: Sampler,
        visibility: Visibility,
        eraser: Eraser,
        flash: Flash,
        encryption_key: bytes | None,
        clock: Clock,
    ) -> None:
        self._sampler, self._visibility, self._eraser = sampler, visibility, eraser
        self._flash, self._encryption_key, self._clock = flash, encryption_key, clock
        self._recent: OrderedDict[bytes, None] = OrderedDict()
        self._mark: asyncio.Future[LedgerMark] = asyncio.Future()

    @property
    def awaits_confirmation(self) -> bool:
        return self._visibility.awaits_confirmation

    async def begin(self, mark: LedgerMark) -> None:
        self._recent.update(dict.fromkeys(mark.done_hints))
        self._mark.set_result(mark)
        some_failed = any(drive.fault for drive in self._flash.drives)
        if mark.may_have_missed_erasures and (
            count := self._visibility.hide_until_confirmed(more_may_return=some_failed)
        ):
            log.info("%d blocks are hidden until a client has heard from other members", count)

    def confirm(self) -> None:
        self._visibility.confirm()

    async def drop(self, *, only_hidden: bool) -> None:
        if only_hidden:
            await self._eraser.clear_unconfirmed()
        else:
            await self._eraser.clear(EVERY_BLOCK, self._clock())
        flash = self._flash
        while not (
            await flash.flush(self._clock() + _RETRY_S) or all(d.fault for d in flash.drives)
        ):
            await asyncio.sleep(1)

    async def apply(self, hints: Sequence[pb.Hint], deadline: float) -> bool:
        new = [hint for hint in hints if self.is_new(hint.erasure_id)]
        if keys := b"".join(hint.keys for hint in new):
            self._eraser.delete(np.frombuffer(keys, DIGEST))
        for hint in new:
            if hint.HasField("clear"):
                self._eraser.start_clear(Selection.of(hint.clear))
        clears = any(hint.HasField("clear") for hint in hints)
        # A clear that the node has seen by another way may still be under way.
        return not clears or await self._eraser.wait_until_erased(deadline)

    async def flush(self, deadline: float) -> bool:
        return await self._flash.flush(deadline)

    async def sample(self) -> pb.SampleReply:
        return await self._sampler.sample()

    def is_new(self, erasure_id: bytes) -> bool:
        """Notes an erasure's id. False if it has come before: a repeat could take newer blocks."""
        if erasure_id in self._recent:
            return False
        if erasure_id:
            self._recent[erasure_id] = None
            if len(self._recent) > _RECENT_ERASURES:
                self._recent.popitem(last=False)
        return True

    async def has_later_ledger(self, drive: Drive) -> bool:
        """For a drive that was out at the start. If so, this node may not know what it missed."""
        mark = await asyncio.shield(self._mark)
        copies = await drive.scheduler.run_now(SideFile.read_one, drive, FILE)
        theirs = Ledger(copies, self._encryption_key)
        is_earlier = theirs.id == mark.id and theirs.version <= mark.version
        return theirs.was_lost or (bool(theirs.record.members) and not is_earlier)
