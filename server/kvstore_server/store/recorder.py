"""Notes a Store's matches and puts for `kvstore trace`, for as long as that keeps reading them.

The node never waits for the reader. What does not fit in the log is dropped and counted, and a log
that nobody reads is thrown away.
"""

import logging
import secrets
from collections import deque
from dataclasses import dataclass, field

from kvstore import events
from kvstore.arrays import Digests, Mask, Sizes
from kvstore.events import MAX_PAGE_BYTES, NOTE_WEIGHT, PAGE_WEIGHT, Kind, Note
from kvstore.keys import Keys
from kvstore.protocol import TRACE_LEASE_S
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_server.waiting import Clock

log = logging.getLogger(__name__)

MAX_LOG_BYTES = 16 << 20
_FRAMING_BYTES = 4  # of each page in a reply
_MATCH, _PUT = map(int, Kind)  # a plain integer is quicker to pack


@dataclass(slots=True)
class _Log:
    trace_id: bytes
    began: float  # by the wall clock
    read_at: float = 0.0
    id: bytes = field(default_factory=lambda: secrets.token_bytes(8))
    notes: list[Note] = field(default_factory=list)  # for the next page
    weight: int = 0  # of those
    pages: deque[bytes] = field(default_factory=deque)
    size_bytes: int = 0
    received: int = 0  # how many pages have been read, and removed
    shares: int = 0
    dropped: int = 0

    def add(self, note: Note) -> None:
        self.notes.append(note)
        self.weight += len(note[0]) + NOTE_WEIGHT
        if self.weight >= PAGE_WEIGHT:
            self.end_page()

    def end_page(self) -> None:
        if self.notes:
            self.add_page(events.pack(self.notes))
            self.notes, self.weight = [], 0

    def add_page(self, page: bytes) -> None:
        if self.size_bytes + len(page) > MAX_LOG_BYTES:
            self.dropped += events.count(page)
        else:
            self.pages.append(page)
            self.size_bytes += len(page)

    def pages_after(self, received: int) -> list[bytes]:
        """As many as fit in a reply. They stay, in case that is lost."""
        while self.pages and self.received < received:
            self.size_bytes -= len(self.pages.popleft())
            self.received += 1
        self.end_page()
        pages, room_bytes = list[bytes](), MAX_PAGE_BYTES
        for page in self.pages:
            if (room_bytes := room_bytes - len(page) - _FRAMING_BYTES) < 0 and pages:
                break
            pages.append(page)
        return pages


class Recorder:
    """Call the `note_` methods only while it is `on`."""

    def __init__(self, clock: Clock, wall_clock: Clock) -> None:
        self.on = False
        self._clock, self._wall_clock = clock, wall_clock
        self._log: _Log | None = None  # it outlasts `on`, since clients report their matches late

    def note_match(self, digests: Digests, hits: int) -> None:
        assert self._log
        self._log.add((digests, _MATCH, self._wall_clock(), hits, 0, 0, 0))

    def note_share(self) -> float:
        """Returns the time, for the client to report the whole match with."""
        assert self._log
        self._log.shares += 1
        return self._wall_clock()

    def note_put(self, keys: Keys, sizes: Sizes, stored: Mask) -> None:
        assert self._log
        if 0 in stored.tobytes():
            keys = keys[stored]
        if len(keys.digests):
            parent = keys.lineage["parent"].item(0)
            self._log.add((keys.digests, _PUT, self._wall_clock(), 0, 0, sizes.item(0), parent))

    def take_report(self, page: bytes) -> None:
        """A client's matches over several nodes. They are left for the reader to check."""
        if self._log:
            self._log.add_page(page)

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
        pages = current.pages_after(request.received if request.log_id == current.id else 0)
        return pb.TraceReply(
            log_id=current.id,
            pages=pages,
            more=len(pages) < len(current.pages),
            shares=current.shares,
            dropped_events=current.dropped,
            began=current.began,
            time=self._wall_clock(),
        )

    def tick(self) -> None:
        if self._log and self._clock() - self._log.read_at > TRACE_LEASE_S:
            self._close()

    def _close(self) -> None:
        if self._log:
            log.info("the trace has ended")
        self.on, self._log = False, None
