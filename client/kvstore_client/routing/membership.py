"""Which nodes there are, and which of them may hold a key."""

import logging
import math
import threading
from collections.abc import Iterable
from dataclasses import replace
from time import monotonic

import numpy as np
from numpy.typing import NDArray

from kvstore import Keys
from kvstore.arrays import Mask
from kvstore.modes import MODES, SETTING, Mode
from kvstore.placement import Placement
from kvstore_client.deadline import Deadline
from kvstore_client.node.dialer import Dialer
from kvstore_client.node.missed import MissedDeletes
from kvstore_client.routing import targets
from kvstore_client.routing.member import Member

log = logging.getLogger(__name__)

NodeNumbers = NDArray[np.intp]  # indices into `Topology.nodes`

# Nodes after a key's owners that are asked for it too. They were its owners before others joined,
# or while those were down, and they take the overflow of a popular prefix.
FALLBACKS = 3
# A node that etcd or DNS stops listing is kept for this long if it answers: they may be at fault.
_UNLISTED_S = 30.0
_FIRST_PROBES_S = 1.5  # how long a new client's calls wait for the last nodes to answer


class Topology:
    """The nodes that are up at one moment. Those that take puts come before those that drain."""

    def __init__(self, nodes: Iterable[Member] = (), near: Member | None = None) -> None:
        probes = {node: node.last_probe for node in nodes}
        writable = {probe.node_id: node for node, probe in probes.items() if not probe.draining}
        weights = {node: max(probe.weight, 1) for node, probe in probes.items()}
        self._placement = Placement({name: weights[node] for name, node in writable.items()})
        self.writable = len(writable)
        self.nodes = [writable[name] for name in self._placement.ids]
        self.nodes += (node for node, probe in probes.items() if probe.draining)
        self.near = near
        self.weights = np.array([weights[node] for node in self.nodes], float)
        # With one node there is nothing to choose, so calls go to it without a lookup.
        self.only = self.nodes[0] if len(self.nodes) == self.writable == 1 and not near else None
        self._disputed = _disputed_modes([probe.modes for probe in probes.values()])

    def candidates(self, keys: Keys, replicas: int) -> NodeNumbers:
        """A row for each key: its owners, its fallbacks, and then all the nodes that drain."""
        ranked = self._placement.rank(keys.lineage["route"], replicas + FALLBACKS)
        if self.writable == len(self.nodes):
            return ranked
        draining = np.arange(self.writable, len(self.nodes))
        return np.hstack((ranked, np.tile(draining, (len(keys), 1))))

    def overruled(self, keys: Keys, *modes: Mode) -> Mask | None:
        """The keys whose model was last set to one of `modes`, though some node does not know it.

        Nodes enforce their own modes. Where one missed a change, or joined later, the client does.
        """
        models = [model for model, mode in self._disputed.items() if mode in modes]
        return np.isin(keys.lineage["model"], models) if models else None


class Membership:
    """Follows the target, and keeps the topology up to date. It serves one process."""

    def __init__(
        self, discovery: targets.Discovery, dialer: Dialer, near: str | None, missed: MissedDeletes
    ) -> None:
        self.nodes: list[Member] = []  # one for each address, up or not
        self.near: Member | None = None
        self.ids: set[str] = set()  # of every node that a probe has found up
        self.problem = "it has not answered yet"  # why there are no nodes, if there are none
        self._discovery, self._missed = discovery, missed
        self._near_address = near and targets.node_address(near)
        self._dialer = dialer
        if dialer.tls and not dialer.tls.name and isinstance(discovery, targets.DnsName):
            # The addresses come from DNS, which is not to be trusted with whom they belong to.
            self._dialer = replace(dialer, tls=replace(dialer.tls, name=discovery.name))
        self._topology = Topology()
        self._started = self._listed = self._settled = False
        self._lock = threading.Condition()
        self._closed = threading.Event()
        if isinstance(discovery, targets.AddressList) and not near:
            address, *others = discovery.addresses
            if not others:  # there is nothing to follow or to probe
                self.nodes = [Member(address, dialer, missed)]
                self._topology = Topology(self.nodes)
                self._started = self._settled = True

    @property
    def denial(self) -> str:
        """Why the token is refused, if no node takes it. While it is rotated, only some may."""
        for node in self._topology.nodes:
            if not node.denial:
                return ""
        return next((node.denial for node in self.nodes if node.denial), "")

    @property
    def with_near(self) -> list[Member]:
        return [*self.nodes, self.near] if self.near else self.nodes

    def start(self) -> None:
        with self._lock:
            if not self._started:
                self._started, self._first_probes_end = True, monotonic() + _FIRST_PROBES_S
                if self._near_address:
                    local = replace(self._dialer, lane="auto")
                    self.near = Member(self._near_address, local, on_change=self._refresh)
                threading.Thread(target=self._follow, name="kvstore", daemon=True).start()

    def topology(self, deadline: Deadline) -> Topology:
        """A new client's calls wait to hear of every node, but not for all of their time."""
        if not self._settled:
            if self._closed.is_set():
                raise ValueError("the client is closed")
            self.start()
            patient_until = min(monotonic() + deadline.remaining_s / 2, self._first_probes_end)
            with self._lock:
                while not self._settled and (left_s := deadline.remaining_s) > 0:
                    if self._closed.is_set() or (
                        self._topology.nodes and monotonic() >= patient_until
                    ):
                        break
                    self._lock.wait(min(left_s, 0.01))
        return self._topology

    @property
    def closed(self) -> bool:
        return self._closed.is_set()

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            self._settled = False
            for node in self.with_near:
                node.close()

    def _follow(self) -> None:
        for update in targets.follow(self._discovery, self._closed):
            with self._lock:
                if isinstance(update, str):
                    self.problem = update
                elif not self.closed:
                    self.problem = "it lists no node"
                    self._adopt(update)
                self._listed = True
                self._refresh()

    def _adopt(self, addresses: set[str]) -> None:
        nodes = {node.address: node for node in self.nodes if not node.closed}
        for address, node in nodes.items():
            grace = min(node.listed_until, monotonic() + _UNLISTED_S)
            node.listed_until = math.inf if address in addresses else grace
        for address in addresses - nodes.keys():
            nodes[address] = Member(address, self._dialer, self._missed, self._refresh)
        self.nodes = [nodes[address] for address in sorted(nodes)]

    def _refresh(self) -> None:
        with self._lock:
            if self.closed:
                return
            self.nodes = [node for node in self.nodes if not node.closed]
            by_id: dict[str, Member] = {}
            # Two addresses may lead to one node. If instead two nodes have one id, sorting makes
            # every client use the same one.
            for node in sorted((n for n in self.nodes if n.up), key=lambda n: n.last_probe.run_id):
                first = by_id.setdefault(node.last_probe.node_id, node)
                if first.last_probe.run_id != node.last_probe.run_id:
                    log.warning(
                        "kvstore %s is not used: it has the id of %s; give it its own --node-id",
                        *(node.address, first.address),
                    )
            self.ids = self.ids | by_id.keys()
            self._topology = Topology(by_id.values(), self.near)
            self._settled |= self._listed and all(node.up or node.down for node in self.with_near)
            self._lock.notify_all()


def _disputed_modes(packed: list[bytes]) -> dict[int, Mode]:
    """From each node's modes: the models that they disagree on, and the mode that was set last."""
    nodes = [np.frombuffer(raw, SETTING, len(raw) // SETTING.itemsize).tolist() for raw in packed]
    in_order = sorted((when, model, mode) for settings in nodes for model, mode, when in settings)
    latest = {model: mode for _, model, mode in in_order if mode < len(MODES)}
    known = [{model: mode for model, mode, _ in settings} for settings in nodes]
    return {
        model: MODES[mode]
        for model, mode in latest.items()
        if any(modes.get(model, 0) != mode for modes in known)
    }
