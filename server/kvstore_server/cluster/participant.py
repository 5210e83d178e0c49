"""The calls through which clients keep this node in step with its cluster."""

import asyncio
import hmac
import itertools
import logging
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError
from xxhash import xxh3_64_digest

from kvstore import ProtocolError, cluster
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_server.cluster.holdings import Holdings, LedgerMark
from kvstore_server.cluster.ledger import DONE_HINTS, FILE, Ledger, Verdict
from kvstore_server.cluster.sample import Surveys
from kvstore_server.erasure.modes import Modes, ModeSetting
from kvstore_server.flash.side_file import SideDrive, SideFile
from kvstore_server.waiting import Clock, Tasks

log = logging.getLogger(__name__)

_DRIVE_BYTES_A_HINT_BYTE = 1 << 16  # the file then fits in the room that a drive leaves free
_LEAST_HINT_BYTES = 128 << 10
_SETTINGS = TypeAdapter(list[ModeSetting])


class StoreIdentity(NamedTuple):
    """Who a Store is to its cluster."""

    node: pb.HelloReply  # the node keeps its id, run and `draining` up to date in this
    mode_keys: Callable[[], Sequence[bytes]]  # that sign the tenant's modes, the same on every node
    encryption_key: bytes | None  # the tenant's, if its drives are encrypted


class Participant:
    def __init__(
        self,
        identity: StoreIdentity,
        holdings: Holdings,
        modes: Modes,
        drives: Sequence[SideDrive],
        clock: Clock,
    ) -> None:
        """It keeps its ledger on these drives."""
        self._node, self._mode_keys = identity.node, identity.mode_keys
        self._holdings, self._modes, self._drives, self._clock = holdings, modes, drives, clock
        self._ledger = ledger = Ledger(SideFile.read(drives, FILE), identity.encryption_key)
        # A member saves at once, since a drive may be new or have been away.
        saved = None if ledger.record.members else ledger.version
        self._file = SideFile(drives, FILE, lambda: ledger.version, self._encode, saved)
        self._surveys = Surveys(clock)
        self._last_deletes: deque[tuple[bytes, bytes]] = deque(maxlen=DONE_HINTS)  # id and run
        self._starting_over = False
        self._drive_epochs = list(ledger.drive_epochs)  # as Hello gives them
        self._digest = b""  # of the record and the modes
        self._digest_sources: object = None  # what those were when it was made
        self._tasks = Tasks()

    def mark(self) -> LedgerMark:
        ledger = self._ledger
        done, may_have_missed = list(ledger.done_hints), ledger.may_have_missed_erasures
        return LedgerMark(ledger.id, ledger.version, done, may_have_missed)

    async def start(self) -> None:
        if self._ledger.was_lost:
            await self._holdings.begin(self.mark()._replace(may_have_missed_erasures=True))
            await self._start_over(has_left=False)
        else:
            await self._holdings.begin(self.mark())
        for drive in self._drives:
            self._tasks.start(self._begin_drive_epochs(drive, drive.transitions))
        await self._begin_drive_epoch()

    async def flush(self, deadline: float) -> bool:
        """Syncs the hints and the record, beside the blocks."""
        if not self._file.unsaved:
            return await self._holdings.flush(deadline)
        saving = self._tasks.start(self._file.save())
        synced = await self._holdings.flush(deadline)
        await asyncio.wait([saving], timeout=deadline - self._clock())
        return synced and saving.done() and saving.result()

    async def stop(self) -> None:
        await self._tasks.cancel()
        await self._file.stop()

    async def note_clean_stop(self) -> None:
        """Clients whose changes went to this run then know that none was lost."""
        self._ledger.note_synced_run(self._node.run_id)
        # A client cannot tell this from a crash yet, so it leaves hints of its last deletes.
        run_id = self._node.run_id  # an earlier run ended with a shard's crash, which may undo them
        self._ledger.note_done_hints([each for each, run in self._last_deletes if run == run_id])
        await self._file.save()

    def note_delete(self, erasure_id: bytes) -> None:
        if erasure_id:
            self._last_deletes.append((erasure_id, self._node.run_id))

    def record_digest(self) -> bytes:
        record, modes = sources = self._ledger.record, self._modes.packed
        if sources != self._digest_sources:
            raw = record.SerializeToString(deterministic=True) + modes
            self._digest, self._digest_sources = xxh3_64_digest(raw), sources
        return self._digest

    def standing(self) -> pb.HelloReply:
        """The fields of Hello by which a client sees whether this node needs a Sync."""
        ledger = self._ledger
        if not self._file.unsaved:  # the first try to save the newest may have failed
            self._drive_epochs = list(ledger.drive_epochs)
        return pb.HelloReply(
            modes=self._modes.packed,
            ram_only=not self._drives,
            synced_runs=ledger.synced_runs,
            ledger_id=ledger.id,
            drive_epochs=self._drive_epochs,
            record_digest=self.record_digest(),
            owed=ledger.hints.newest(),
            unconfirmed=self._holdings.awaits_confirmation,
            survey_is_due=ledger.record.replicas > 1 and self._surveys.is_due,
        )

    def sync(self, request: pb.SyncRequest) -> pb.SyncReply:
        node, ledger, version = self._node, self._ledger, self._ledger.version
        ledger.merge(node.node_id, request.record)
        for signed in request.modes:
            self._take_modes(signed)
        if request.HasField("survey"):
            self._surveys.note(request.survey)
        self._judge(request.witnesses if request.run_id == node.run_id else ())
        if ledger.version != version and self._drives:
            self._tasks.start(self._file.save())
        settings = _SETTINGS.dump_json(list(self._modes.settings.values()))
        modes = pb.SignedModes(settings=settings, proofs=self._sign(settings))
        return pb.SyncReply(record=ledger.record, modes=modes)

    def hints(self, request: pb.HintsRequest) -> pb.HintsReply:
        ledger = self._ledger
        ledger.keep_hints(request.keep)
        if request.done:
            ledger.hints.remove(request.node_id, request.done)
            return pb.HintsReply()
        return ledger.hints.page(request.node_id, request.cursor)

    async def apply(self, hints: Sequence[pb.Hint], deadline: float) -> list[bytes]:
        """Returns the ids of those that are done: no restart can bring their blocks back."""
        # This node may become the only witness of others that are still away.
        self._ledger.keep_hints(hints)
        run_id = self._node.run_id  # it changes if a shard crashes, and so may lose them
        erased = await self._holdings.apply(hints, deadline)
        if not await self.flush(deadline) or run_id != self._node.run_id:
            return []
        done = [hint.erasure_id for hint in hints if erased or not hint.HasField("clear")]
        self._ledger.note_done_hints([*{*done}.difference(self._ledger.done_hints)])
        return done

    async def sample(self) -> pb.SampleReply:
        self._surveys.note_sample()
        return await self._holdings.sample()

    def stats(self) -> pb.ClusterStats:
        """Without the count of hidden blocks."""
        record, hints = self._ledger.record, self._ledger.hints
        survey = self._surveys.last_result()
        if record.replicas <= 1:  # it was made when more copies were wanted, and none will follow
            survey.ClearField("short_blocks")
        members = (
            pb.MemberStats(
                node_id=each.node_id,
                address=each.address,
                near=each.near,
                missed_erasures=hints.count(each.node_id),
            )
            for each in record.members
            if not each.left
        )
        return pb.ClusterStats(members=members, replicas=record.replicas, survey=survey)

    async def _begin_drive_epoch(self) -> None:
        """Erasures from now on reach only the drives that work now, so only those get the epoch.

        Clients put it in the cluster's record. A node that starts with none of those drives is then
        seen to be stale. So that a crash cannot look the same, it is saved before it is told.
        """
        self._ledger.begin_drive_epoch()
        epochs = list(self._ledger.drive_epochs)
        if await self._file.save() or all(drive.fault for drive in self._drives):
            self._drive_epochs = epochs

    async def _begin_drive_epochs(self, drive: SideDrive, transitions: int) -> None:
        """One for each time that the drive fails or returns."""
        while transitions := await drive.next_transition(transitions):
            await self._begin_drive_epoch()

    def _take_modes(self, signed: pb.SignedModes) -> None:
        """A tenant's client carries them, so it takes a proof that an admin set them."""
        pairs = itertools.product(self._sign(signed.settings), signed.proofs)
        if any(itertools.starmap(hmac.compare_digest, pairs)):
            try:
                self._modes.merge(_SETTINGS.validate_json(signed.settings))
            except ValidationError:
                raise ProtocolError("the modes are malformed") from None

    @property
    def _has_left(self) -> bool:
        identity = pb.HelloReply(node_id=self._node.node_id, ledger_id=self._ledger.id)
        return cluster.has_left(self._ledger.record, identity)

    def _judge(self, witnesses: Iterable[pb.ClusterMember]) -> None:
        """Decides what becomes of the blocks that this node has."""
        node, ledger = self._node, self._ledger
        if self._has_left:
            # Nobody keeps hints for it now. While it drains, no client reads from it either.
            verdict = Verdict.WAIT if node.draining else Verdict.DROP
        elif not self._holdings.awaits_confirmation:
            verdict = Verdict.SERVE
        else:
            verdict = ledger.verdict(node.node_id, witnesses)
        if self._starting_over:
            return
        if verdict is Verdict.SERVE:
            self._holdings.confirm()
            ledger.confirm(node.node_id)
        elif verdict is Verdict.DROP:
            self._starting_over = True
            self._tasks.start(self._start_over(self._has_left))

    async def _start_over(self, has_left: bool) -> None:
        log.warning("this node cannot know which erasures it has missed, so it drops old blocks")
        # Unless it has left, it has missed no erasure of the blocks put since its restart.
        # Until the drop is synced the ledger must stay as it is, for a restart to drop them again.
        await self._holdings.drop(only_hidden=not has_left)
        ledger, node_id = self._ledger, self._node.node_id
        self._starting_over = False
        if self._has_left and not has_left:  # that came meanwhile, so its new blocks must go too
            self._judge(())
            return
        if node_id not in cluster.storing_members(ledger.record):
            ledger.start_afresh()
        self._holdings.confirm()
        ledger.confirm(node_id)

    def _sign(self, settings: bytes) -> list[bytes]:
        return [
            hmac.digest(key, b"kvstore modes " + settings, "sha256") for key in self._mode_keys()
        ]

    def _encode(self, drive: SideDrive) -> bytes:
        return self._ledger.encode(max(drive.size // _DRIVE_BYTES_A_HINT_BYTE, _LEAST_HINT_BYTES))
