"""Which blocks a client could read without their bytes crossing the network."""

import numpy as np

from kvstore import Keys, protocol, system
from kvstore.arrays import Mask
from kvstore_client.deadline import Deadline
from kvstore_client.node import queries
from kvstore_client.routing.jobs import ask_all
from kvstore_client.routing.probed import ProbedNode
from kvstore_client.routing.router import Router


class ThisHost:
    """The target's nodes that share this kernel, in whatever container, and the near cache."""

    def __init__(self, router: Router) -> None:
        self._router = router
        self._place = f"{system.boot_id()}:"

    @property
    def has_a_node(self) -> bool:
        """Whether up or not. A node's host is known once it has answered a call."""
        membership = self._router.membership
        return bool(membership.near) or any(map(self._is_here, membership.nodes))

    def holds(self, keys: Keys, deadline: Deadline) -> Mask | None:
        """None if the nodes cannot say. It does not count as a use."""
        topology = self._router.membership.topology(deadline)
        members = [
            topology.endpoints[endpoint]
            for number, node in enumerate(topology.nodes)
            if self._is_here(node)
            for endpoint in topology.serving(number)
        ]
        asked = [*members, topology.near] if topology.near and topology.nodes else members
        query = queries.mask(protocol.CONTAINS, keys.digests)
        answers = ask_all(dict.fromkeys(asked, query), deadline)
        if not asked or len(answers) < len(asked):
            return None
        held = np.zeros(len(keys), bool)
        for member in members:
            held |= answers[member]
        if topology.near and (copies := answers[topology.near] & ~held).any():
            # A near copy is read only while the cluster holds its key too.
            held[copies] = self._router.contains(keys[copies], deadline)
            if deadline.remaining_s <= 0:
                return None
        return held

    def _is_here(self, node: ProbedNode) -> bool:
        # Not by `host_id`, which an operator may give to a whole rack.
        return node.hello.shm_place.startswith(self._place)
