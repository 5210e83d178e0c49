"""Ceilings: the least work that moves and checksums the same bytes, with no store around it."""

import contextlib
import multiprocessing
import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

import grpc
import numpy as np

from benchmarks.systems import System
from kvstore import memory
from kvstore.arrays import Array
from kvstore.checksums import hash_each
from kvstore.wire import framing
from kvstore_client.node.remote import STREAMS

PIECE_BYTES = 1 << 20
_ARENA_BYTES = 1 << 30  # the node's default
GRPC_MESSAGE_BYTES = 2 << 20  # the size at which grpcio is fastest


class Bare(System):
    """Acts as a `System` that keeps only the last batch. Each stream has its share of it."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._threads = ThreadPoolExecutor(STREAMS)
        self._start = 0

    def keys(self, salt: str, count: int) -> Any:
        return None

    def delete(self, keys: Any) -> None:
        pass

    def put(self, keys: Any, blocks: Array) -> None:
        # Like a store, write to new memory each time, not to what the CPU's cache still holds.
        self._start = (self._start + blocks.nbytes) % _ARENA_BYTES
        self._in_shares(blocks, self._put_share)

    def get(self, keys: Any, out: Array) -> Array:
        self._in_shares(out, self._get_share)
        return out

    def _put_share(self, stream: int, start: int, blocks: Array) -> None:
        raise NotImplementedError

    def _get_share(self, stream: int, start: int, blocks: Array) -> None:
        raise NotImplementedError

    def _in_shares(self, blocks: Array, work: Any) -> None:
        shares = np.array_split(blocks, STREAMS)
        starts = [self._start + share.ctypes.data - blocks.ctypes.data for share in shares]
        others = self._threads.map(work, range(1, STREAMS), starts[1:], shares[1:])
        work(0, starts[0], shares[0])
        list(others)


def _pieces(blocks: Array) -> Iterator[Array]:
    blocks = blocks.reshape(-1, min(blocks.shape[1], PIECE_BYTES))
    rows = PIECE_BYTES // blocks.shape[1]
    return (blocks[row : row + rows] for row in range(0, len(blocks), rows))


class BareTcp(Bare):
    def __init__(self, port: int) -> None:
        super().__init__("bare tcp")
        self._sockets = [socket.socket() for _ in range(STREAMS)]
        for sock in self._sockets:
            framing.tune_tcp(sock, "127.0.0.1")
            sock.connect(("127.0.0.1", port))

    def _put_share(self, stream: int, start: int, blocks: Array) -> None:
        sock = self._sockets[stream]
        sock.sendall(np.array([1, start, blocks.nbytes]).tobytes())
        for piece in _pieces(blocks):
            sock.sendall(piece.data)
            hash_each(piece)
        sock.recv(1)

    def _get_share(self, stream: int, start: int, blocks: Array) -> None:
        sock = self._sockets[stream]
        sock.sendall(np.array([0, start, blocks.nbytes]).tobytes())
        for piece in _pieces(blocks):
            sock.recv_into(piece.data, piece.nbytes, socket.MSG_WAITALL)
            hash_each(piece)


class BareGrpc(Bare):
    """One stream of raw messages each way: no protobuf and no checksum."""

    def __init__(self, port: int) -> None:
        super().__init__("bare gRPC")
        self._channel: Any = grpc.insecure_channel(f"127.0.0.1:{port}")

    def put(self, keys: Any, blocks: Array) -> None:
        self._channel.stream_unary("/bare/Put")(_messages(blocks.reshape(-1)))

    def get(self, keys: Any, out: Array) -> Array:
        _fill(out.reshape(-1), self._channel.unary_stream("/bare/Get")(b"%d" % out.nbytes))
        return out


def _messages(flat: Array) -> Iterator[bytes]:
    starts = range(0, len(flat), GRPC_MESSAGE_BYTES)
    return (flat[start : start + GRPC_MESSAGE_BYTES].tobytes() for start in starts)


def _fill(flat: Array, messages: Iterator[bytes]) -> bytes:
    start = 0
    for message in messages:
        flat[start : (start := start + len(message))] = np.frombuffer(message, np.uint8)
    return b""


@contextlib.contextmanager
def bare_server() -> Iterator[tuple[BareTcp, BareGrpc]]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs,))
    process.start()
    try:
        tcp_port, grpc_port = ours.recv()
        yield BareTcp(tcp_port), BareGrpc(grpc_port)
    finally:
        process.kill()


def _serve(parent: Connection) -> None:
    arena = memory.attach_for_writing(memory.create("bare", _ARENA_BYTES))
    flat = np.asarray(arena)

    def requests(sock: socket.socket) -> Iterator[list[int]]:
        while request := sock.recv(24, socket.MSG_WAITALL):
            yield np.frombuffer(request, np.int64).tolist()

    def serve_tcp() -> None:
        sock = tcp.accept()[0]
        for is_put, start, length in requests(sock):
            if is_put:
                sock.recv_into(arena[start : start + length], length, socket.MSG_WAITALL)
                sock.send(b".")
            else:
                sock.sendall(arena[start : start + length])

    threads = ThreadPoolExecutor(STREAMS + 2)
    handlers: dict[str, Any] = {
        "Put": grpc.stream_unary_rpc_method_handler(lambda messages, _: _fill(flat, messages)),
        "Get": grpc.unary_stream_rpc_method_handler(lambda n, _: _messages(flat[: int(n)])),
    }
    server = grpc.server(threads, [grpc.method_handlers_generic_handler("bare", handlers)])
    grpc_port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    tcp = socket.create_server(("127.0.0.1", 0))
    framing.tune_tcp(tcp, "127.0.0.1")
    for _ in range(STREAMS):
        threads.submit(serve_tcp)
    parent.send((tcp.getsockname()[1], grpc_port))
    server.wait_for_termination()
