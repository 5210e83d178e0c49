"""A put that the network holds back does not undo an erasure that overtakes it."""

import contextlib
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvstore import protocol
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire import framing
from kvstore_cli.erasure import erase
from kvstore_client import Client
from kvstore_client.deadline import Deadline
from kvstore_client.node.dialer import Dialer
from kvstore_client.node.remote import RemoteNode
from tests.blocks import KIB, chain, eventually, figures
from tests.nodes import ForkedNode
from tests.server import raw

MARK = b"<held back>"


class Proxy:
    """Stands for a node at another loopback address. It keeps back `MARK` until `release`."""

    def __init__(self, node, stack):
        self.holding, self.release = threading.Event(), threading.Event()
        with contextlib.closing(RemoteNode(node.address, Dialer())) as remote:
            hello = remote.call(protocol.HELLO, pb.HelloRequest(protocol=1), Deadline(20))
        port = protocol.split_address(node.address)[1]
        self.address = f"127.0.0.2:{port}"
        for each in port, hello.tcp_port:
            listener = stack.enter_context(socket.create_server(("127.0.0.2", each)))
            stack.callback(listener.shutdown, socket.SHUT_RDWR)
            threading.Thread(target=self._accept, args=(listener, each), daemon=True).start()
        stack.callback(self.release.set)

    def _accept(self, listener, port):
        with contextlib.suppress(OSError):
            while client := listener.accept()[0]:
                threading.Thread(target=self._serve, args=(client, port), daemon=True).start()

    def _serve(self, client, port):
        with client, socket.create_connection(("127.0.0.1", port)) as node:
            replies = threading.Thread(target=self._forward, args=(node, client), daemon=True)
            replies.start()
            self._forward(client, node)
            replies.join()

    def _forward(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 20):
                if MARK in data:
                    self.holding.set()
                    self.release.wait()
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)


@pytest.fixture(scope="module")
def node():
    with ForkedNode("--ram=16MiB") as node:
        yield node


@pytest.fixture
def proxy(node):
    with contextlib.ExitStack() as stack:
        yield Proxy(node, stack)


@pytest.fixture(params=["delete", "clear"])
def erased(request, node, connect):
    """Two keys that are this test's own, and a call that erases the first."""
    salt, client = request.node.name, connect(node)
    keys = chain(1, salt) + chain(1, f"not {salt}")
    if request.param == "delete":
        return keys, lambda: client.delete(keys[:1])
    # The wipe ends only with the put, whose reserved space it cannot reach before.
    return keys, lambda: erase(node.address, salts=[salt], wait_s=0.01)


@pytest.mark.parametrize(("lane", "size"), [("tcp", KIB), ("tcp", 64 * KIB), ("grpc", KIB)])
def test_an_erasure_bars_a_put_that_it_overtakes(node, proxy, connect, erased, lane, size):
    (keys, erase_first), blocks = erased, [MARK.ljust(size)] * 2
    with Client(proxy.address, lane=lane) as client, ThreadPoolExecutor() as threads:
        assert client.put(chain(1, time.time()), [b"connect"]).all()
        put = threads.submit(client.put, keys, blocks)
        assert proxy.holding.wait(20)
        time.sleep(0.2)  # longer than the client can be unsure of the node's clock
        erase_first()
        proxy.release.set()
        assert put.result().tolist() == connect(node).contains(keys).tolist() == [False, True]
        assert client.put(keys, blocks).all()


def test_an_erasure_bars_a_small_put_whose_bytes_come_late(node, connect, erased):
    (keys, erase_first), other = erased, connect(node)
    fields = {"keys": keys[0], "sizes": b"\1\0\0\0", "lineage": keys.lineage[:1].tobytes()}
    with raw.lane_socket(node) as sock:
        sock.sendall(raw.greeting())
        raw.next_frame(sock)
        sock.sendall(framing.frame(protocol.PUT.code, pb.PutRequest(**fields)))
        assert not other.contains(keys).any()  # by when the node has read that
        erase_first()
        sock.sendall(bytes(1 + 8))
        assert raw.next_frame(sock).mask == b"\0"
    assert not other.contains(keys).any()


def test_a_put_that_timed_out_is_not_stored_after_a_later_erasure(node, proxy, connect, erased):
    (keys, erase_first), other = erased, connect(node)
    with Client(proxy.address, lane="tcp") as client:
        assert client.match(keys) == 0  # which connects
        assert not client.put(keys, [MARK] * 2, timeout=0.3).any() and proxy.holding.wait(20)
    refused = figures(other)["refused_blocks"]
    erase_first()
    proxy.release.set()
    eventually(lambda: other.contains(keys)[1])
    assert not other.contains(keys)[0] and figures(other)["refused_blocks"] == refused + 1


def test_a_put_that_follows_a_delete_at_once_is_stored(node, connect, lane):
    deleter, keys = connect(node), chain(1, lane)
    for _ in range(5):
        writer = connect(node, lane=lane)  # which has only a rough idea of the node's clock
        for _ in range(20):
            deleter.delete(keys)
            assert writer.put(keys, [b"new"]).all()
