"""A real node and client agree on sealed records, and trust none that was changed on its way."""

import contextlib
import os
import socket
import threading

import pytest

from kvstore import protocol
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire import framing
from kvstore.wire.sealed import SealedSocket
from kvstore.wire.tls import SECRET_BYTES
from kvstore_client import Tls
from kvstore_client.node import dialer
from tests.blocks import KIB, MIB, chain, contents, eventually, holds
from tests.nodes import ForkedNode
from tests.server.raw import hello, lane_socket

SECRET = bytes(range(SECRET_BYTES))


@pytest.fixture(scope="module")
def node(secrets):
    flags = "--ram=32MiB", "--log-level=error", "--advertise=127.0.0.2"
    with ForkedNode(*flags, *secrets.tenants, *secrets.tls) as node:
        yield node


@contextlib.contextmanager
def greeted(node, secrets, token, secret=SECRET, extra=b""):
    """A standard TLS socket that has asked for sealed records, and the answer to its Hello."""
    plain = lane_socket(node, token=secrets.a, ca=secrets.ca)
    with Tls(secrets.ca).for_tcp().wrap_socket(plain, server_hostname="kvstore") as sock:
        request = pb.HelloRequest(protocol=protocol.VERSION, token=token, record_secret=secret)
        sock.sendall(framing.frame(protocol.HELLO.code, request) + extra)
        yield sock, next_frame(sock)


def next_frame(sock):
    code, _ = framing.parse_header(frame := sock.recv(4096))
    kind = pb.Refusal if code == framing.REFUSAL else protocol.METHODS[code].reply
    return kind.FromString(frame[framing.HEADER.size :])


@contextlib.contextmanager
def faulty_link(port, toward_node):
    """Relays the address that the node advertises. Flips a bit at 1 MiB into one direction."""

    def relay(source, sink, flip_at):
        with contextlib.suppress(OSError):
            while data := bytearray(source.recv(64 * KIB)):
                if 0 <= flip_at < len(data):
                    data[flip_at] ^= 1
                flip_at -= len(data)
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def accept():
        with contextlib.suppress(OSError):
            while True:
                near = stack.enter_context(listener.accept()[0])
                far = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
                for way in (near, far, toward_node), (far, near, not toward_node):
                    arguments = *way[:2], MIB if way[2] else -1
                    threading.Thread(target=relay, args=arguments, daemon=True).start()

    with socket.create_server(("127.0.0.2", port)) as listener, contextlib.ExitStack() as stack:
        (thread := threading.Thread(target=accept, daemon=True)).start()
        try:
            yield
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            thread.join()


def test_each_connection_gets_a_secret_of_its_own_and_then_only_records(node, secrets):
    given = {SECRET}
    for _ in range(2):
        with greeted(node, secrets, secrets.a) as (tls, reply):
            given.add(reply.record_secret)
            with SealedSocket.over(tls, SECRET, reply.record_secret) as sock:
                sock.send(framing.frame(protocol.CONTAINS.code, pb.KeysRequest()))
                assert isinstance(next_frame(sock), protocol.CONTAINS.reply)
    assert len(given) == 3
    assert not hello(node, secrets.a, secrets.ca).record_secret


def test_a_client_makes_a_new_secret_for_each_connection(node, connect, secrets, monkeypatch):
    over, used = SealedSocket.over, []
    monkeypatch.setattr(SealedSocket, "over", lambda s, *two: used.extend(two) or over(s, *two))
    client = connect(node, lane="tcp", token=secrets.a, tls=secrets.ca, timeout=20)
    assert client.put(chain(1, "fresh"), [b"x"]).all()
    assert len(set(used)) == len(used) >= 4


def test_a_peer_without_a_token_never_gets_as_far_as_records(node, secrets):
    with greeted(node, secrets, "wrong") as (sock, refusal):
        assert refusal.denied
        assert sock.recv(1) == b""


@pytest.mark.parametrize(
    ("secret", "extra", "cause"),
    [(b"short", b"", "record_secret of 32 bytes"), (SECRET, b"KV", "must end with the Hello")],
)
def test_a_bad_start_is_refused_with_its_cause(node, secrets, secret, extra, cause):
    with greeted(node, secrets, secrets.a, secret, extra) as (sock, _):
        assert cause in next_frame(sock).reason


def test_without_an_agreement_all_stays_in_tls(node, connect, secrets, monkeypatch):
    monkeypatch.setattr(dialer, "SEALED_PROTOCOL", "another")
    monkeypatch.delattr(SealedSocket, "over")
    client = connect(node, lane="tcp", token=secrets.a, tls=secrets.ca, timeout=20)
    keys, blocks = chain(3, "standard"), contents(3, MIB + 1)
    assert client.put(keys, blocks).all()
    assert holds(client, keys, blocks).all()


@pytest.mark.parametrize("toward_node", [True, False])
def test_a_changed_record_is_neither_stored_nor_a_hit(node, connect, secrets, caplog, toward_node):
    options = {"token": secrets.b, "tls": secrets.ca, "timeout": 20}
    direct = connect(node, lane="shm", **options)
    keys, blocks = chain(1, toward_node), contents(1, 2 * MIB)
    with faulty_link(hello(node, secrets.b, secrets.ca).tcp_port, toward_node):
        client = connect(node, lane="tcp", **options)
        if toward_node:
            assert not client.put(keys, blocks).any()
            assert not direct.contains(keys).any()
        else:
            assert client.put(keys, blocks).all()
            assert not holds(client, keys, blocks).any()
            assert "failed authentication" in caplog.text
            assert holds(direct, keys, blocks).all()
        eventually(lambda: client.put(chain(1, "afterwards"), [b"x"]).all())


def test_a_forked_child_never_seals_with_its_parents_keys(node, connect, secrets, monkeypatch):
    """Both would use the same nonces, which breaks AES-GCM."""
    over, ours = SealedSocket.over, []
    monkeypatch.setattr(SealedSocket, "over", lambda *given: ours.append(over(*given)) or ours[-1])
    client = connect(node, lane="tcp", token=secrets.a, tls=secrets.ca, timeout=20)
    assert client.put(keys := chain(1, "fork"), [b"x"]).all()
    if not (child := os.fork()):
        os._exit(any(sock.fileno() >= 0 for sock in ours))
    assert ours and os.waitpid(child, 0)[1] == 0
    assert client.get(keys) == [b"x"]


def test_a_lookup_asks_several_nodes_at_once(start_node, connect, secrets):
    target = ",".join(start_node(*secrets.tenants, *secrets.tls).address for _ in range(2))
    client = connect(target, lane="tcp", token=secrets.a, tls=secrets.ca, timeout=20)
    keys, blocks = chain(4000, "several"), contents(4000, 100)
    eventually(lambda: client.put(keys, blocks).all())
    assert client.match(keys) == len(keys)
    assert holds(client, keys, blocks).all()
