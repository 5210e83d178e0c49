"""Copies heal: by reads, by puts and by `kvstore repair`."""

import itertools
import shutil
import threading
import time

import numpy as np
import pytest
from prometheus_client import REGISTRY

from kvstore import Keys
from kvstore_client import Client, prometheus
from kvstore_client.routing import copying, lookup
from kvstore_client.routing.membership import Membership
from kvstore_client.threads import wait_until_idle
from tests.blocks import KIB, chain, close_gate, contents, eventually, holds
from tests.client.cluster.nodes import (
    copies,
    holders,
    origins,
    scattered,
    sees,
    start_nodes,
    target,
)
from tests.nodes import frozen
from tests.server.flash.faulty import FaultyNode, set_fault

KEYS, BLOCKS = scattered(60, "heal"), contents(60, KIB)


@pytest.fixture
def censuses(monkeypatch):
    """The keys of each lookup that counts copies, as they are made."""
    made, begin = [], lookup.Lookup.__init__

    def watched(self, topology, keys, replicas, deadline, purpose, *rest):
        begin(self, topology, keys, replicas, deadline, purpose, *rest)
        if purpose is lookup.Purpose.EVERY_COPY:
            made.append(keys)

    monkeypatch.setattr(lookup.Lookup, "__init__", watched)
    return made


def fill(nodes, **options):
    with Client(target(nodes), **{"replicas": 2, **options}) as client:
        sees(client, nodes)
        assert client.put(KEYS, BLOCKS).all() and client.flush()


def empty(node):
    node.kill()
    shutil.rmtree(node.drive)
    node.start()


def counted(outcome):
    assert prometheus.exporter
    return REGISTRY.get_sample_value("kvstore_client_short_blocks_total", {"outcome": outcome})


def test_an_engines_reads_restore_what_an_emptied_node_lost(three, join):
    def use(keys):
        held = engine.match(keys)
        assert holds(engine, keys[:held], BLOCKS[:held]).all()
        assert engine.put(keys[held:], BLOCKS[held:6]).all()

    prompts = [chain(6, f"prompt {n}") for n in range(10)]
    keys = Keys.join(prompts)
    with Client(target(three), replicas=2, writer="first") as engine:
        sees(engine, three)
        for prompt in prompts:
            use(prompt)
    before, (lost,), repaired = origins(three, keys), holders(three[:1], keys), counted("repaired")
    empty(three[0])
    time.sleep(1)  # ages are in whole seconds

    engine = join(three, replicas=2, writer="second")
    for prompt in prompts * 5:
        use(prompt)
    eventually(lambda: (copies(three, keys) == 2).all())
    # The first two copies may have been born either side of a second, and one of them is gone.
    assert all(now and now <= then for now, then in zip(origins(three, keys), before, strict=True))
    eventually(lambda: counted("repaired") - repaired == lost.sum())
    three[1].kill()
    assert all(holds(engine, prompt, BLOCKS[:6]).all() for prompt in prompts)


@pytest.mark.parametrize("replicas", [1, 2])
def test_reads_of_a_healthy_cluster_set_off_no_work(four, join, censuses, replicas):
    fill(four[: 2 * replicas], replicas=replicas)  # with one copy, some are then on fallbacks
    client = join(four, replicas=replicas)
    assert holds(client, KEYS, BLOCKS).all() and not any(client.get(scattered(9, "absent")))
    time.sleep(0.2)
    assert not censuses


def test_copies_on_fallbacks_are_counted_once_and_stay(four, join, censuses):
    fill(four[:2])
    client = join(four, replicas=2)
    eventually(lambda: holds(client, KEYS, BLOCKS).all() and censuses)
    for _ in range(5):
        assert holds(client, KEYS, BLOCKS).all()
    time.sleep(0.2)
    asked = list(Keys.join(censuses))
    assert len(asked) == len(set(asked))
    assert not holders(four[2:], KEYS).any()


def test_a_read_sets_off_no_copies_while_a_node_is_slow_to_answer(four, join, monkeypatch):
    fill(four[:2])
    client, before = join(four, replicas=2), holders(four, KEYS)
    monkeypatch.setattr("kvstore_client.routing.probed.PROBE_S", 60)  # so that it stays up
    time.sleep(0.6)
    with frozen(four[0]):
        assert holds(client, KEYS, BLOCKS).all()
        time.sleep(1.5)
    assert (holders(four, KEYS) == before).all()


def test_a_node_that_is_slow_to_answer_is_not_taken_for_empty(four, join):
    fill(four[:2])
    client = join(four, replicas=2)
    topology = client._router.membership.topology(client.deadline())
    (holder,) = (node for node in topology.nodes if node.address == four[1].address)
    with frozen(four[0]):
        assert not copying.restore(KEYS, holder, topology, 2).any()
    assert not holders(four[2:], KEYS).any()


def test_a_node_that_awaits_a_witness_is_not_taken_for_empty(three, join):
    fill(three[:2])
    for node in three[:2]:
        node.stop()
    three[0].start()
    with Client(three[2].address) as alone:
        assert alone.put(KEYS, BLOCKS).all()
    client = join([three[0], three[2]], replicas=2)
    assert holds(client, KEYS, BLOCKS).all()
    time.sleep(0.5)
    assert client.stats()[three[0].address]["stored_blocks"] == 0


def test_a_node_without_headroom_is_sent_no_copies(stack, join):
    def busy():
        return client.stats()[nodes[1].address]

    nodes = start_nodes(stack, [[], ["--link-speed=50kB/s"]])
    with Client(nodes[0].address) as alone:
        assert alone.put(KEYS, BLOCKS).all()
    client = join(nodes, replicas=2, lane="tcp")
    assert client.put(scattered(32, "flood"), contents(32, 256 * KIB)).all()
    close_gate(nodes[1], scattered(32, "flood"))
    left = counted("left")
    for _ in range(5):
        assert holds(client, KEYS, BLOCKS).all()
    eventually(lambda: counted("left") == left + 60)
    time.sleep(0.3)
    assert busy()["refused_blocks"] == 60 and not holders(nodes[1:], KEYS).any()


def test_a_copy_that_a_put_makes_up_expires_with_the_original(stack, join):
    nodes = start_nodes(stack, [["--max-age=5s"]] * 3)
    client, old = join(nodes, replicas=2), np.arange(60) < 40
    assert client.put(KEYS[old], BLOCKS[old]).all()
    expiry = time.monotonic() + 5
    with frozen(nodes[0]):
        time.sleep(2.5)
        assert client.put(KEYS, contents(60, KIB, seed=1)).all()  # engines' bytes may differ
        assert (copies(nodes[1:], KEYS) == 2).all()
    time.sleep(expiry - time.monotonic())
    assert (copies(nodes, KEYS) == 2 * ~old).all()


def test_repair_restores_every_tenants_copies(stack, drives, command, secrets, monkeypatch):
    def repair(*flags):
        result = command("repair", "--target", target(nodes), *flags)
        names = "blocks", "short_blocks", "copied_blocks"
        return result.status, *(result.report[name] for name in names)

    nodes = start_nodes(stack, [[f"--node-id={name}", *secrets.tenants] for name in "abc"])
    fill(nodes, token=secrets.a)
    fill(nodes, token=secrets.b, replicas=3)
    monkeypatch.setenv("KVSTORE_TOKEN", secrets.a)
    assert "admin token" in command("repair", "--target", target(nodes)).error
    lost = holders(nodes[:1], KEYS).sum() + 60
    nodes[0].kill()
    nodes[0].start()

    monkeypatch.setenv("KVSTORE_TOKEN", secrets.admin)
    assert repair("--check") == (1, 120, lost, 0)
    assert repair() == (0, 120, 0, lost)
    assert repair("--check") == repair() == (0, 120, 0, 0)
    for token, replicas in (secrets.a, 2), (secrets.b, 3):
        monkeypatch.setenv("KVSTORE_TOKEN", token)
        assert (copies(nodes, KEYS) == replicas).all()


def test_repair_sets_the_number_of_copies(three, command):
    def repair(*flags):
        result = command("repair", "--target", target(three), *flags)
        return result.status, result.report["tenants"][0]["replicas"], result.report["short_blocks"]

    fill(three, writer="first")
    before = origins(three, KEYS)
    assert repair("--check", "--replicas=3") == (1, 3, 60) and repair("--check") == (0, 2, 0)
    assert repair("--replicas=3") == repair("--check") == (0, 3, 0)
    assert (copies(three, KEYS) == 3).all() and origins(three, KEYS) == before
    assert repair("--replicas=4") == (1, 4, 60)
    assert "only 3 nodes" in command("repair", "--target", target(three)).error
    assert repair("--replicas=1") == repair("--check") == (0, 1, 0)


def test_repair_cannot_vouch_for_a_member_that_is_down(three, command):
    fill(three)
    three[0].kill()
    result = command("repair", "--target", where := target(three))
    assert result.status == 1 and list(result.report["unreachable"]) == [three[0].address]
    assert (copies(three[1:], KEYS) == 2).all()
    assert command("forget", three[0].address, "--target", where).status == 0
    assert command("repair", "--target", where).status == 0

    for node in three[1:]:  # the copies are durable
        node.kill()
    empty(three[0])
    three[1].start()
    result = command("repair", "--check", "--target", where)
    assert result.status == 1 and "hides" in result.report["unreachable"][three[1].address]
    three[2].start()
    assert command("repair", "--target", where).report["copied_blocks"] == 0
    assert (copies(three, KEYS) == 2).all()


def test_repair_says_what_a_node_would_not_take(stack, connect, command):
    nodes = start_nodes(stack, [[], ["--max-blocks=8"]])
    connect(nodes[0]).put(KEYS[:20], BLOCKS[:20])
    (pinner := connect(nodes[1])).put(KEYS[:8], BLOCKS[:8])
    pinner.pin(KEYS[:8], 60)
    result = command("repair", "--target", target(nodes), "--replicas=2", "--patience=0.2")
    assert (result.status, result.report["short_blocks"]) == (1, 12)
    assert "has taken a block" in result.error


def test_copies_go_to_different_hosts(stack, join, command):
    def hosts_with_a_copy(keys):
        return holders(nodes, keys).reshape(2, 3, -1).any(axis=1).sum(axis=0)

    nodes = start_nodes(stack, [[f"--host-id={host}"] for host in "aaabbb"])
    fill(nodes[:3])
    client = join(nodes, replicas=2)
    crowd = Keys.join([chain(1, "crowd")] + [scattered(1, n) for n in range(399)])
    crowd.lineage["route"], crowd.lineage["depth"] = 7, 1  # so that it is spread over fallbacks
    for keys in scattered(400, "hosts"), crowd:
        assert client.put(keys, contents(400, 8)).all()
        assert (hosts_with_a_copy(keys) == 2).all() and (copies(nodes, keys) == 2).all()
    assert (holders(nodes, crowd).sum(axis=1) > 0).sum() >= 2

    assert client.contains(KEYS).all() and (hosts_with_a_copy(KEYS) == 1).all()
    assert command("repair", "--target", target(nodes)).report["copied_blocks"] == 60
    assert (hosts_with_a_copy(KEYS) == 2).all()


def test_a_node_whose_drive_fails_loses_its_weight(start_node, join, drives, tmp_path):
    def share(salt):
        assert client.put(keys := scattered(1000, salt), contents(1000, 512)).all()
        return holders(nodes[:1], keys).mean()

    nodes = [
        start_node("--ram=8MiB", *drives(1, "72MiB"), "--node-id=a", kind=FaultyNode),
        start_node("--ram=8MiB", "--node-id=b"),
    ]
    client, salts = join(nodes), itertools.count()
    assert share("before") == pytest.approx(0.9, abs=0.05)
    set_fault(tmp_path / "drive0", write="EIO")
    eventually(lambda: share(next(salts)) == pytest.approx(0.5, abs=0.05))


def test_repair_brings_back_blocks_that_new_nodes_have_outranked(stack, join, command):
    nodes = start_nodes(stack, [[f"--node-id={name}"] for name in "abcde"])
    fill(nodes[:1], replicas=1)
    client = join(nodes)
    assert (stranded := (~client.contains(KEYS)).sum())
    result = command("repair", "--target", target(nodes))
    assert (result.status, result.report["blocks"]) == (0, 60)
    assert result.report["copied_blocks"] == stranded and holds(client, KEYS, BLOCKS).all()


def test_a_client_that_is_closed_during_read_repair_logs_no_error(four, join, monkeypatch, caplog):
    def once_closed(membership, deadline):
        began.set()
        eventually(lambda: membership.closed)
        return enlist(membership, deadline)

    fill(four, replicas=1)
    began, enlist = threading.Event(), Membership.topology_for_writing
    monkeypatch.setattr(Membership, "topology_for_writing", once_closed)
    assert holds(client := join(four, replicas=2), KEYS, BLOCKS).all() and began.wait(20)
    client.close()
    wait_until_idle(20)
    assert "read repair has failed" not in caplog.text
