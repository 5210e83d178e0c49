"""Reads the matches and puts that a target's nodes note, for `kvstore trace`.

No node sees the whole of a match over several. A traced node answers its share with the time, and
the client then reports the whole match to one of them, with its next probe. Each node also counts
its shares, so a report that never comes is noticed.
"""

import math
import secrets
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

from kvstore import protocol
from kvstore.events import Event, unpack
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.deadline import Deadline
from kvstore_client.node import queries
from kvstore_client.routing.jobs import ask_all
from kvstore_client.routing.membership import Membership
from kvstore_client.routing.probed import ProbedNode

_CALL_S = 3.0
_MAX_ROUNDS = 64  # in one `read`, so that it ends even if the nodes note more than it can take


class TraceRefusedError(Exception):
    """No trace can begin, and the message says why."""


@dataclass
class _Tap:
    """How far one node's log has been read."""

    address: str
    log_id: bytes = b""
    received: int = 0  # pages
    shares: int = 0
    dropped: int = 0
    ahead_s: float = 0.0  # its clock, of ours
    drained: bool = False  # the last read got all that it had


class Tracer:
    """One tenant's trace: `begin`, `read` several times a second, `stop`, `read`, and `close`."""

    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self._id, self._stopped = secrets.token_bytes(16), False
        self._taps: dict[str, _Tap] = {}  # by node id
        self._busy: set[str] = set()  # the addresses of nodes that another trace has
        self._breaks = Counter[str]()  # by address: how often its log was lost
        self._unreported_shares = 0

    @property
    def nodes(self) -> list[str]:
        return sorted(tap.address for tap in self._taps.values())

    @property
    def awaits_reports(self) -> bool:
        return self._unreported_shares > 0

    def begin(self) -> list[Event]:
        events = self.read()
        if self._busy:
            raise TraceRefusedError(
                f"another trace is being recorded on {', '.join(sorted(self._busy))}; "
                f"one that was killed ends within {protocol.TRACE_LEASE_S:g} s"
            )
        if not self._taps:
            causes = (f"{node.address} ({node.last_problem})" for node in self._membership.nodes)
            raise TraceRefusedError(f"no node can be traced at {'; '.join(causes)}")
        return events

    def read(self) -> list[Event]:
        """The matches and puts since the last call, with times by this host's clock."""
        events: list[Event] = []
        nodes = self._membership.up
        for tap in self._taps.values():
            tap.drained = False
        for _ in range(_MAX_ROUNDS):
            asked = {node: queries.single(protocol.TRACE, self._request(node)) for node in nodes}
            sent = time.time()
            replies = ask_all(asked, Deadline(_CALL_S))
            received = time.time()
            for node, reply in replies.items():
                events += self._take(node, reply, sent, received)
            if not (nodes := [node for node, reply in replies.items() if reply.more]):
                break
        return events

    def stop(self) -> None:
        """From the next `read` the nodes note no more calls, but still take clients' reports."""
        self._stopped = True

    def close(self) -> None:
        query = queries.single(protocol.TRACE, pb.TraceRequest(trace_id=self._id, close=True))
        ask_all(dict.fromkeys(self._membership.up, query), Deadline(_CALL_S))

    def gaps(self) -> Iterator[str]:
        """What the trace lacks. Ask after the last `read`."""
        for address, count in self._breaks.items():
            yield (
                f"{address} lost what it had noted {'once' if count == 1 else f'{count} times'}: "
                f"it restarted, or was not read for {protocol.TRACE_LEASE_S:g} s"
            )
        for tap in self._taps.values():
            if tap.dropped:
                yield f"{tap.address} dropped {tap.dropped:,} calls that were not read in time"
            if not tap.drained:
                yield f"{tap.address} did not give its last calls"
        for address in sorted(self._busy):
            yield f"another trace was being recorded on {address}"
        for node in self._membership.nodes:
            if node.id not in self._taps and node.address not in self._busy:
                yield f"{node.address} was never traced ({node.last_problem})"
        if self.awaits_reports:
            yield (
                f"{self._unreported_shares:,} shares of matches were never reported whole: "
                "the target is not the whole cluster, or a client was killed or is too old"
            )

    def _request(self, node: ProbedNode) -> pb.TraceRequest:
        tap = self._taps.get(node.id) or _Tap(node.address)
        return pb.TraceRequest(
            trace_id=self._id, log_id=tap.log_id, received=tap.received, stop=self._stopped
        )

    def _take(
        self, node: ProbedNode, reply: pb.TraceReply, sent: float, received: float
    ) -> Iterator[Event]:
        if reply.busy:
            self._busy.add(node.address)
            return
        tap = self._taps.get(node.id)
        if tap is None or tap.log_id != reply.log_id:
            if tap:
                self._breaks[node.address] += 1
            tap = self._taps[node.id] = _Tap(node.address, reply.log_id)
        tap.received += len(reply.pages)
        self._unreported_shares += reply.shares - tap.shares
        tap.shares, tap.dropped, tap.drained = reply.shares, reply.dropped_events, not reply.more
        # Clocks that are kept in step agree better than a round trip can measure. So correct one
        # only by as much as it is shown to be wrong.
        tap.ahead_s = min(max(tap.ahead_s, reply.time - received), reply.time - sent)
        for event in chain.from_iterable(map(unpack, reply.pages)):
            # A client's report may be for an earlier trace, and no node has checked it.
            current = not event.shares or reply.began <= event.time <= reply.time
            if current and math.isfinite(event.time) and event.hits <= len(event.keys):
                self._unreported_shares -= event.shares
                yield event._replace(time=event.time - tap.ahead_s)
