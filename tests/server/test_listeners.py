"""Every lane and port answers wherever gRPC does."""

import socket

import psutil
import pytest

from kvstore_server.errors import SetupError
from kvstore_server.host import listeners
from tests.blocks import chain, figures
from tests.scraping import MetricsPort

LOOPBACKS = "127.0.0.1", "::1"


def test_a_name_with_two_addresses_is_served_at_both(start_node, connect):
    metrics = MetricsPort()
    flag = metrics.flag.replace("127.0.0.1", "localhost")
    node = start_node("--ram=4MiB", "--listen=localhost:0", flag)
    port, metrics_port = (address.rpartition(":")[2] for address in (node.address, flag))
    for host in "127.0.0.1", "[::1]":
        for lane in "grpc", "tcp", "shm":
            client = connect(f"{host}:{port}", lane=lane, timeout=20)
            assert client.put(chain(1), [b"x"]).all() and figures(client)["lane"] == lane
        metrics.address = f"{host}:{metrics_port}"
        assert metrics.get("/readyz")[0] == 200
    sockets = psutil.Process(node.process.pid).net_connections()
    assert {each.laddr.ip.removeprefix("::ffff:") for each in sockets} == set(LOOPBACKS)


@pytest.mark.parametrize("wildcard", ["0.0.0.0", "::"])
def test_a_wildcard_covers_both_families(wildcard):
    with listeners.listen(wildcard, 0, "") as (listener,):
        for host in LOOPBACKS:
            with socket.create_connection((host, listener.getsockname()[1])) as client:
                assert client.getpeername()[0] == host


def test_a_port_that_is_taken_at_one_address_is_refused():
    with (
        socket.create_server(("::1", 0), family=socket.AF_INET6) as other,
        pytest.raises(SetupError, match="already in use; choose another with --tcp-port"),
        listeners.listen("localhost", other.getsockname()[1], "--tcp-port"),
    ):
        pass


def test_an_address_that_this_host_lacks_is_left_out(monkeypatch):
    monkeypatch.setattr(listeners, "addresses_of", lambda *_: ["2001:db8::1", "127.0.0.1"])
    with listeners.listen("a-name", 0, "") as (listener,):
        assert listeners.address_of(listener) == "127.0.0.1"
