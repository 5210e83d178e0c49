"""What `kvstore trace` costs the calls that it records, and the CPU that it takes itself."""

import contextlib
import itertools
import statistics
import time
import timeit
from collections import deque
from collections.abc import Callable, Iterator
from typing import Annotated

import numpy as np
import typer

from benchmarks.report import print_table, verdict
from kvstore import Namespace, protocol
from kvstore.events import Kind, unpack
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_cli.commands.trace import POLL_S
from kvstore_cli.traffic.recording import Recording
from kvstore_client import Client
from kvstore_client.deadline import Deadline
from kvstore_client.local import LocalNode
from kvstore_client.node.dialer import Dialer
from kvstore_client.node.remote import RemoteNode

_TURN_S = 0.01
_PAGES = 16  # the latest, on which the command's own work is timed
_SPACE = Namespace("benchmark", "uint8", 1)


class Reader:
    """Only fetches a node's log, so that the work of the command itself can be timed apart."""

    def __init__(self, address: str) -> None:
        self.node, self.pages = RemoteNode(address, Dialer.of()), deque[bytes](maxlen=_PAGES)
        self._request = pb.TraceRequest(trace_id=b"benchmark")

    def read(self, on: bool) -> None:
        request, more = self._request, True
        while more:
            request.stop = not on
            reply = self.node.call(protocol.TRACE, request, Deadline(10))
            assert not reply.dropped_events
            request.log_id, request.received = reply.log_id, request.received + len(reply.pages)
            self.pages += reply.pages
            more = reply.more


def main(pairs: Annotated[int, typer.Option(help="Of turns, for each call.")] = 300) -> None:
    headers = "nodes", "call", "time", "tracing adds", "under 2%", "the command's own CPU"
    print_table(headers, [*_rows(1, pairs), *_rows(3, pairs)])


def _rows(nodes: int, pairs: int) -> Iterator[list[str]]:
    with contextlib.ExitStack() as stack:
        flags = "--ram=128MiB", "--log-level=warning"
        addresses = [stack.enter_context(LocalNode(*flags)).address for _ in range(nodes)]
        client = stack.enter_context(Client(",".join(addresses), timeout=10))
        readers = list(map(Reader, addresses))
        for reader in readers:
            stack.callback(reader.node.close)
        for name, call in _cases(client):
            off_s, share, own_s = _compare(client, readers, call, pairs)
            cells = f"{off_s * 1e6:,.0f} µs", f"{share:+.1%}", verdict(share < 0.02)
            yield [str(nodes), name, *cells, f"{own_s * 1e6:,.0f} µs"]


def _cases(client: Client) -> Iterator[tuple[str, Callable[[], object]]]:
    def request(shared: int, new: int, block_bytes: int) -> Callable[[], object]:
        prefix = _SPACE.keys([block_bytes] * shared)
        blocks, tokens = np.ones((shared, block_bytes), np.uint8), itertools.count()
        assert client.put(prefix, blocks).all()

        def call() -> None:
            keys = prefix + _SPACE.keys([block_bytes, *itertools.islice(tokens, new)])[1:]
            stored = min(client.match(keys), shared)
            client.get_into(keys[:stored], blocks[:stored])
            client.put(keys[shared:], blocks[:new])

        return call

    yield "match, get 24 and put 8 blocks of 512 B", request(24, 8, 512)
    yield "match, get 896 and put 128 blocks of 16 KiB", request(896, 128, 16 << 10)
    yield "match, get 6 and put 2 blocks of 2 MiB", request(6, 2, 2 << 20)
    keys = _SPACE.keys(range(1024))
    assert client.put(keys, np.ones((1024, 512), np.uint8)).all()
    yield "only `match`, of 32 keys", lambda: client.match(keys[:32])
    yield "only `match`, of 1,024 keys", lambda: client.match(keys[:])


def _compare(
    client: Client, readers: list[Reader], call: Callable[[], object], pairs: int
) -> tuple[float, float, float]:
    """Short turns with tracing on and off, in the same processes, so that noise cancels.

    Each turn ends with the client's reports and a read of the logs, which belong to its cost.
    """

    def read(on: bool) -> None:
        for reader in readers:
            reader.read(on)

    def turn(on: bool) -> float:
        read(on)
        began = time.perf_counter()
        for _ in range(calls):
            call()
        client._router._report_matches(Deadline(10))
        read(on)
        return (time.perf_counter() - began) / calls

    calls = max(int(_TURN_S / (timeit.timeit(call, number=20) / 20)), 2)
    turns = [{on: turn(on) for on in (n % 2 == 0, n % 2 == 1)} for n in range(pairs)]
    polling = statistics.median(timeit.repeat(lambda: read(False), number=1, repeat=51)) / POLL_S
    share = statistics.median(pair[True] / pair[False] for pair in turns) - 1 + polling

    began, recording, matches = time.process_time(), Recording(len, 0), 0
    for reader in readers:
        while reader.pages:
            recording.add(events := unpack(reader.pages.popleft()))
            matches += sum(event.kind == Kind.MATCH for event in events)
    recording.advance()
    own_s = (time.process_time() - began) / matches
    return statistics.median(pair[False] for pair in turns), share, own_s


if __name__ == "__main__":
    typer.run(main)
