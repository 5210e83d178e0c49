"""Notes a Store's matches and puts for `kvstore trace`, for as long as that keeps reading them.

The node never waits for the reader. What does not fit in the log is dropped and counted, and a log
that nobody reads is thrown away.
"""

import logging
import secrets
from dataclasses import dataclass, field

from kvstore.arrays import Digests, Mask, Sizes
from kvstore.events import HEADER, Kind
from kvstore.keys import KEY_BYTES, Keys
from kvstore.protocol import TRACE_LEASE_S
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_server.waiting import Clock

log = logging.getLogger(__name__)

MAX_LOG_BYTES = 16 << 20
_PAGE_BYTES = 512 << 10
_MATCH, _SHARE, _PUT = map(int, Kind)  # a plain integer is quicker to pack


@dataclass(slots=True)
class _Log:
    trace_id: bytes
    began: float  # by the wall clock
    read_at: float = 0.0
    id: bytes = field(default_factory=lambda: secrets.token_bytes(8))
    events: bytearray = field(default_factory=bytearray)
    offset: int = 0  # how many bytes have been read, and removed from `events`
    dropped: int = 0


class Recorder:
    """Call the `note_` methods only while it is `on`."""

    def __init__(self, clock: Clock, wall_clock: Clock) -> None:
        self.on = False
        self._clock, self._wall_clock = clock, wall_clock
        self._log: _Log | None = None  # it outlasts `on`, since clients report their matches late

    def note_match(self, digests: Digests, hits: int) -> None:
        self._add(digests.tobytes(), _MATCH, self._wall_clock(), hits)

    def note_share(self) -> float:
        """Returns the time, for the client to report the whole match with."""
        self._add(b"", _SHARE, now := self._wall_clock())
        return now

    def note_put(self, keys: Keys, sizes: Sizes, stored: Mask) -> None:
        if 0 in stored.tobytes():
            keys = keys[stored]
        if len(keys.digests):
            parent = keys.lineage["parent"].item(0)
            self._add(keys.digests.tobytes(), _PUT, self._wall_clock(), 0, 0, sizes.item(0), parent)

    def take_report(self, match: pb.TracedMatch) -> None:
        """A client's report of a match over several nodes. It may be for an earlier trace."""
        if self._log and self._log.began <= match.traced_at <= self._wall_clock():
            self._add(match.keys, _MATCH, match.traced_at, match.matched_blocks, match.shares)

    def read(self, request: pb.TraceRequest) -> pb.TraceReply:
        current = self._log
        if current and current.trace_id != request.trace_id:
            return pb.TraceReply(busy=True)
        if request.close:
            self._close()
            return pb.TraceReply()
        if not current:
            log.info("a trace is being recorded")
            current = self._log = _Log(request.trace_id, self._wall_clock())
        self.on, current.read_at = not request.stop, self._clock()
        if request.log_id == current.id:
            received = min(max(request.offset - current.offset, 0), len(current.events))
            del current.events[:received]
            current.offset += received
        return pb.TraceReply(
            log_id=current.id,
            events=bytes(memoryview(current.events)[:_PAGE_BYTES]),
            more=len(current.events) > _PAGE_BYTES,
            dropped_events=current.dropped,
            time=self._wall_clock(),
        )

    def tick(self) -> None:
        if self._log and self._clock() - self._log.read_at > TRACE_LEASE_S:
            self._close()

    def _close(self) -> None:
        if self._log:
            log.info("the trace has ended")
        self.on, self._log = False, None

    def _add(
        self,
        keys: bytes,
        kind: int,
        time: float,
        hits: int = 0,
        shares: int = 0,
        block_bytes: int = 0,
        parent: int = 0,
    ) -> None:
        assert self._log
        events = self._log.events
        if len(events) + HEADER.size + len(keys) > MAX_LOG_BYTES:
            self._log.dropped += 1
            return
        events += HEADER.pack(len(keys) // KEY_BYTES, kind, time, hits, shares, block_bytes, parent)
        events += keys
