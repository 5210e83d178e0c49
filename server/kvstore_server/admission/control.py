"""Ties the gate to this node's drives, link and index."""

import math
from collections import Counter
from dataclasses import dataclass
from time import monotonic

import numpy as np

from kvstore.arrays import Array, total
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_server.admission.conversations import ConversationEnds
from kvstore_server.admission.gate import Gate, Resource
from kvstore_server.admission.link import Link
from kvstore_server.flash import Flash
from kvstore_server.holds.reading import Reading
from kvstore_server.index import Index
from kvstore_server.quota import Quota

# Prefetches stop short of the budget, so that guesses never close the gate on real work.
_BACKGROUND_SHARE = 0.9
# In overload every read is planned up to its deadline, where any slip would waste its bytes.
_IN_TIME = 0.95


@dataclass(frozen=True, slots=True)
class Caller:
    id: bytes = b""
    over_link: bool = False  # its bytes cross a network link whose speed is known


LOCAL = Caller()


class Admission:
    def __init__(
        self, index: Index, flash: Flash, headroom: float, link: Link, quota: Quota | None = None
    ) -> None:
        self.quota = quota or Quota()
        self.neighbours: list[Gate] = []  # of the other tenants, who use the same drives and link
        self.shares_flash = True  # unless it has its own part of a limit on the drives
        self.gate = Gate(headroom, monotonic())
        self.conversation_ends = ConversationEnds(index)
        self.refusals: Counter[str] = Counter()  # blocks, by reason
        self._sending: dict[Reading, int] = {}  # the bytes of each read that is using the link
        self._index, self._flash = index, flash
        self.link, self._link_rate = link, link.bytes_per_s
        flash.loader.on_read = lambda slots, count: self.charge(slots, Resource.FLASH, count)
        self.tick()

    def tick(self) -> None:
        flash_rate = sum(drive.bytes_per_s for drive in self._flash.drives if drive.responsive)
        capacity = np.array([flash_rate or math.inf, self._link_rate, self._link_rate])
        if others := self.neighbours:
            # What they leave, but an equal share at least, so that none can shut another out.
            shared = np.array([self.shares_flash, True, True])
            left = capacity - shared * self.gate.headroom * sum(gate.demand for gate in others)
            capacity = np.maximum(left, capacity / (len(others) + 1))
        self.gate.update(monotonic(), capacity.tolist())
        self._flash.loader.tick(background=self.gate.has_room(_BACKGROUND_SHARE))

    def charge(self, slots: Array, resource: Resource, count: int) -> None:
        if count:
            self.gate.charge(self._index.models(slots[:1]).item(), resource, count)

    def admit(self, parent: int, model: int, *, continuing: bool) -> float:
        """0 if blocks may be stored below this slot, or else when to ask again."""
        return (
            0.0 if continuing or self.conversation_ends.is_end(parent) else self.gate.admit(model)
        )

    def begin_read(self, reading: Reading, earlier: Array, caller: Caller, deadline: float) -> None:
        """Begins a read, cut to the leading blocks that can arrive in time after `earlier` keys."""
        count, due = len(slots := reading.slots), 0.0
        if self._flash.drives or caller.over_link or self.quota.limited:
            ahead = self._index.find(earlier) if len(earlier) else slots[:0]
            ahead = ahead[ahead != 0]
            seconds, due = self.arrivals(caller, np.concatenate((ahead, slots)), deadline)
            if len(late := (seconds > _IN_TIME * max(deadline - monotonic(), 0)).nonzero()[0]):
                count = max(late.item(0) - len(ahead), 0)
        reading.begin(count, due, caller.id)
        if reading.cut:
            self.refusals["deadline"] += reading.cut
        if caller.over_link:
            count_bytes = total(self._index.size[reading.slots])
            self.charge(slots, Resource.LINK_OUT, count_bytes)
            self._sending[reading] = count_bytes
            reading.on_close = lambda: self._sending.pop(reading)

    def stored(self, slots: Array, count_bytes: int, caller: Caller) -> None:
        self.conversation_ends.added(slots)
        if self._flash.drives:
            self.charge(slots, Resource.FLASH, count_bytes)
        if caller.over_link:
            self.charge(slots, Resource.LINK_IN, count_bytes)

    def arrivals(self, caller: Caller, slots: Array, deadline: float) -> tuple[Array, float]:
        """The seconds until each block would be with the caller, and its reads' due time."""
        seconds, due = self._flash.loader.forecast(slots, caller.id, deadline)
        if caller.over_link:
            # On average, a read under way is half done.
            sent = sum(self._sending.values()) // 2 + self._index.size[slots].cumsum()
            seconds = np.maximum(seconds, sent / self._link_rate)
        if self.quota.limited:
            seconds = np.maximum(seconds, self.quota.seconds_for(self._index.size[slots].cumsum()))
        return seconds, due

    def stats(self) -> pb.AdmissionStats:
        gate = self.gate
        return pb.AdmissionStats(
            state=gate.state,
            headroom=gate.headroom,
            budget_left=1 - gate.used,
            queued_reads=self._flash.loader.queued_reads,
            refused_blocks=self.refusals,
            resources=[
                pb.ResourceStats(
                    name=resource.name.lower(),
                    capacity_bytes_per_s=gate.capacity[resource],
                    average_bytes_per_s=gate.demand[resource],
                    peak_bytes_per_s=gate.peak[resource],
                )
                for resource in Resource
                if gate.capacity[resource] < math.inf
            ],
        )
