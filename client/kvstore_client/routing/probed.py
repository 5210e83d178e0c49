"""A node of the client's target, and whether it is up."""

import contextlib
import math
import threading
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import TypeVar

from kvstore import events, protocol
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.deadline import Deadline
from kvstore_client.node.changes import Changes
from kvstore_client.node.dialer import Dialer
from kvstore_client.node.remote import RemoteNode
from kvstore_client.node.session import Session
from kvstore_client.threads import surviving

T = TypeVar("T")

PROBE_EVERY_S = 0.5
PROBE_S = 1.0  # a node that takes longer to say hello is down
_FIRST_PROBE_S = 4.0  # it may have to try several lanes
_MAX_TRACED = 4096  # matches that wait for a probe; the trace reports any more as a gap


class ProbedNode(RemoteNode):
    """A thread of its own probes the node, and calls never wait for one that it has found down.

    The point is to turn to other nodes in time. So the only node of a target is never marked down:
    each call tries it, for as long as the call's own deadline allows.
    """

    def __init__(
        self,
        address: str,
        dialer: Dialer,
        changes: Changes | None = None,
        on_change: Callable[[], None] | None = None,
    ) -> None:
        """`on_change` hears of each change that a probe finds. The only node has none."""
        super().__init__(address, dialer, changes)
        self.whole = self  # for a shard, its node
        self.shards: list[ProbedNode] = []  # see `shards.py`
        self.shards_lock = threading.Lock()
        self.last_probe = pb.HelloReply()
        self._probed_lane = ""
        self.down = False
        self.small = False  # as it said in its latest lookup or probe
        self.arrivals = 0  # how often a probe has found it back, or restarted
        self.listed_until = math.inf  # finite once DNS or etcd has stopped listing it
        self._on_change = on_change
        self._untold = False  # `on_change` has yet to hear of what the last probe found
        self._calls: set[Deadline] = set()  # under way
        self.unreported_matches: deque[tuple[str, int, int]] = deque()
        self.unreported_traced: deque[events.Note] = deque(maxlen=_MAX_TRACED)
        self._has_more_traced = False  # than the last probe could take
        self._wake = threading.Event()
        self._prober: threading.Thread | None = None
        if on_change:
            self.probe_now()

    @property
    def up(self) -> bool:
        """Until the first probe ends, a node is neither up nor down."""
        return bool(self.last_probe.node_id) and not self.down

    def while_up(self, work: Callable[[Deadline], T | None], deadline: Deadline) -> T | None:
        """None if the node is down. If it goes down meanwhile, `deadline` is cancelled."""
        if self._on_change is None:
            return work(deadline)
        self._calls.add(deadline)
        try:
            if self.down:
                return None
            result = work(deadline)
            if self.lost:
                self._mark_down()
                self.probe_now()
            return result
        finally:
            self._calls.discard(deadline)

    def probe_now(self) -> None:
        """A probe also brings the node the deletes that it has missed, as any call does."""
        self._wake.set()
        if self._prober is None:
            self._prober = threading.Thread(target=self._keep_probing, name="kvstore", daemon=True)
            try:
                self._prober.start()
            except RuntimeError:  # the process has no thread to spare; the next call tries again
                self._prober = None
                raise

    def note_match(self, model: str, matched: int, unmatched: int) -> None:
        """The next probe has this node count a match that went to several."""
        self.unreported_matches.append((model, matched, unmatched))
        if self._prober is None:
            with contextlib.suppress(RuntimeError):
                self.probe_now()

    def note_traced(self, match: events.Note) -> None:
        """The next probe brings this node the whole match, for its trace."""
        self.unreported_traced.append(match)
        if len(self.unreported_traced) == _MAX_TRACED // 4:
            self.probe_now()

    def next_probe(self) -> pb.HelloRequest:
        """It takes the unreported matches. If it is lost, so are they."""
        totals: dict[str, tuple[int, int]] = {}
        with contextlib.suppress(IndexError):  # none is left
            while len(totals) < protocol.MAX_MATCH_COUNTS:
                model, matched, unmatched = self.unreported_matches.popleft()
                matched_so_far, unmatched_so_far = totals.get(model, (0, 0))
                totals[model] = matched_so_far + matched, unmatched_so_far + unmatched
        matches = (
            pb.MatchCounts(model=model, matched_blocks=matched, unmatched_blocks=unmatched)
            for model, (matched, unmatched) in totals.items()
        )
        notes, weight = [], 0
        with contextlib.suppress(IndexError):
            while weight < events.PAGE_WEIGHT:
                notes.append(self.unreported_traced.popleft())
                weight += len(notes[-1][0]) + events.NOTE_WEIGHT
        self._has_more_traced = weight >= events.PAGE_WEIGHT
        traced = events.pack(notes) if notes else b""
        return pb.HelloRequest(protocol=protocol.VERSION, matches=matches, traced=traced)

    def close(self) -> None:
        super().close()
        self._wake.set()
        self._cancel_calls()
        with self.shards_lock:
            for shard in self.shards:
                shard.close()

    def abandon(self) -> None:
        super().abandon()
        for shard in self.shards:
            shard.abandon()

    def _note_session(self, session: Session) -> None:
        """A node may restart between two probes. No call reaches it before the next."""
        probed = self.last_probe.run_id
        if probed not in (b"", session.hello.run_id) and threading.current_thread() != self._prober:
            self._mark_down()
            self.probe_now()
            raise ConnectionError("the node has restarted")
        super()._note_session(session)

    def _keep_probing(self) -> None:
        while not (self.closed or self._is_unlisted_for_good()):
            self._wake.clear()
            if self._on_change or self.has_missed_deletes or self.unreported_matches:
                with surviving("a probe"):
                    self._probe()
                    while self._has_more_traced and not self.down:
                        self._probe()
            self._wake.wait(PROBE_EVERY_S)
        self.close()
        self._mark_down()

    def _is_unlisted_for_good(self) -> bool:
        if self.down:
            return self.listed_until < math.inf
        return monotonic() > self.listed_until and not self.last_probe.draining

    def _probe(self) -> None:
        deadline = Deadline(PROBE_S if self.up or self.down else _FIRST_PROBE_S)
        sent_at, reply = monotonic(), self.call(protocol.HELLO, self.next_probe(), deadline)
        if reply:
            self.changes.note_probe(reply.node_id, sent_at)
            self.small = reply.small
            if (hello := self.hello).shard_weights and hello.run_id == reply.run_id:
                hello.shard_weights[:] = reply.shard_weights  # a drive may have failed or returned
        if self._on_change is None:
            return
        if reply is None:
            self._mark_down()
            self._cancel_calls()
        elif (
            self.down or reply != self.last_probe or self._untold or self.lane != self._probed_lane
        ):
            self._probed_lane = self.lane  # which decides whether its shards can be reached
            self.arrivals += self.down or reply.run_id != self.last_probe.run_id
            self.last_probe, self.down = reply, False
            self._tell(self._on_change)

    def _mark_down(self) -> None:
        if self._on_change and (not self.down or self.closed or self._untold):
            self.down = True
            self._tell(self._on_change)

    def _tell(self, on_change: Callable[[], None]) -> None:
        self._untold = True
        on_change()
        self._untold = False

    def _cancel_calls(self) -> None:
        for deadline in self._calls.copy():
            deadline.cancel()
