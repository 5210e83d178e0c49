"""Who is in the cluster, and which of them may hold a key."""

import logging
import math
import threading
from collections.abc import Iterable
from dataclasses import replace
from time import monotonic

import numpy as np

from kvstore import Keys
from kvstore.arrays import Array
from kvstore.modes import MODES, Mode
from kvstore.placement import Placement
from kvstore_client.cluster import targets
from kvstore_client.cluster.missed import MissedDeletes
from kvstore_client.cluster.modes import disputed
from kvstore_client.cluster.peer import Peer
from kvstore_client.deadline import Deadline
from kvstore_client.dialer import Dialer

log = logging.getLogger(__name__)

# Nodes after a key's owners that are asked for it too. They were its owners before others joined,
# or while those were down, and they take the overflow of a popular prefix.
FALLBACKS = 3
# A node that etcd or DNS stops listing is kept for this long if it answers: they may be at fault.
_UNLISTED_S = 30.0
_ROLL_CALL_S = 1.5  # how long a new client's calls wait for the last nodes to answer


class View:
    """The nodes that are up at one moment. A down node ranks nowhere, for any client."""

    def __init__(self, peers: Iterable[Peer] = ()) -> None:
        hellos = {peer: peer.hello for peer in peers}
        active = {hello.node_id: peer for peer, hello in hellos.items() if not hello.draining}
        weights = {peer: max(hello.weight, 1) for peer, hello in hellos.items()}
        self._placement = Placement({name: weights[peer] for name, peer in active.items()})
        self.active = len(active)
        self.peers = [active[name] for name in self._placement.ids]
        self.peers += (peer for peer, hello in hellos.items() if hello.draining)
        self.weights = np.array([weights[peer] for peer in self.peers], float)
        self._disputed = disputed([hello.modes for hello in hellos.values()])

    def candidates(self, routes: Array, replicas: int) -> Array:
        """For each route, indexes into `peers`: its owners, its fallbacks, then all that drain."""
        ranked = self._placement.rank(routes, replicas + FALLBACKS)
        if self.active == len(self.peers):
            return ranked
        draining = np.arange(self.active, len(self.peers))
        return np.hstack((ranked, np.tile(draining, (len(routes), 1))))

    def overruled(self, keys: Keys, *modes: Mode) -> Array | None:
        """The keys whose model the nodes disagree on, and that was last set to one of `modes`."""
        models = [
            model for model, last in self._disputed.items() if last in map(MODES.index, modes)
        ]
        return np.isin(keys.lineage["model"], models) if models else None


class Members:
    def __init__(self, target: str, dialer: Dialer, near: str | None) -> None:
        self.missed = MissedDeletes()
        self.peers: list[Peer] = []  # one for each address, up or not
        self.near: Peer | None = None
        self.seen: set[str] = set()  # the id of every node that has been up
        self.problem = "it has not answered yet"  # why there are no peers, if there are none
        self._source = targets.parse(target)
        self._near_address = near and targets.node_address(near)
        self._dialer = dialer
        if dialer.tls and not dialer.tls.name and isinstance(self._source, targets.Resolved):
            # The addresses come from DNS, which is not to be trusted with whom they belong to.
            self._dialer = replace(dialer, tls=replace(dialer.tls, name=self._source.name))
        self._view = View()
        self._started = self._listed = self._settled = False
        self._lock = threading.Condition()
        self._closed = threading.Event()

    @property
    def denial(self) -> str:
        """Some nodes may refuse a token while it is rotated, which makes them only down."""
        if self._view.peers:
            return ""
        return next((peer.node.denial for peer in self.peers if peer.node.denial), "")

    def start(self) -> None:
        with self._lock:
            if not self._started:
                self._started, self._roll_call_ends = True, monotonic() + _ROLL_CALL_S
                if self._near_address:
                    nearby = replace(self._dialer, lane="auto")
                    self.near = Peer(self._near_address, nearby, MissedDeletes(), self._refresh)
                threading.Thread(target=self._follow, name="kvstore", daemon=True).start()

    def view(self, deadline: Deadline) -> View:
        """A new client's calls wait to hear of every node, but not for all of their time."""
        if not self._settled:
            self.start()
            patient_until = min(monotonic() + deadline.remaining_s / 2, self._roll_call_ends)
            with self._lock:
                while not self._settled and (left_s := deadline.remaining_s) > 0:
                    if self._view.peers and monotonic() >= patient_until:
                        break
                    self._lock.wait(min(left_s, 0.01))
        return self._view

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            for peer in filter(None, (*self.peers, self.near)):
                peer.close()

    def _follow(self) -> None:
        for update in targets.follow(self._source, self._closed):
            with self._lock:
                if isinstance(update, str):
                    self.problem = update
                elif not self._closed.is_set():
                    self.problem = "it lists no node"
                    self._adopt(update)
                self._listed = True
                self._refresh()

    def _adopt(self, addresses: set[str]) -> None:
        peers = {peer.address: peer for peer in self.peers if not peer.retired}
        for address, peer in peers.items():
            grace = min(peer.listed_until, monotonic() + _UNLISTED_S)
            peer.listed_until = math.inf if address in addresses else grace
        for address in addresses - peers.keys():
            peers[address] = Peer(address, self._dialer, self.missed, self._refresh)
        self.peers = [peers[address] for address in sorted(peers)]

    def _refresh(self) -> None:
        with self._lock:
            self.peers = [peer for peer in self.peers if not peer.retired]
            by_id: dict[str, Peer] = {}
            # Two addresses may be one node. If they are two, every client picks the same.
            for peer in sorted((p for p in self.peers if p.up), key=lambda p: p.hello.run_id):
                twin = by_id.setdefault(peer.hello.node_id, peer)
                if twin.hello.run_id != peer.hello.run_id:
                    log.warning(
                        "kvstore %s is not used: it has the id of %s; give it its own --node-id",
                        *(peer.address, twin.address),
                    )
            self.seen = self.seen | by_id.keys()
            self._view = View(by_id.values())
            everyone = filter(None, (*self.peers, self.near))
            self._settled |= self._listed and all(peer.up or peer.down for peer in everyone)
            self._lock.notify_all()
