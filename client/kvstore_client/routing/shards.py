"""The shards of a node that has several processes.

Lookups, gets and puts go straight to them, on connections of their own. All other calls go to the
node, which also keeps all that is known of it: whether it is up, what it has missed, and why.
"""

import math
from collections.abc import Callable
from typing import TypeVar

from kvstore import events
from kvstore_client.deadline import Deadline
from kvstore_client.node.lanes import Connection
from kvstore_client.node.session import Session, ShardOf
from kvstore_client.routing.probed import ProbedNode

T = TypeVar("T")


class Shard(ProbedNode):
    """It lasts for one session with its node, on one lane."""

    def __init__(self, node: ProbedNode, place: ShardOf) -> None:
        super().__init__(node.address, node.dialer, node.changes)
        self.whole, self._place = node, place
        self.id, self.hello = place.hello.node_id, place.hello

    @property
    def streams(self) -> int:
        """Its part of the node's, since each request costs a shard's loop about a millisecond."""
        return math.ceil(self.whole.streams / len(self.hello.shard_weights))

    @property
    def denial(self) -> str:
        return self.whole.denial

    @denial.setter
    def denial(self, denial: str) -> None:
        self.whole.denial = denial

    def is_at(self, place: ShardOf) -> bool:
        return place.hello is self.hello and place.route == self._place.route

    def while_up(self, work: Callable[[Deadline], T | None], deadline: Deadline) -> T | None:
        return self.whole.while_up(work, deadline)

    def note(self, kind: str, message: str, count: int = 1) -> None:
        self.whole.note(kind, message, count)

    def note_refusal(self, retry_s: float) -> None:
        self.whole.note_refusal(retry_s)

    def note_traced(self, match: events.Note) -> None:
        self.whole.note_traced(match)

    def _new_session(self) -> Session:
        return Session(self.address, self.dialer, self._place)

    def _replay_deletes(self, session: Session, connection: Connection, deadline: Deadline) -> None:
        """Any call to the node makes them, on all its shards."""
        if not self.whole.run(lambda *_: True, deadline):
            raise ConnectionError("the node has yet to get some deletes")


def shards_of(node: ProbedNode) -> list[ProbedNode]:
    """Empty if it has none, or if only gRPC reaches it. The node then passes calls on itself."""
    with node.shards_lock:
        places, old = node.shard_places(), node.shards
        if not (places and old and isinstance(old[0], Shard) and old[0].is_at(places[0])):
            for shard in old:
                shard.close()
            node.shards = [Shard(node, place) for place in places]
        return node.shards
