import contextlib
import shutil
import socket
import ssl
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvstore import protocol
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.views import skip
from kvstore.wire import framing
from kvstore.wire.tls import TlsSocket
from kvstore_cli import certificates
from kvstore_cli.commands.secrets import secrets as make_secrets
from kvstore_client import Client, Tls
from kvstore_client.deadline import Deadline
from kvstore_client.node.dialer import Dialer
from kvstore_client.node.lanes.grpc_lane import say_hello
from kvstore_server.security.certificate import Certificate
from tests.blocks import KIB, MIB, chain, contents, eventually, figures, holds
from tests.nodes import ForkedNode
from tests.server.raw import greeting, hello, lane_socket, next_frame, refusal

HELLO = pb.HelloRequest(protocol=protocol.VERSION)


@pytest.fixture(scope="module")
def node(secrets):
    with ForkedNode("--ram=128MiB", "--log-level=error", *secrets.tenants, *secrets.tls) as node:
        yield node


@pytest.fixture(scope="module")
def strangers(tmp_path_factory):
    make_secrets(folder := tmp_path_factory.mktemp("strangers"))
    return folder


@contextlib.contextmanager
def tls_pair(secrets):
    """Little fits between the two, so a send often has to wait."""
    identity = Certificate(
        *((secrets.folder / f"node.{end}").read_bytes() for end in ("pem", "key"))
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 32 * KIB)
        near, far = socket.create_connection(listener.getsockname()), listener.accept()[0]
    near.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 32 * KIB)
    with (
        TlsSocket.over(near, Tls(secrets.ca).for_tcp(), "kvstore") as client,
        TlsSocket.over(far, identity.for_tcp, None) as server,
    ):
        yield client, server


@pytest.mark.parametrize(("count", "size"), [(1, 1), (3000, 513), (40, 23_040), (9, MIB + 1)])
def test_blocks_cross_each_lane(node, connect, secrets, lane, count, size):
    client = connect(node, lane=lane, token=secrets.a, tls=secrets.ca)
    keys, blocks = chain(count, (lane, size)), contents(count, size)
    assert client.put(keys, blocks).all()
    assert holds(client, keys, blocks).all()
    assert client.get(keys) == [block.tobytes() for block in blocks]
    assert figures(client)["lane"] == lane


def test_the_environment_is_enough(node, connect, secrets, monkeypatch):
    monkeypatch.setenv("KVSTORE_CA", str(secrets.ca))
    monkeypatch.setenv("KVSTORE_TOKEN_FILE", str(secrets.folder / "b.token"))
    assert figures(connect(node))["tenant"] == "b"
    port = node.address.rpartition(":")[2]
    with Client(f"dns://localhost:{port}", lane="tcp") as client:
        assert client.put(chain(1, "dns"), [b"x"]).all()


def test_the_tcp_lane_starts_with_standard_tls_and_nothing_else(node, secrets):
    credentials = {"token": secrets.a, "ca": secrets.ca}
    context = ssl.create_default_context(cafile=secrets.ca)
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    with context.wrap_socket(lane_socket(node, **credentials), server_hostname="kvstore") as sock:
        sock.sendall(greeting(secrets.a))
        assert sock.version() == "TLSv1.3"
        assert framing.parse_header(sock.recv(4096))[0] != framing.REFUSAL
    with lane_socket(node, **credentials) as sock, contextlib.suppress(ConnectionResetError):
        sock.sendall(greeting(secrets.a))
        assert not sock.recv(4096).startswith(framing.MAGIC)
    with lane_socket(node, "shm", **credentials) as sock:
        sock.sendall(greeting(secrets.a))
        assert "needs the run_id" in next_frame(sock).reason


def test_a_client_never_settles_for_less_and_says_why(
    node, start_node, connect, secrets, strangers, lane, tmp_path, monkeypatch
):
    (tmp_path / "ca.pem").write_text((authority := certificates.authority()).certificate_pem)
    monkeypatch.setattr(certificates, "VALID_FOR", timedelta(hours=-1))
    old = certificates.for_node(authority, ["127.0.0.1"])
    (tmp_path / "old.pem").write_text(old.certificate_pem + old.key_pem)
    expired = start_node(f"--tls-cert={tmp_path}/old.pem", f"--tls-key={tmp_path}/old.pem")
    for server, tls, cause in (
        (start_node("--ram=4MiB", *secrets.tenants), secrets.ca, "the node has no TLS"),
        (node, False, "if it has TLS, set KVSTORE_CA"),
        (node, True, "not from any of the system's CAs; set KVSTORE_CA"),
        (node, strangers / "ca.pem", f"not from the CA in '{strangers}/ca.pem'"),
        (node, Tls(secrets.ca, name="elsewhere"), "name 'elsewhere'; set KVSTORE_TLS_NAME"),
        (expired, tmp_path / "ca.pem", "has expired; renew it"),
    ):
        client = connect(server, lane=lane, token=secrets.a, tls=tls, timeout=20)
        assert not client.put(chain(1), [b"x"]).any()
        assert cause in figures(client)["error"]


def test_the_token_is_not_shown_to_another_socket_of_the_same_name(
    start_node, connect, secrets, tmp_path
):
    node = start_node("--ram=4MiB", *secrets.tenants, f"--socket={tmp_path}/shm")
    (tmp_path / "shm").rename(tmp_path / "moved")
    with socket.socket(socket.AF_UNIX) as other:
        other.bind(f"{tmp_path}/shm")
        other.listen()
        other.setblocking(False)
        assert figures(connect(node, token=secrets.a))["lane"] == "tcp"
        with pytest.raises(BlockingIOError):
            other.accept()


def test_mutual_tls(start_node, connect, secrets, strangers):
    node = start_node("--ram=4MiB", *secrets.tls, f"--tls-client-ca={secrets.ca}")
    ours = Tls(secrets.ca, secrets.folder / "client.pem", secrets.folder / "client.key")
    for lane in "shm", "tcp", "grpc":
        assert connect(node, lane=lane, tls=ours).put(chain(1, lane), [b"x"]).all()
    tcp_port = say_hello(Dialer(tls=ours).endpoint(node.address), HELLO, Deadline(20)).tcp_port
    for tls in Tls(secrets.ca), Tls(secrets.ca, strangers / "client.pem", strangers / "client.key"):
        assert "--tls-client-ca" in figures(connect(node, tls=tls, timeout=20))["error"]
        plain = socket.create_connection(("127.0.0.1", tcp_port), 20)
        sock = tls.for_tcp().wrap_socket(plain, server_hostname="kvstore")
        with sock, pytest.raises(ssl.SSLError, match="alert"):
            sock.recv(1)


def test_certificates_rotate_without_a_restart(start_node, connect, secrets, strangers, tmp_path):
    def install(source):
        for name in "node.pem", "node.key":
            shutil.copy(source / name, tmp_path / name)

    install(secrets.folder)
    node = start_node(f"--tls-cert={tmp_path}/node.pem", f"--tls-key={tmp_path}/node.key")
    assert hello(node, ca=secrets.ca).run_id
    running = connect(node, lane="tcp", tls=shutil.copy(secrets.ca, tmp_path / "ca.pem"))
    assert running.put(keys := chain(1), [b"x"]).all()

    (tmp_path / "ca.pem").write_text(secrets.ca.read_text() + (strangers / "ca.pem").read_text())
    install(strangers)
    client = connect(node, lane="tcp", tls=strangers / "ca.pem")
    eventually(lambda: figures(client)["up"])
    with running.view(keys):  # it has the one connection, so the next call needs another
        assert running.get(keys) == [b"x"]


@pytest.mark.parametrize(
    ("cert", "key", "cause"),
    [
        ("node.pem", "client.key", "do not belong together"),
        ("a.token", "node.key", "not a certificate and key in PEM"),
        ("node.pem", "absent", "cannot read --tls-key"),
    ],
)
def test_bad_files_get_one_line(secrets, cert, key, cause):
    assert cause in refusal(
        f"--tls-cert={secrets.folder / cert}", f"--tls-key={secrets.folder / key}"
    )


def test_a_key_that_grpc_cannot_use_is_refused(tmp_path):
    files = "-keyout", tmp_path / "key", "-out", tmp_path / "cert"
    make = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=x", *files]
    subprocess.run(make, check=True, capture_output=True)
    assert "RSA or ECDSA" in refusal(f"--tls-cert={tmp_path}/cert", f"--tls-key={tmp_path}/key")


def test_a_trickle_gives_a_client_its_turn_to_look_at_its_deadline(secrets):
    def trickle():
        with contextlib.suppress(OSError):
            server.recv(1)
            while socket.socket.recv(server, 4 * KIB):
                time.sleep(0.01)

    with tls_pair(secrets) as (client, server):
        threading.Thread(target=trickle, daemon=True).start()
        while True:
            with contextlib.suppress(BlockingIOError):
                client.send(b".")
                break
        framing.set_timeouts(client, 0.05)
        with pytest.raises(BlockingIOError):
            client.send(bytes(256 * KIB))


def test_a_clients_bad_files_raise_at_once(secrets, tmp_path):
    for options in {"tls": tmp_path / "absent"}, {"token": tmp_path}, {"token": "two\nlines"}:
        with pytest.raises(ValueError, match=r"cannot use|printable"):
            Client(**options)


@settings(max_examples=15)
@given(*[st.lists(st.integers(1, 300 * KIB), min_size=1, max_size=8)] * 2)
def test_bytes_arrive_whole_however_they_are_cut_and_however_often_a_send_blocks(
    secrets, sizes, cuts
):
    def views(data, lengths):
        return [piece.data for piece in np.split(data, np.cumsum(lengths)) if len(piece)]

    def receive():
        todo = views(received, cuts)
        while todo:
            todo = skip(todo, server.recvmsg_into(todo, 0, socket.MSG_WAITALL)[0])

    sent = contents(1, sum(sizes))[0]
    received = np.zeros_like(sent)
    with tls_pair(secrets) as (client, server):
        (thread := threading.Thread(target=receive, daemon=True)).start()
        todo = views(sent, sizes)
        while todo:
            with contextlib.suppress(BlockingIOError):
                todo = skip(todo, client.sendmsg(todo, (), socket.MSG_DONTWAIT))
        thread.join()
    assert np.array_equal(sent, received)


def test_the_tcp_lane_checks_the_certificate_for_itself(start_node, connect, secrets, strangers):
    """The node is genuine, but another server answers at the address that it gives for the lane."""

    def what_the_stranger_hears():
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(strangers / "node.pem", strangers / "node.key")
        with listener.accept()[0] as sock, contextlib.suppress(OSError):
            return context.wrap_socket(sock, server_side=True).recv(4096)
        return b""

    node = start_node("--ram=4MiB", "--advertise=127.0.0.2", *secrets.tenants, *secrets.tls)
    port = hello(node, secrets.a, secrets.ca).tcp_port
    with socket.create_server(("127.0.0.2", port)) as listener, ThreadPoolExecutor() as threads:
        listener.settimeout(20)
        heard = threads.submit(what_the_stranger_hears)
        connect(node, lane="tcp", token=secrets.a, tls=secrets.ca).match(chain(1))
        assert heard.result() == b""
