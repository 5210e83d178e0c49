"""Faults under verified load, with each node on a host of its own. Run by `make test-cluster`."""

import contextlib
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from kvstore.etcd import Etcd, EtcdAccess
from kvstore_client import Client
from kvstore_client.routing.membership import UNLISTED
from tests.blocks import eventually, figures
from tests.client.cluster.load import CONTENT, KEPT, Load
from tests.client.cluster.network import OWN_IP, Host, HostedNode, build_bridge, run
from tests.client.cluster.nodes import EtcdServer, holders, sees
from tests.nodes import frozen


@pytest.fixture(scope="module", autouse=True)
def bridge():
    build_bridge()


@pytest.fixture
def etcd(stack, tmp_path):
    return stack.enter_context(EtcdServer(tmp_path / "etcd", host=OWN_IP))


@pytest.fixture
def nodes(stack, etcd, tmp_path):
    def start(host):
        flags = f"--drive={tmp_path}/{host.ip}:128MiB", "--ram=32MiB", "--headroom=1"
        node = HostedNode(host, *flags, f"--etcd={etcd.address}", f"--advertise={host.ip}")
        return stack.enter_context(node)

    hosts = [stack.enter_context(contextlib.closing(Host(number))) for number in range(4)]
    with ThreadPoolExecutor() as threads:
        return list(threads.map(start, hosts))


@pytest.fixture
def client(stack, etcd, nodes):
    def client(replicas=2, **options):
        made = Client(f"etcd://{etcd.address}/default", replicas=replicas, **options)
        sees(stack.enter_context(made), nodes)
        return made

    return client


@contextlib.contextmanager
def killed(node):
    node.kill()
    yield
    node.start()


@contextlib.contextmanager
def cut_off(node):
    node.host.unplug()
    yield
    node.host.plug()


@pytest.mark.parametrize(
    ("fault", "replicas", "lane"),
    [
        *((fault, replicas, "auto") for fault in (killed, frozen, cut_off) for replicas in (2, 1)),
        (cut_off, 2, "grpc"),
    ],
)
def test_one_node_is_lost_and_returns(nodes, client, fault, replicas, lane):
    with Load(client(replicas, lane=lane)) as load:
        time.sleep(1)
        with fault(nodes[1]):
            time.sleep(2.5)
            calls = len(load.calls_s)
            time.sleep(1.5)
            assert max(load.calls_s[calls:]) < 1
        sees(load.client, nodes)
        returned = time.monotonic()
        time.sleep(1.5)
    assert load.hit_rate(returned + 0.5 if replicas == 1 else 0) == 1


def test_a_partition_that_outlasts_the_lease(nodes, client):
    with Load(client()) as load:
        with cut_off(nodes[2]):
            eventually(lambda: load.client.stats()[nodes[2].address].get("error") == UNLISTED)
        sees(load.client, nodes)
        time.sleep(1)
    assert load.hit_rate() == 1


@pytest.mark.parametrize(("percent", "lossy"), [(3, 4), (30, 1)])
def test_packet_loss(nodes, client, percent, lossy):
    with Load(client()) as load:
        for node in nodes[:lossy]:
            node.host.lose(percent)
        time.sleep(10)
        for node in nodes[:lossy]:
            node.host.lose(0)
        sees(load.client, nodes)
    assert load.hit_rate() > 0.9


def test_a_put_that_was_given_up_does_not_arrive_after_a_later_delete(nodes, connect):
    client, keys = connect(nodes[0], lane="tcp"), KEPT[0][:1]
    assert client.match(keys) == 0  # which connects
    with cut_off(nodes[0]):
        assert not client.put(keys, [b"late"], timeout=0.3).any()
    client.delete(keys)
    time.sleep(2)  # TCP would have sent the put again by now
    assert figures(client)["stored_blocks"] == 0


def test_a_rolling_restart_onto_new_addresses(nodes, client):
    with Load(client()) as load:
        for node in nodes:
            assert node.stop() == 0
            node.host.ip += "0"
            node.host.add_ip(node.host.ip)
            node.flags += (f"--advertise={node.host.ip}",)
            node.start()
            sees(load.client, nodes)
    assert load.hit_rate() == 1
    assert all((holders(nodes, keys).sum(axis=0) >= 2).all() for keys in KEPT)


def test_etcd_hangs_dies_and_returns_empty(nodes, client, etcd):
    def registered():
        with contextlib.suppress(ConnectionError):
            return Etcd(etcd.address, "default", EtcdAccess()).members()[0]

    with Load(client(1)) as load:
        etcd.process.send_signal(signal.SIGSTOP)
        time.sleep(6)
        etcd.kill(forget=True)
        time.sleep(6)
        etcd.start()
        eventually(lambda: registered() == {node.address for node in nodes})
        time.sleep(1)
    assert load.hit_rate() == 1
    client()


def test_a_drain_with_one_copy(nodes, client, etcd):
    with Load(client(1)) as load:
        command = Path(sys.executable).with_name("kvstore"), "drain", nodes[0].address
        subprocess.run([*command, f"--target=etcd://{etcd.address}/default"], check=True)
        assert nodes[0].stop() == 0
        time.sleep(1)
    assert load.hit_rate() == 1


def test_the_systems_resolver(nodes, stack, tmp_path):
    def publish(some):
        with open(hosts, "a") as file:
            file.writelines(f"{node.host.ip} kv.test\n" for node in some)

    hosts = tmp_path / "hosts"
    publish(nodes[:3])
    run(f"mount --bind {hosts} /etc/hosts")
    stack.callback(run, "umount /etc/hosts")
    sees(client := stack.enter_context(Client("dns://kv.test:7400")), nodes[:3])
    with Load(client) as load:
        publish(nodes[3:])
        sees(client, nodes)
        time.sleep(1)
    assert load.hit_rate() == 1


def test_blocks_take_the_advertised_address(nodes):
    host = nodes[0].host
    host.add_ip(management := "10.77.0.200")
    with Client(f"{management}:7400") as client:
        assert client.put(KEPT[0], CONTENT.make(KEPT[0])).all()
        open_to = {c.raddr.ip for c in psutil.Process().net_connections() if c.raddr}
    assert open_to == {host.ip}
