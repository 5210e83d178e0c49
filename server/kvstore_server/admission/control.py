"""One Store's admission: it ties the gate and the quota to the node's drives, link and index."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np

from kvstore.arrays import Digests, Seconds, total
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_server.admission.conversations import ConversationEnds, ExpectedKeys
from kvstore_server.admission.gate import Gate, Resource
from kvstore_server.admission.link import Link
from kvstore_server.admission.quota import Quota
from kvstore_server.flash import Flash
from kvstore_server.flash.read_order import URGENT
from kvstore_server.index import Index, Slots
from kvstore_server.waiting import Clock

# Prefetches stop at this share of the budget, so that guesses never close the gate on real work.
_BACKGROUND_SHARE = 0.9
# A get is planned to end within this share of its time. In overload every get is planned right up
# to its limit, and one that then slipped past the deadline would have read its bytes for nothing.
_IN_TIME = 0.95
_QUIET_TICK_S = 1.0  # while a tenant has no traffic, its gate has only figures to let decay


@dataclass(frozen=True, slots=True)
class Caller:
    id: bytes = b""
    over_link: bool = False  # its bytes cross a network link whose speed is known


LOCAL = Caller()


class Admission:
    def __init__(
        self,
        index: Index,
        flash: Flash,
        link: Link,
        quota: Quota,
        gate: Gate,
        other_gates: list[Gate],
        clock: Clock,
        *,
        shares_flash: bool,
    ) -> None:
        """`other_gates` are the other tenants', who use the same link and drives.

        `shares_flash` is False if each tenant has its own part of a limit on the drives.
        """
        self.quota = quota
        self.conversation_ends = ConversationEnds(index)
        self._expected = ExpectedKeys()
        self.refusals: Counter[str] = Counter()  # blocks, by reason
        self._index, self._flash, self._link, self._clock = index, flash, link, clock
        self._gate, self._other_gates, self._shares_flash = gate, other_gates, shares_flash
        self._sending_bytes = 0  # of the gets that are using the link
        self._updated_at = -math.inf
        self.tick()

    def caller(self, client_id: bytes, host: str | None) -> Caller:
        return Caller(client_id, host is not None and self._link.carries(host))

    def tick(self) -> None:
        gate, loader = self._gate, self._flash.loader
        has_reads = (
            self._sending_bytes or loader.wanted_at >= self._updated_at or loader.queued_reads
        )
        is_due = gate.remembers_traffic and self._clock() - self._updated_at >= _QUIET_TICK_S
        if has_reads or is_due or not gate.is_quiet:
            self._update()

    def _update(self) -> None:
        """Tells the gate of the drives' reads and of each resource's capacity."""
        self._updated_at = self._clock()
        gate, loader, link_rate = self._gate, self._flash.loader, self._link.bytes_per_s
        for model, count_bytes in loader.take_read_bytes().items():
            gate.charge(model, Resource.FLASH, count_bytes)
        flash_rate = sum(drive.bytes_per_s for drive in self._flash.drives if drive.responsive)
        capacity = np.array([flash_rate or math.inf, link_rate, link_rate])  # by Resource
        if others := self._other_gates:
            # A tenant may use what the others leave, and always an equal share, so that none can
            # shut another out.
            shared = np.array([self._shares_flash, True, True])
            left = capacity - shared * gate.headroom * sum(other.demand for other in others)
            capacity = np.maximum(left, capacity / (len(others) + 1))
        # Another tenant's readers need protecting too.
        latest = max(loader.wanted_at, *(each.read_at for each in (gate, *others)))
        gate.read_at = self._clock() if self._sending_bytes else latest
        gate.update(self._clock(), capacity.tolist())
        loader.tick(background=gate.has_room(_BACKGROUND_SHARE))

    @property
    def admits_every_put(self) -> bool:
        return self._gate.is_open

    def expect(self, end: int, digests: Digests) -> None:
        """These keys follow a conversation's end. That is in this slot, or 0 if it is elsewhere."""
        if len(digests):
            self._expected.add(digests)
            if end:
                self.conversation_ends.followed(end, digests[0])

    def admit_put(self, key: Digests, parent: int, model: int, *, continuing: bool) -> float:
        """0 if blocks may be stored from this key on, or else the seconds to wait.

        Only a new conversation has to pass the gate. One that is stored may always grow.
        """
        if continuing or self.conversation_ends.is_end(parent):
            return 0.0
        # An open gate admits the put anyway. It only counts new conversations, to set its pace.
        if self._expected.has(key, newest_only=self.admits_every_put):
            return 0.0
        return self._gate.admit(model)

    def stored(self, slots: Slots, count_bytes: int, caller: Caller) -> None:
        self.conversation_ends.added(slots)
        if self._flash.drives:
            self._charge(slots, Resource.FLASH, count_bytes)
        if caller.over_link:
            self._charge(slots, Resource.LINK_IN, count_bytes)

    def admit_get(
        self, slots: Slots, earlier: Digests, caller: Caller, deadline: float
    ) -> tuple[int, float]:
        """How many leading blocks can arrive in time, and the due time for loading them.

        The `earlier` keys are on their way to the same caller, and will arrive first.
        """
        if not (self._flash.drives or caller.over_link or self.quota.limited):
            return len(slots), URGENT  # nothing that we know of can make it late
        ahead = self._index.find(earlier)
        ahead = ahead[ahead != 0]
        seconds, due = self.arrivals(caller, np.concatenate((ahead, slots)), deadline)
        late = (seconds > _IN_TIME * max(deadline - self._clock(), 0)).nonzero()[0]
        count = max(late.item(0) - len(ahead), 0) if len(late) else len(slots)
        if count < len(slots):
            self.refusals["deadline"] += len(slots) - count
        return count, due

    def start_sending(self, slots: Slots, caller: Caller) -> int:
        """Counts a get's bytes against the link. Pass the result to `stop_sending` at its end."""
        if not caller.over_link:
            return 0
        self._charge(slots, Resource.LINK_OUT, count_bytes := total(self._index.size[slots]))
        self._sending_bytes += count_bytes
        return count_bytes

    def stop_sending(self, count_bytes: int) -> None:
        self._sending_bytes -= count_bytes

    def arrivals(self, caller: Caller, slots: Slots, deadline: float) -> tuple[Seconds, float]:
        """The seconds until each block would be with the caller, and the due time for loading."""
        seconds, due = self._flash.loader.forecast(slots, caller.id, deadline)
        if caller.over_link and len(slots):
            self._gate.read_at = self._clock()
            # On average, a get that is under way is half done.
            sent = self._sending_bytes // 2 + self._index.size[slots].cumsum()
            seconds = np.maximum(seconds, sent / self._link.bytes_per_s)
        if self.quota.limited:
            seconds = np.maximum(seconds, self.quota.seconds_for(self._index.size[slots].cumsum()))
        return seconds, due

    def stats(self) -> pb.AdmissionStats:
        if self._gate.is_quiet:
            self._update()  # a drive may have failed since
        gate = self._gate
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

    def _charge(self, slots: Slots, resource: Resource, count_bytes: int) -> None:
        """A call counts for the model of its first block."""
        if count_bytes:
            self._gate.charge(self._index.models(slots[:1]).item(), resource, count_bytes)
