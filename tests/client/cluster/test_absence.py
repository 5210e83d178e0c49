"""What is erased or switched off while a member is away stays so, though its sender has gone."""

import shutil
import socket

import pytest

from kvstore import Namespace
from kvstore_client import Client
from kvstore_client.local import LocalNode
from tests.blocks import KIB, contents, eventually, holds
from tests.client.cluster.nodes import EtcdServer, holders, scattered, sees, start_nodes, target, up
from tests.nodes import frozen

GONE, KEPT = scattered(60, "gone"), scattered(60, "kept")
OLD, NEW = contents(60, KIB), contents(60, KIB, seed=1)


def fill(where, **options):
    with Client(where, replicas=2, **options) as client:
        assert client.put(GONE, OLD).all() and client.put(KEPT, OLD).all() and client.flush()


def delete(where, **options):
    with Client(where, replicas=2, **options) as client:
        client.delete(GONE)
        assert not client.flush()


def served(where, keys, blocks=OLD, **options):
    """How many a new client gets, with its very first call."""
    with Client(where, replicas=2, **options) as client:
        return holds(client, keys, blocks).sum()


@pytest.mark.parametrize("leave", [LocalNode.stop, LocalNode.kill])
def test_a_delete_outlives_its_sender(three, leave):
    fill(where := target(three))
    leave(three[0])
    delete(where)
    with Client(where, replicas=2) as client:
        assert client.put(GONE[:30], NEW[:30]).all()
    three[0].start()
    assert not holders(three[:1], GONE + KEPT).any(), "it cannot be sure yet"
    assert served(where, GONE, NEW) == 30 and served(where, KEPT) == 60
    assert not holders(three[:1], GONE[30:]).any() and holders(three[:1], KEPT).any()


def test_a_delete_reaches_a_node_that_was_frozen(three):
    fill(where := target(three))
    with frozen(three[0]):
        delete(where, timeout=0.5)
    assert served(where, GONE) == 0 and not holders(three, GONE).any()


def test_hints_outlive_a_crash_of_the_nodes_that_keep_them(three):
    fill(where := target(three))
    three[0].stop()
    delete(where)
    for node in three[1:]:
        node.kill()
    for node in three:
        node.start()
    assert (served(where, GONE), served(where, KEPT)) == (0, 60)


def test_a_node_that_cannot_be_sure_misses_until_the_last_witness_is_back(three):
    fill(where := target(three))
    for node in three[:2]:
        node.stop()
    delete(where)
    three[2].stop()
    for node in three[:2]:
        node.start()
    assert served(where, GONE) == served(where, KEPT) == 0
    with Client(where, replicas=2) as client:  # it takes new blocks all the same
        assert client.put(KEPT[:9], NEW[:9]).all() and holds(client, KEPT[:9], NEW[:9]).all()
    three[2].start()
    assert (served(where, GONE), served(where, KEPT[9:], OLD[9:])) == (0, 51)


def test_one_member_that_ran_throughout_is_witness_enough(three):
    fill(where := target(three))
    (its,) = holders(three[:1], KEPT)
    three[2].kill()
    three[0].stop()
    three[0].start()
    assert served(where, KEPT) == 60 and (holders(three[:1], KEPT) == its).all()


def test_a_node_drops_its_blocks_if_all_who_knew_have_forgotten(stack, drives):
    nodes = start_nodes(stack, [drives(1), ["--node-id=no-drives"]])
    fill(where := target(nodes))
    nodes[0].stop()
    delete(where)
    nodes[1].stop()
    for node in nodes:
        node.start()
    assert served(where, GONE) == 0
    with Client(nodes[0].address) as client:
        eventually(lambda: client.stats()[nodes[0].address]["blocks"] == 0)
    eventually(lambda: fill(where) or True)


def test_a_node_that_is_too_far_behind_drops_what_it_had(three):
    fill(where := target(three))
    three[0].stop()
    with Client(where, timeout=20) as client:
        client.delete(GONE)
        for batch in range(20):
            client.delete(Namespace("test", "uint8", 1, salt=str(batch)).keys(range(16_000)))
    three[0].start()
    assert (served(where, GONE), served(where, KEPT)) == (0, 60)
    assert not holders(three[:1], KEPT).any()


@pytest.fixture
def registered(stack, tmp_path):
    """Three nodes under etcd, and their target."""
    etcd = stack.enter_context(EtcdServer(tmp_path / "etcd"))
    flags = [[f"--etcd={etcd.address}", f"--drive={tmp_path}/{name}:32MiB"] for name in "abc"]
    nodes, where = start_nodes(stack, flags), f"etcd://{etcd.address}/default"
    with Client(where) as client:
        sees(client, nodes)
    return nodes, where


def test_a_member_that_etcd_no_longer_lists_is_named_and_gets_the_clear(
    registered, command, tmp_path
):
    nodes, where = registered
    fill(where)
    nodes[0].stop()
    status = command("status", "--target", where)
    assert status.status == 1 and nodes[0].address in status.error
    assert [node["up"] for node in status.report.values()] == [True, True, False]

    clear = command("clear", "--salt=gone", "--target", where)
    assert clear.status == 1 and nodes[0].address in clear.error
    assert not clear.report["erased"] and list(clear.report["unreachable"]) == [nodes[0].address]
    nodes[0].start()
    with Client(where) as client:
        sees(client, nodes)
        assert not holds(client, GONE, OLD).any() and holds(client, KEPT, OLD).all()

        def missed():
            return sum(
                m["missed_erasures"]
                for n in client.stats().values()
                for m in n["cluster"]["members"]
            )

        eventually(lambda: not missed())
    data = (tmp_path / "a" / "kvstore.data").read_bytes()
    (kept,) = holders(nodes[:1], KEPT)
    assert [block.tobytes() in data for block in OLD] == kept.tolist()
    assert command("clear", "--salt=gone", "--target", where).status == 0


def test_a_member_that_dns_no_longer_lists_is_named_and_gets_the_clear(
    stack, command, tmp_path, monkeypatch
):
    def getaddrinfo(name, *arguments, **options):
        names = hosts if name == "kv.test" else [name]
        return [found for each in names for found in resolve(each, *arguments, **options)]

    hosts, resolve, nodes, port = ["127.0.0.2", "127.0.0.3", "127.0.0.4"], socket.getaddrinfo, [], 0
    for host in hosts:
        nodes += start_nodes(
            stack, [[f"--listen={host}:{port}", f"--drive={tmp_path}/{host}:32MiB"]]
        )
        port = nodes[0].address.partition(":")[2]
    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    fill(where := f"dns://kv.test:{port}")
    nodes[-1].kill()
    away = hosts.pop()
    clear = command("clear", "--salt=gone", "--target", where)
    assert clear.status == 1 and list(clear.report["unreachable"]) == [nodes[-1].address]
    nodes[-1].start()
    hosts.append(away)
    assert (served(where, GONE), served(where, KEPT)) == (0, 60)
    assert not holders(nodes, GONE).any() and holders(nodes[-1:], KEPT).any()


def test_a_clear_of_one_member_alone_does_not_pass_for_the_clusters(three, command):
    fill(target(three))
    clear = command("clear", "--all", "--target", three[0].address)
    assert clear.status == 1 and not clear.report["erased"]
    assert all(node.address in clear.error for node in three[1:])
    assert not holders(three[:1], KEPT).any() and served(target(three), KEPT) == 60


def test_a_forgotten_node_is_not_waited_for_and_returns_empty(three, command):
    fill(where := target(three))
    assert "is up" in command("forget", three[0].address, "--target", where).error
    three[0].kill()
    rest = target(three[1:])
    assert command("status", "--target", rest).status == 1
    assert "no member" in command("forget", "nobody", "--target", rest).error
    for _ in range(2):
        (forgotten,) = command("forget", three[0].address, "--target", rest).report["forgotten"]
        assert forgotten["address"] == three[0].address
    assert command("status", "--target", rest).status == 0
    with Client(rest, replicas=2) as client:
        assert client.delete(GONE).all() and client.flush()

    for _ in range(3):  # it restarts on and on, and nobody tells it
        three[0].start()
        served(f"{three[0].address},127.0.0.1:1", GONE)
        three[0].kill()
    three[0].start()
    with Client(where, replicas=2) as client:
        assert not holds(client, GONE, OLD).any()
        eventually(lambda: client.stats()[three[0].address].get("blocks") == 0)
        fresh = (scattered(60, attempt) for attempt in range(10_000))
        eventually(
            lambda: client.put(keys := next(fresh), OLD).all() and holders(three[:1], keys).any()
        )
        eventually(client.flush)


def test_the_last_node_serves_again_once_the_other_is_forgotten(three, command):
    last, lost = nodes = three[:2]
    fill(target(nodes))
    for node in nodes:
        node.kill()
    last.start()
    assert served(target(nodes), KEPT) == 0
    assert command("forget", lost.address, "--target", last.address).status == 0
    assert served(last.address, KEPT) == 60


def test_a_node_whose_drive_was_emptied_replaces_its_old_self(three, command):
    fill(where := target(three))
    three[0].kill()
    shutil.rmtree(three[0].drive)
    three[0].start()
    (old_self,) = (n for n in command("status", "--target", where).report.values() if not n["up"])
    assert "a new node answers at its address" in old_self["error"]
    fill(where)
    status = command("status", "--target", where)
    assert status.status == 0 and len(status.report) == 3
    assert "is up" in command("forget", three[0].address, "--target", where).error


@pytest.mark.parametrize("tenants", [False, True])
def test_modes_reach_members_that_were_away_or_have_no_drive(
    stack, drives, command, secrets, monkeypatch, tenants
):
    def mode(name):
        with monkeypatch.context() as patch:
            patch.setenv("KVSTORE_TOKEN", secrets.admin)
            assert command("mode", "test", name, "--target", where).status == 1

    def modes():
        with Client(where, token=secrets.a) as client:
            sees(client, nodes)
            return [m["mode"] for node in client.stats().values() for m in node["models"]]

    flags = secrets.tenants * tenants
    nodes = start_nodes(
        stack, [[*drives(1), *flags], ["--node-id=b", *flags], ["--node-id=c", *flags]]
    )
    fill(where := target(nodes), token=secrets.a)
    for away, name in (nodes[1], "off"), (nodes[0], "on"):
        away.stop()
        mode(name)
        away.start()
        assert modes() == [name] * 3


def test_a_clear_reaches_a_near_cache_or_says_that_it_has_not(four, command):
    where, near = target(four[:3]), four[3]
    fill(where)
    with Client(where, near=near.address) as client:
        for keys in GONE, KEPT:
            eventually(lambda k=keys: holds(client, k, OLD).all() and holders([near], k).all())
        assert command("clear", "--salt=gone", "--target", where).status == 0
        assert not holders([near], GONE).any() and holders([near], KEPT).all()

    clear = command("clear", "--salt=kept", "--target", where)
    assert clear.status == 1 and near.address in clear.error and not clear.report["erased"]
    assert command("status", "--target", where).status == 0
    assert served(where, KEPT, near=near.address) == 0
    eventually(lambda: not holders([near], KEPT).any())


def test_a_look_at_two_clusters_does_not_join_them(four, command):
    fill(target(four[:2]))
    fill(target(four[2:]))
    assert command("status", "--target", target(four)).status == 0
    with Client(target(four[:2])) as client:
        assert len(client.stats()) == len(up(client)) == 2


def test_a_node_that_drops_its_old_blocks_keeps_those_put_since_its_restart(stack, drives, connect):
    nodes = start_nodes(stack, [drives(1), ["--node-id=no-drives"]])
    fill(where := target(nodes))
    for node in nodes:
        node.stop()
    nodes[0].start()
    with Client(where, replicas=2) as client:
        assert client.put(KEPT, NEW).all() and client.flush()
    nodes[1].start()
    assert served(where, GONE) == 0
    alone = connect(nodes[0])
    eventually(lambda: not alone.stats()[nodes[0].address]["cluster"]["unconfirmed_blocks"])
    assert served(where, KEPT, NEW) == 60 and served(where, GONE) == 0


def test_a_bulk_delete_just_before_a_restart_costs_the_node_no_other_block(three, join):
    fill(where := target(three))
    client, before = join(three, timeout=20), holders(three[:1], KEPT)
    for batch in range(20):
        client.delete(Namespace("test", "uint8", 1, salt=str(batch)).keys(range(16_000)))
    three[0].kill()
    client.delete(GONE)
    eventually(client._router.membership.absent)
    assert not client.flush()
    three[0].start()
    eventually(client.flush)
    assert served(where, KEPT) == 60 and (holders(three[:1], KEPT) == before).all()


def test_a_member_whose_ledger_is_damaged_drops_its_blocks_once(three):
    fill(where := target(three))
    (node := three[0]).stop()
    delete(where)
    ledger = node.drive / "kvstore.cluster"
    ledger.write_bytes(ledger.read_bytes()[1:])
    node.start()
    assert not holders([node], GONE).any()
    with Client(node.address) as alone:
        assert alone.put(KEPT, OLD).all() and alone.flush()
    node.kill()
    node.start()
    assert served(where, KEPT) == 60 and holders([node], KEPT).all()
    assert not holders(three, GONE).any()
