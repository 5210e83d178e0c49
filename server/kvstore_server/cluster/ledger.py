"""What a node keeps for its cluster, and how it lies on each drive as `kvstore.cluster`."""

import logging
import secrets
from collections import deque
from collections.abc import Iterable
from enum import Enum, auto

from cryptography.exceptions import InvalidTag
from google.protobuf.message import DecodeError
from pydantic import BaseModel, ConfigDict, ValidationError

from kvstore import cluster
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_server.cluster.hints import MAX_BYTES, HintLog
from kvstore_server.flash.format.envelope import Envelope

log = logging.getLogger(__name__)

FILE = "kvstore.cluster"
_SYNCED_RUNS = 8
_DRIVE_EPOCHS = 64  # so many starts may go unseen by any client
DONE_HINTS = 1024


class Verdict(Enum):
    """On the blocks that a node had when it started."""

    WAIT = auto()
    SERVE = auto()
    DROP = auto()


class _SavedLedger(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    version: int  # of several drives' copies, the highest counts
    id: bytes
    node_id: str
    synced_runs: list[bytes]
    drive_epochs: list[bytes]
    done_hints: list[bytes]
    record: bytes  # a ClusterRecord, as is the next
    confirmed_record: bytes
    hints: bytes  # a HintsRequest


class Ledger:
    def __init__(self, copies: Iterable[bytes], key: bytes | None) -> None:
        """Takes the drives' files, and the tenant's key if they are encrypted."""
        self._envelope = Envelope(key, b"cluster")
        self._changes = 0  # besides those of the hints
        self._encoded, self._encoded_from = b"", (0, 0)  # the version, and the room for hints
        self.hints = HintLog()
        self.node_id = ""  # known from the first Sync, or from an earlier run
        self.synced_runs: deque[bytes] = deque(maxlen=_SYNCED_RUNS)
        self.drive_epochs: deque[bytes] = deque(maxlen=_DRIVE_EPOCHS)
        # The ids of hints that this node has applied. A member that was away may still keep them,
        # and applying them again would erase newer blocks.
        self.done_hints: deque[bytes] = deque(maxlen=DONE_HINTS)
        self.start_afresh()
        decoded = list(map(self._decode, copies))
        self.was_lost = bool(decoded) and not any(decoded)  # so the node may have been a member
        if readable := list(filter(None, decoded)):
            self._load(max(readable, key=lambda saved: saved.version))

    def start_afresh(self) -> None:
        self.id = secrets.token_bytes(8)
        self.record = pb.ClusterRecord()
        # The record as it was when this node last knew that it had missed nothing.
        self._confirmed_record = pb.ClusterRecord()
        self.hints.drop(self.hints.newest())
        self._changes += 1

    @property
    def version(self) -> int:
        """Grows whenever there is something new to save."""
        return self._changes + self.hints.changes

    @property
    def may_have_missed_erasures(self) -> bool:
        """Whether others could have taken an erasure while this node was stopped."""
        entry = cluster.entry_of(self.record, self.node_id)
        return entry is not None and not entry.near and (entry.left or bool(self._others()))

    def merge(self, node_id: str, record: pb.ClusterRecord) -> None:
        if cluster.entry_of(record, node_id) is None:
            return  # it is another cluster's
        if (merged := cluster.merge([self.record, record])) != self.record:
            self.record = merged
            self.hints.drop(each.node_id for each in merged.members if each.left)
            self._changes += 1
        self.node_id = self.node_id or node_id

    def keep_hints(self, hints: Iterable[pb.Hint]) -> None:
        """Also for nodes that the record does not list, since it may be behind the sender's."""
        listed = {each.node_id for each in self.record.members}
        members = {each.node_id for each in self.record.members if not each.left}
        unlisted = self.hints.newest().keys() - listed
        for hint in hints:
            for node_id in hint.node_ids:
                if node_id not in listed and len(unlisted) < cluster.MAX_MEMBERS:
                    unlisted.add(node_id)
            self.hints.keep(hint, (n for n in hint.node_ids if n in members or n in unlisted))

    def confirm(self, node_id: str) -> None:
        """Call whenever this node is known to have missed nothing."""
        if (self.node_id, self._confirmed_record) != (node_id, self.record):
            self.node_id, self._confirmed_record = node_id, self.record
            self._changes += bool(self.record.members)  # a node in no cluster keeps no file

    def verdict(self, node_id: str, witnesses: Iterable[pb.ClusterMember]) -> Verdict:
        """Hints are left with every member that is up, so a member's hints are complete if it has
        run all the while that this node was away. If none has, it takes the hints of them all.
        """
        if node_id != self.node_id:  # the hints are under its old id, which nobody asks for
            return Verdict.DROP
        others, before = self._others(), cluster.storing_members(self._confirmed_record)
        heard = {each.node_id: each for each in witnesses if each.node_id in others}
        known = [(each, before[name]) for name, each in heard.items() if name in before]
        if not others or any(now.run_id == then.run_id for now, then in known):
            return Verdict.SERVE
        if heard.keys() != others:
            return Verdict.WAIT
        # Hints go with a member that leaves or loses its ledger. If all have gone, nobody can tell.
        kept = any(now.ledger_id == then.ledger_id for now, then in known)
        return Verdict.SERVE if kept or before.keys() <= {node_id} else Verdict.DROP

    def note_synced_run(self, run_id: bytes) -> None:
        self.synced_runs.append(run_id)
        self._changes += 1

    def begin_drive_epoch(self) -> None:
        self.drive_epochs.append(secrets.token_bytes(6))
        self._changes += bool(self.record.members)

    def note_done_hints(self, ids: list[bytes]) -> None:
        self.done_hints.extend(ids)
        self._changes += bool(ids)

    def encode(self, hints_bytes: int) -> bytes:
        """The file, with hints of at most this size."""
        if (sources := (self.version, min(hints_bytes, MAX_BYTES))) != self._encoded_from:
            self._encoded, self._encoded_from = self._encode(hints_bytes), sources
        return self._encoded  # it is slow to make, and each drive asks for it

    def _encode(self, hints_bytes: int) -> bytes:
        raw = _SavedLedger(
            version=self.version,
            id=self.id,
            node_id=self.node_id,
            synced_runs=list(self.synced_runs),
            drive_epochs=list(self.drive_epochs),
            done_hints=list(self.done_hints),
            record=self.record.SerializeToString(),
            confirmed_record=self._confirmed_record.SerializeToString(),
            hints=pb.HintsRequest(keep=self.hints.within(hints_bytes)).SerializeToString(),
        ).model_dump_json()
        return self._envelope.seal(raw.encode())

    def _others(self) -> set[str]:
        return cluster.storing_members(self.record).keys() - {self.node_id}

    def _decode(self, raw: bytes) -> _SavedLedger | None:
        try:
            saved = _SavedLedger.model_validate_json(self._envelope.open(raw))
            for record in saved.record, saved.confirmed_record:
                pb.ClusterRecord.FromString(record)
            pb.HintsRequest.FromString(saved.hints)
        except (InvalidTag, ValidationError, DecodeError):
            log.warning("a drive's %s is damaged, and is passed over", FILE)
            return None
        return saved

    def _load(self, saved: _SavedLedger) -> None:
        self._changes, self.id, self.node_id = saved.version, saved.id, saved.node_id
        self.synced_runs = deque(saved.synced_runs, _SYNCED_RUNS)
        self.drive_epochs = deque(saved.drive_epochs, _DRIVE_EPOCHS)
        self.done_hints = deque(saved.done_hints, DONE_HINTS)
        self.record = pb.ClusterRecord.FromString(saved.record)
        self._confirmed_record = pb.ClusterRecord.FromString(saved.confirmed_record)
        for hint in pb.HintsRequest.FromString(saved.hints).keep:
            self.hints.keep(hint, hint.node_ids)
