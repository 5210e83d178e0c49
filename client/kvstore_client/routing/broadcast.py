"""One call to every node of a target, draining or not, noting each that does not answer."""

import contextlib
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from kvstore import protocol
from kvstore.protocol import Method
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.deadline import Deadline
from kvstore_client.node.dialer import Dialer
from kvstore_client.node.remote import RemoteNode
from kvstore_client.routing import targets

_HELLO_S = 5.0  # so that a frozen node does not take all of a long call's time


@dataclass
class Answers:
    replies: dict[tuple[str, str], Any] = field(default_factory=dict)  # by address and tenant
    unreachable: dict[str, str] = field(default_factory=dict)  # the cause, by address


def broadcast(
    target: str, tenants: Mapping[str, Dialer], method: Method, request: Any, timeout_s: float
) -> Answers:
    """All at once. Raises ConnectionError if the target cannot say which nodes there are."""
    answers, deadline = Answers(), Deadline(_HELLO_S + timeout_s)

    def ask(address: str, tenant: str) -> None:
        with contextlib.closing(RemoteNode(address, tenants[tenant])) as node:
            hello = pb.HelloRequest(protocol=protocol.VERSION)
            greeted = node.call(protocol.HELLO, hello, deadline.branch(_HELLO_S))
            if (reply := greeted and node.call(method, request, deadline)) is None:
                answers.unreachable[address] = node.last_problem
            else:
                answers.replies[address, tenant] = reply

    pairs = [(address, tenant) for address in _addresses(target) for tenant in tenants]
    with ThreadPoolExecutor(len(pairs)) as threads:
        try:
            for job in [threads.submit(ask, *pair) for pair in pairs]:
                job.result()
        finally:
            deadline.cancel()  # on an interrupt
    return Answers(dict(sorted(answers.replies.items())), dict(sorted(answers.unreachable.items())))


def lists_absent_nodes(target: str) -> bool:
    """etcd and DNS forget a node that is down, so nobody can name it."""
    return isinstance(targets.parse(target), targets.AddressList)


def _addresses(target: str) -> set[str]:
    found = next(targets.follow(targets.parse(target), threading.Event()))
    if isinstance(found, str) or not found:
        raise ConnectionError(f"cannot list the nodes of {target}: {found or 'it has none'}")
    return found
