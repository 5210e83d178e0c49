"""Client, AsyncClient and plain gRPC, by lane, tier, node count and TLS."""

import asyncio
import contextlib
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import grpc
import numpy as np

from benchmarks import setups, systems
from benchmarks.batches import OUT, SOURCE, both, rows, salts, throughput, timed
from benchmarks.report import print_table
from kvstore import Keys, Namespace, protocol
from kvstore.protocol import Method
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.chunks import CHUNK_BYTES
from kvstore_client import AsyncClient, Client
from kvstore_client.local import LocalNode
from kvstore_client.node.dialer import LANES
from kvstore_client.node.queries import parts_of

_BULK = rows((1 << 20) + 1, 32, "1 MiB + 1 x 32")
_FLASH_RAM = 64 << 20
_SMALL = 300
_REPEATS = {1: 200, 1024: 30, 100_000: 3}  # by the keys in a call


class Plain:
    """What a program in another language would do: the contract's messages, and no checksums."""

    def __init__(self, channel: Any, token: str = "") -> None:
        self._channel = channel
        self._metadata = [("authorization", f"Bearer {token}")] if token else None

    def match(self, keys: Keys) -> int:
        return sum(reply.count for reply in self._ask(protocol.MATCH, keys))

    def put(self, keys: Keys, blocks: Any) -> None:
        for part in parts_of(keys):
            sizes = np.full(len(keys[part]), blocks.shape[1], protocol.SIZE).tobytes()
            data = blocks[part].reshape(-1)
            messages = [pb.PutRequest(keys=bytes(keys[part]), sizes=sizes)]
            starts = range(0, len(data), CHUNK_BYTES)
            messages += (pb.PutRequest(data=data[at : at + CHUNK_BYTES].tobytes()) for at in starts)
            self._rpc("stream_unary", protocol.PUT)(iter(messages))

    def get_into(self, keys: Keys, out: Any) -> None:
        memory, size = memoryview(out.reshape(-1)), out.shape[1]
        for part in parts_of(keys):
            for reply in self._rpc("unary_stream", protocol.GET)(
                pb.GetRequest(keys=bytes(keys[part]))
            ):
                if reply.positions:
                    places, done = np.frombuffer(reply.positions, protocol.POSITION) + part.start, 0
                data = memoryview(reply.data)
                while data:
                    start = int(places[done // size]) * size + done % size
                    length = min(len(data), size - done % size)
                    memory[start : start + length] = data[:length]
                    data, done = data[length:], done + length

    def contains(self, keys: Keys) -> None:
        self._ask(protocol.CONTAINS, keys)

    def delete(self, keys: Keys) -> None:
        self._ask(protocol.DELETE, keys)

    def flush(self) -> None:
        self._rpc("unary_unary", protocol.FLUSH)(pb.FlushRequest())

    def _ask(self, method: Method, keys: Keys) -> list[Any]:
        call = self._rpc("unary_unary", method)
        return [call(method.request(keys=bytes(keys[part]))) for part in parts_of(keys)]

    def _rpc(self, kind: str, method: Method) -> Any:
        coding = method.request.SerializeToString, method.reply.FromString
        return partial(getattr(self._channel, kind)(method.path, *coding), metadata=self._metadata)


class Awaited:
    """Runs an AsyncClient's methods to their end. The loop's own turn is in the timing."""

    def __init__(self, client: AsyncClient, loop: asyncio.AbstractEventLoop) -> None:
        self._client, self._loop = client, loop

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *args: self._loop.run_until_complete(getattr(self._client, name)(*args))

    @contextlib.contextmanager
    def view(self, keys: Keys) -> Iterator[None]:
        async def look() -> None:
            async with self._client.view(keys):
                pass

        yield self._loop.run_until_complete(look())


class Cold(systems.Kvstore):
    """Its gets come from flash."""

    def __init__(self, client: Any, name: str, other: Client) -> None:
        super().__init__(client, name)
        self._other = other
        self._ballast = super().keys(next(salts), 4 * _FLASH_RAM >> 20)

    def settle(self) -> None:
        megabytes = SOURCE[: 32 << 20].reshape(32, -1)
        for keys in (self._ballast[at : at + 32] for at in range(0, len(self._ballast), 32)):
            self._other.put(keys, megabytes)
            self._other.flush()
            self._other.get_into(keys, OUT[: 32 << 20].reshape(32, -1))


def main() -> None:
    with setups.secrets() as folder:
        table = [_bulk(folder, *setup) for setup in np.ndindex(2, 2, 2)]
    names = [*LANES, "async shm", "async tcp", "plain gRPC"]
    print_table(
        [f"GB/s, get / put, {_BULK.name}", *names],
        [[title, *(both(rates, name) for name in names)] for title, rates in table],
    )
    _methods()


@contextlib.contextmanager
def _ways_in(nodes: list[LocalNode], secrets: Path | None = None) -> Iterator[dict[str, Any]]:
    target = ",".join(node.address for node in nodes)
    token = (secrets / "default.token").read_text().strip() if secrets else ""
    options = {"timeout": 60, "token": token, "tls": secrets / "ca.pem" if secrets else False}
    with contextlib.ExitStack() as stack:
        loop = stack.enter_context(contextlib.closing(asyncio.new_event_loop()))
        ways = {lane: stack.enter_context(Client(target, lane=lane, **options)) for lane in LANES}
        for lane in "shm", "tcp":
            ways[f"async {lane}"] = way = Awaited(AsyncClient(target, lane=lane, **options), loop)
            stack.callback(way.close)
        if len(nodes) == 1:
            trust = secrets and grpc.ssl_channel_credentials((secrets / "ca.pem").read_bytes())
            channel = grpc.secure_channel(target, trust) if trust else grpc.insecure_channel(target)
            ways["plain gRPC"] = Plain(stack.enter_context(channel), token)
        yield ways


def _bulk(folder: Path, flash: int, four: int, tls: int) -> tuple[str, Any]:
    count = 4 if four else 1
    with contextlib.ExitStack() as stack:
        nodes = []
        for _ in range(count):
            flags = [f"--ram={_FLASH_RAM // count if flash else 256 << 20}"]
            if flash:
                drive = stack.enter_context(tempfile.TemporaryDirectory(dir=folder))
                flags += f"--drive={drive}:{2048 // count}MiB", "--eviction=lru"
            if tls:
                flags += setups.secured(folder)
            nodes.append(stack.enter_context(LocalNode(*flags)))
        ways = stack.enter_context(_ways_in(nodes, folder if tls else None))
        kind = partial(Cold, other=ways["shm"]) if flash else systems.Kvstore
        everyone = [kind(way, name) for name, way in ways.items()]
        rates = throughput(everyone, _BULK, rounds=2 if flash else 4)
    title = f"{'four nodes' if four else 'one node'}, {'flash' if flash else 'RAM'}"
    return title + ", TLS" * tls, rates


def _methods() -> None:
    with contextlib.ExitStack() as stack:
        nodes = [stack.enter_context(LocalNode("--ram=128MiB")) for _ in range(5)]
        one, four = (stack.enter_context(_ways_in(some)) for some in (nodes[:1], nodes[1:]))
        ways = {name: one[name] for name in (*LANES, "async tcp", "plain gRPC")}
        ways["four nodes, tcp"] = four["tcp"]
        times = {name: _time_methods(way) for name, way in ways.items()}
    print_table(
        [f"ms for {' / '.join(f'{count:,}' for count in _REPEATS)} keys of {_SMALL} B", *ways],
        [
            [f"`{method}`", *(" / ".join(map(_ms, t.get(method, ()))) for t in times.values())]
            for method in times["tcp"]
        ],
    )


def _time_methods(client: Any) -> dict[str, list[float]]:
    def view(keys: Keys) -> None:
        with client.view(keys):
            pass

    medians = defaultdict(list)
    for count, repeats in _REPEATS.items():
        blocks, out = (memory[: count * _SMALL].reshape(count, -1) for memory in (SOURCE, OUT))
        calls = {
            "put": lambda keys, blocks=blocks: client.put(keys, blocks),
            "match": client.match,
            "contains": client.contains,
            "get_into": lambda keys, out=out: client.get_into(keys, out),
        }
        if not isinstance(client, Plain):
            calls |= {name: getattr(client, name) for name in ("get", "estimate", "prefetch")}
            calls |= {"view": view, "pin": lambda keys: client.pin(keys, 60)}
            calls |= {"stats": lambda _: client.stats()}
        calls |= {"flush": lambda _: client.flush(), "delete": client.delete}
        seconds: dict[str, list[float]] = defaultdict(list)
        began = perf_counter()
        while len(seconds["put"]) < repeats and perf_counter() - began < 3:
            keys = Namespace("benchmark", "uint8", 1, salt=next(salts)).keys(range(count))
            out[:] = 0
            for name, call in calls.items():
                timed(seconds[name], call, keys)
            assert np.array_equal(out, blocks)
        for name, taken in seconds.items():
            medians[name].append(statistics.median(taken))
    return medians


def _ms(seconds: float) -> str:
    return np.format_float_positional(seconds * 1e3, 2, fractional=False, trim="-")


if __name__ == "__main__":
    main()
