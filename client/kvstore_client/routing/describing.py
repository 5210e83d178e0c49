"""Keeps the nodes told of the caches that a client serves. See `kvstore/caches.py`."""

import logging
import threading
from time import monotonic
from typing import NamedTuple
from weakref import WeakKeyDictionary

from kvstore import protocol
from kvstore.caches import MAX_DESCRIPTIONS, RENEW_S
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.deadline import Deadline
from kvstore_client.node import queries
from kvstore_client.routing.jobs import ask_all
from kvstore_client.routing.probed import ProbedNode
from kvstore_client.routing.router import Router
from kvstore_client.threads import surviving

log = logging.getLogger(__name__)

_LOOK_EVERY_S = 1.0  # for nodes that are new or have restarted
_TIMEOUT_S = 2.0


class _Told(NamedTuple):
    """The last request that a node has answered."""

    run_id: bytes
    request: pb.DescribeRequest
    at: float
    refusal: str


class Describer:
    """Its thread starts with the first description, and ends when the router closes."""

    def __init__(self, router: Router) -> None:
        self._router = router
        self._descriptions: WeakKeyDictionary[object, pb.CacheDescription] = WeakKeyDictionary()
        self._thread: threading.Thread | None = None
        self._wake = threading.Event()
        self._told: dict[ProbedNode, _Told] = {}

    def describe(self, owner: object, description: pb.CacheDescription) -> None:
        """It stands until the owner gives another, or is collected."""
        self._descriptions[owner] = description
        if self._thread and self._thread.is_alive():  # in a forked child it is not
            self._wake.set()
            return
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._keep_telling, name="kvstore", daemon=True)
        self._thread.start()

    def _keep_telling(self) -> None:
        while not self._router.membership.closed:
            self._wake.clear()
            with surviving("describing a cache"):
                self._tell()
            self._wake.wait(_LOOK_EVERY_S)

    def _tell(self) -> None:
        given = {(each.model, each.id): each for each in self._descriptions.copy().values()}
        request = pb.DescribeRequest(caches=list(given.values())[-MAX_DESCRIPTIONS:])
        runs = self._runs() if given else {}
        told = self._told = {node: self._told[node] for node in runs if node in self._told}

        def is_due(node: ProbedNode) -> bool:
            last = told.get(node)
            return not last or last[:2] != (runs[node], request) or monotonic() >= last.at + RENEW_S

        asked = dict.fromkeys(filter(is_due, runs), queries.single(protocol.DESCRIBE, request))
        for node, reply in ask_all(asked, Deadline(_TIMEOUT_S)).items():
            if reply.refusal and not (node in told and told[node].refusal):
                log.warning(
                    "kvstore %s: `kvstore status` will not describe this engine's cache: %r",
                    *(node.address, reply.refusal),
                )
            told[node] = _Told(runs[node], request, monotonic(), reply.refusal)

    def _runs(self) -> dict[ProbedNode, bytes]:
        """The present run of each node that is up, and is new enough to take descriptions."""
        membership = self._router.membership
        if membership.alone:  # no probe follows it
            (node := membership.nodes[0]).connect(Deadline(_TIMEOUT_S))
            hellos = {node: node.hello} if node.lane else {}
        else:
            hellos = {node: node.last_probe for node in membership.with_near if node.up}
        return {node: hello.run_id for node, hello in hellos.items() if hello.takes_descriptions}
