"""A node without tokens, on a host with other users."""

import codecs
import contextlib
import os
import socket
import struct
import sys

import grpc
import pytest

from kvstore import AccessError, protocol
from kvstore_client.local import LocalNode
from kvstore_server.host import peers
from tests.blocks import chain
from tests.nodes import ForkedNode
from tests.scraping import MetricsPort
from tests.server.raw import greeting, hello, next_frame, refusal, rpc

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")

OTHER = 54321
RESET = struct.pack("ii", 1, 0)  # for SO_LINGER
TWO_ADDRESSES = """
from kvstore_server import main
from kvstore_server.host import listeners
listeners.addresses_of = lambda *_: ["127.0.0.1", "127.0.0.2"]
main.main()
"""


@contextlib.contextmanager
def as_user(user):
    """The sockets that are made meanwhile, by any thread, are this user's."""
    codecs.lookup("idna")  # a name lookup would import it, from files that this user may not read
    os.seteuid(user)
    try:
        yield
    finally:
        os.seteuid(0)


@pytest.fixture(scope="module", params=["127.0.0.1", "[::1]"])
def node(request):
    with ForkedNode("--ram=8MiB", f"--listen={request.param}:0") as node:
        yield node


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


def test_another_user_can_neither_read_nor_clear(node, connect):
    keys, owner = chain(1), connect(node, lane="grpc")
    assert owner.put(keys, [b"private"]).all()
    tcp_lane = protocol.split_address(node.address)[0], hello(node).tcp_port
    words = f"only its own user and root, not user {OTHER}.*--tenants.*--allow-unauthenticated"
    with as_user(OTHER):
        with pytest.raises(AccessError, match=words):
            connect(node).get(keys)
        with grpc.insecure_channel(node.address) as channel:
            for method in protocol.METHODS.values():
                with pytest.raises(grpc.RpcError, match=words) as error:
                    rpc(channel, method)(method.request())
                assert error.value.code() == grpc.StatusCode.UNAUTHENTICATED
        with socket.create_connection(tcp_lane, 20) as sock:
            sock.sendall(greeting())
            assert next_frame(sock).denied
    assert owner.get(keys) == connect(node, lane="tcp").get(keys) == [b"private"]


def test_a_token_or_the_waiver_admits_another_user(start_node, connect, secrets):
    for flags, token in (secrets.tenants, secrets.a), (["--allow-unauthenticated"], None):
        node = start_node("--ram=8MiB", *flags)
        with as_user(OTHER):
            for lane in "tcp", "grpc":
                assert connect(node, lane=lane, token=token).put(chain(1, lane), [b"x"]).all()


def grpc_status_of_stats(sock):
    """Makes the call by hand, since gRPC's client cannot choose its port. Empty if it is let in."""

    def frame(kind, flags, stream, body):
        return len(body).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + body

    headers = {":method": "POST", ":scheme": "http", ":path": protocol.STATS.path}
    headers |= {":authority": "node", "content-type": "application/grpc", "te": "trailers"}
    block = "".join(f"\0{chr(len(k))}{k}{chr(len(v))}{v}" for k, v in headers.items()).encode()
    sock.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(4, 0, 0, b""))
    sock.sendall(frame(1, 4, 1, block) + frame(0, 1, 1, bytes(5)))
    with sock.makefile("rb") as replies:
        while True:
            header = replies.read(9)
            body = replies.read(int.from_bytes(header[:3]))
            if header[3] == 0:  # data
                return b""
            if header[3] == 1 and header[4] & 1:  # trailers
                return body


def test_a_port_that_the_owner_has_used_admits_nobody_else(node):
    address, port = protocol.split_address(node.address), 0
    for user in 0, OTHER, 0:
        with as_user(user):
            sock = socket.create_connection(address, 20, (address[0], port))
        with sock:
            port = sock.getsockname()[1]
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, RESET)
            status = grpc_status_of_stats(sock)
            assert b"only its own user" in status if user else not status


def test_a_port_that_the_owner_is_using_admits_nobody_at_another_address():
    class TwoAddresses(LocalNode):
        command = sys.executable, "-c", TWO_ADDRESSES

    with TwoAddresses("--ram=8MiB") as node, contextlib.ExitStack() as stack:
        port, own_port = protocol.split_address(node.address)[1], 0
        for user, host in (0, "127.0.0.1"), (OTHER, "127.0.0.2"):
            with as_user(user):
                sock = stack.enter_context(socket.socket())
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            sock.settimeout(20)
            sock.bind(("127.0.0.1", own_port))
            sock.connect((host, port))
            own_port, status = sock.getsockname()[1], grpc_status_of_stats(sock)
            assert b"only its own user" in status if user else not status


@pytest.mark.parametrize("host", ["127.0.0.1", "::ffff:127.0.0.1"])
@pytest.mark.parametrize("sock_diag", [True, False])
def test_a_closed_socket_is_not_taken_for_roots(listener, host, sock_diag, monkeypatch):
    monkeypatch.setattr(peers, "_search_proc" if sock_diag else "_ask_sock_diag", lambda *_: None)
    with as_user(OTHER):
        client = socket.create_connection((host, listener.getsockname()[1]))
    with listener.accept()[0] as accepted:
        assert peers.identify(accepted).user == OTHER
        client.close()
        assert accepted.recv(1) == b""
        with pytest.raises(OSError):
            peers.identify(accepted)


def test_a_user_outside_the_namespace_is_not_taken_for_the_nodes_own():
    """All of them appear as nobody, which here is the node's own user too."""
    namespace = "unshare", "--map-user=65534", sys.executable, "-m", "kvstore_server"
    assert "cannot keep other users out" in refusal(command=namespace)


def test_a_node_without_tenants_names_its_models_to_any_scraper(start_node, connect):
    node = start_node((port := MetricsPort()).flag)
    assert connect(node).put(keys := chain(1), [b"x"]).all()
    with as_user(OTHER):
        page = port.scrape()
    assert page("model_stored_blocks_total", model=keys.model) == 1


def test_metrics_name_tenants_and_models_only_to_the_owner(start_node, connect, tmp_path):
    (tenants := tmp_path / "tenants.toml").write_text('[tenants.acme]\ntoken = "t"')
    for flags, public in ([], False), (["--metrics-names"], True):
        port, drive = MetricsPort(), f"--drive={tmp_path}/{public}:8MiB"
        node = start_node("--ram=8MiB", f"--tenants={tenants}", drive, port.flag, *flags)
        assert connect(node, token="t").put(keys := chain(1), [b"x"]).all()
        assert port.scrape()("model_stored_blocks_total", tenant="acme", model=keys.model) == 1
        with as_user(OTHER):
            text, page = port.get("/metrics")[1], port.scrape()
        assert ("acme" in text, 'model="' in text) == (public, public)
        assert page("blocks", tenant="acme" if public else "#1") == 1
