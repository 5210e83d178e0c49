import contextlib
import subprocess

import pytest

from kvstore.etcd import Etcd, EtcdAccess
from kvstore_client import Client
from kvstore_client.routing.membership import UNLISTED
from tests.blocks import KIB, contents, eventually, holds
from tests.client.cluster.nodes import EtcdServer, free_port, scattered, sees, start_nodes


def listed(etcd):
    with contextlib.suppress(ConnectionError):
        return etcd.members()[0]
    return None


def test_nodes_come_and_go_and_all_outlive_etcd(tmp_path, stack):
    server = stack.enter_context(EtcdServer(tmp_path / "etcd"))
    endpoints = f"127.0.0.1:{free_port()},{server.address}"
    flags, etcd = [f"--etcd={endpoints}", "--cluster=kv"], Etcd(endpoints, "kv", EtcdAccess())
    client = stack.enter_context(Client(f"etcd://{endpoints}/kv"))
    keys, blocks = scattered(50, "etcd"), contents(50, KIB)
    assert not client.put(keys, blocks).any()
    assert [node["up"] for node in client.stats().values()] == [False]
    eventually(lambda: listed(etcd) == set())
    etcd.register("not an address", "", 60)
    Etcd(endpoints, "kv2", EtcdAccess()).register("127.0.0.1:1", "", 60)

    nodes = start_nodes(stack, [flags] * 2)
    sees(client, nodes, 8)  # sooner than the watch is renewed
    assert len(client.stats()) == 2 and client.put(keys, blocks).all()

    server.kill(forget=True)
    assert holds(client, keys, blocks).all()
    server.start()
    while listed(etcd) != {node.address for node in nodes}:
        assert holds(client, keys, blocks).all()

    assert nodes[0].stop() == 0 and listed(etcd) == {nodes[1].address}
    eventually(lambda: client.stats()[nodes[0].address].get("error") == UNLISTED)


@pytest.fixture
def certificate(tmp_path):
    """Signs itself, for both ends. etcd's gateway refuses a login from one with a common name."""
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = (
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1 -subj /O=kv"
    )
    files = "-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key
    subprocess.run(["openssl", *request.split(), *files], check=True, capture_output=True)
    return cert, key


def test_tls_and_a_login(tmp_path, stack, certificate, monkeypatch):
    cert, key = certificate
    tls = f"--cert-file={cert}", f"--key-file={key}", f"--trusted-ca-file={cert}"
    server = stack.enter_context(
        EtcdServer(tmp_path / "etcd", *tls, "--client-cert-auth", "--bcrypt-cost=4", scheme="https")
    )
    admin = Etcd(server.address, "default", EtcdAccess(cert, cert, key))
    eventually(lambda: listed(admin) == set())
    admin._call("auth/user/add", name="root", password="secret")
    admin._call("auth/role/add", name="root")
    admin._call("auth/user/grant", user="root", role="root")
    admin._call("auth/enable")

    settings = {"ca": cert, "cert": cert, "key": key, "user": "root", "password": "secret"}
    config = tmp_path / "node.toml"
    config.write_text("".join(f'etcd_{name} = "{value}"\n' for name, value in settings.items()))
    for name, value in settings.items():
        monkeypatch.setenv(f"KVSTORE_ETCD_{name.upper()}", str(value))
    client = stack.enter_context(Client(f"etcd://{server.address}/default"))
    sees(client, start_nodes(stack, [[f"--etcd={server.address}", f"--config={config}"]]), 8)

    for wrong, cause in [
        ({"password": "guess"}, "authentication failed"),
        ({"user": None, "password": None}, "permission denied"),
        ({"ca": None}, "CERTIFICATE_VERIFY_FAILED"),
        ({"cert": None, "key": None}, "etcd at"),
    ]:
        with pytest.raises(ConnectionError, match=cause):
            Etcd(server.address, "default", EtcdAccess(**settings | wrong)).members()
