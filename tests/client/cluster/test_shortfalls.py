"""`kvstore status` and the metrics show whatever makes a cluster less than it looks."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from typer.testing import CliRunner

from kvstore import protocol
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_cli.main import build_app
from kvstore_client import Client
from kvstore_client.deadline import Deadline
from kvstore_client.node.dialer import Dialer
from kvstore_client.node.remote import RemoteNode
from kvstore_client.routing.survey import estimate
from tests.blocks import contents, eventually
from tests.client.cluster.hurried import HurriedNode
from tests.client.cluster.nodes import holders, scattered, start_nodes, target
from tests.nodes import break_drive
from tests.scraping import MetricsPort

KEYS = scattered(30, "status")


def status(nodes, *flags):
    result = CliRunner().invoke(build_app(), ["status", "-t", target(nodes), *flags])
    text = " ".join(result.stdout.split())
    return SimpleNamespace(code=result.exit_code, text=text, error=str(result.exception))


def fill(nodes, **options):
    with Client(target(nodes), **options) as client:
        assert client.put(KEYS, contents(30, 8)).all() and client.flush()


@pytest.fixture
def members(stack, tmp_path):
    """Nodes a, b and c, which keep three copies of KEYS. The first has its metrics at `port`."""
    flags = [
        [f"--node-id={n}", f"--host-id=host-{n}", f"--drive={tmp_path / n}:32MiB"] for n in "abc"
    ]
    others = start_nodes(stack, flags[1:])  # first, or one of them could take the free port
    port = MetricsPort()
    nodes = start_nodes(stack, [[*flags[0], port.flag]]) + others
    nodes[0].port = port
    fill(nodes, replicas=3)
    return nodes


def test_a_member_that_has_gone_is_shown_with_what_it_costs(members):
    a, b, c = members
    healthy = status(members)
    assert healthy.code == 0 and "3 of 3 up" in healthy.text
    assert healthy.text.endswith("The cluster keeps 3 copies of each block.")

    c.kill()
    with Client(target([a, b])) as client:
        client.delete(KEYS[:1]), client.delete(KEYS[1:2])
    for nodes in members, [a, b]:
        seen = status(nodes)
        assert seen.code == 1 and c.address in seen.error and "`kvstore forget`" in seen.error
        assert "2 of 3 up" in seen.text and "Only 2 nodes can take them" in seen.text
        assert f"{c.address} (c) has yet to get 2 erasures" in seen.text
    assert "has yet to get" in status(members, "--full").text

    page = a.port.scrape()
    assert page("node_info", node_id="a", host_id="host-a") == page("member_info", node_id="c") == 1
    assert page("member_info") == page("replicas") == 3
    assert page("member_missed_erasures", node_id="c") == page("member_missed_erasures") == 2


def test_one_address_of_a_cluster_says_so_and_shows_hidden_blocks(members):
    a, b, c = members
    a.stop(), a.start()
    seen = status([a])
    assert seen.code == 0 and "Only" not in seen.text
    others = ", ".join(sorted([f"{b.address} (b)", f"{c.address} (c)"]))
    assert f"its other members: {others}." in seen.text
    assert f"{a.address} hides 30 blocks" in seen.text
    assert a.port.scrape()("unconfirmed_blocks") == 30

    assert "hides" not in status(members).text and holders([a], KEYS).all()
    assert a.port.scrape()("unconfirmed_blocks") == 0


def test_a_failed_drive_is_named_with_its_fault(members, tmp_path):
    break_drive(tmp_path / "b")
    eventually(lambda: "kvstore.data has been removed" in status(members).text)
    seen = status(members)
    assert seen.code == 1 and f"{members[1].address} has a failed drive" in seen.text


def test_blocks_that_are_short_of_copies_are_counted_until_they_are_repaired(
    members, tmp_path, command
):
    a, _, c = members
    c.kill()
    shutil.rmtree(tmp_path / "c")
    c.start()
    eventually(lambda: "Short of copies: about 30 of 30 blocks" in status(members).text)
    assert a.port.scrape()("cluster_short_blocks") == a.port.scrape()("cluster_blocks") == 30
    assert command("repair", "--target", target(members)).status == 0
    assert a.port.scrape()("cluster_short_blocks") == 0 and "Short" not in status(members).text


def test_no_block_is_short_once_one_copy_is_enough(four, command):
    fill(four)
    assert command("repair", "--target", target(four), "--replicas=5").status == 1
    assert "Short of copies: about 30 of 30 blocks" in status(four).text
    assert command("repair", "--target", target(four), "--replicas=1").status == 0
    assert "Short" not in status(four).text


def test_a_survey_of_a_large_cluster_is_close_to_the_whole_count(four, join):
    keys, blocks = scattered(40_000, "many"), np.zeros((40_000, 1), np.uint8)
    assert join(four, replicas=2, timeout=30).put(keys[:30_000], blocks[:30_000]).all()
    assert join(four, timeout=30).put(keys[30_000:], blocks[30_000:]).all()
    with Client(target(four), timeout=30) as client:
        survey = client.stats()[four[0].address]["cluster"]["survey"]
    assert survey["blocks"] == pytest.approx(40_000, rel=0.05)
    assert survey["short_blocks"] == pytest.approx(10_000, rel=0.1)


def test_two_copies_on_one_host_or_one_on_a_draining_node_are_short():
    def short(*nodes):
        """Each node is its host, whether it has the block, and whether it drains."""
        hellos, samples = [], {}
        for number, (host, held, draining) in enumerate(nodes):
            hellos.append(pb.HelloReply(node_id=str(number), host_id=host, draining=draining))
            samples[str(number)] = pb.SampleReply(fingerprints=bytes(8 * held), highest=2**64 - 1)
        return estimate(hellos, samples, 2).short_blocks

    assert not short(("x", 1, False), ("y", 1, False)) and not short(*[("x", 1, False)] * 2)
    assert short(("x", 1, False), ("x", 1, False), ("y", 0, False))
    assert short(("x", 1, False), ("y", 1, True), ("z", 0, False))


def test_a_client_that_stays_keeps_the_count_up_to_date(stack, connect):
    nodes = [stack.enter_context(HurriedNode("--ram=32MiB")) for _ in "ab"]
    fill(nodes, replicas=2)
    stack.enter_context(Client(target(nodes)))
    alone = connect(nodes[0])
    eventually(lambda: alone.stats()[nodes[0].address]["cluster"]["survey"]["blocks"] == 30)


def test_copies_that_share_a_host_are_pointed_out(four):
    fill(four, replicas=2)
    seen = status(four)
    assert seen.code == 0 and "nodes are on 1 host, so copies share one" in seen.text


def test_a_new_clients_first_look_finds_every_healthy_node_up(four):
    fill(four, replicas=2)
    for _ in range(25):
        with Client(target(four)) as client:
            assert [node.get("error") for node in client.stats().values()] == [None] * 4


def test_a_second_node_with_one_id_is_not_up(stack):
    nodes = start_nodes(stack, [["--node-id=a"], ["--node-id=a"], ["--node-id=b"]])
    seen = status(nodes)
    assert seen.code == 1 and "--node-id" in seen.error
    assert "2 of 3 up" in seen.text and "same id" in seen.text
    assert all(node.address in seen.error for node in nodes[:2])

    alias = SimpleNamespace(address=nodes[0].address.replace("127.0.0.1", "localhost"))
    seen = status([nodes[0], alias, nodes[2]])
    assert seen.code == 0 and "2 of 2 up" in seen.text


def test_a_node_counts_once_however_many_tenants_it_has(stack, secrets, monkeypatch):
    nodes = start_nodes(stack, [[f"--node-id={name}", *secrets.tenants] for name in "abc"])
    fill(nodes, token=secrets.b)
    nodes[2].kill()
    monkeypatch.setenv("KVSTORE_TOKEN", secrets.admin)
    seen = status(nodes[:2])
    assert seen.code == 1 and "2 of 3 up" in seen.text


def test_a_members_name_stays_text(members):
    name = '[red]\x1b"} 1\nkvstore_forged{b="'
    entries = [
        pb.ClusterMember(node_id="a"),
        pb.ClusterMember(node_id=name, address=name, version=1),
    ]
    remote = RemoteNode(members[0].address, Dialer.of())
    request = pb.SyncRequest(record=pb.ClusterRecord(members=entries))
    assert remote.call(protocol.SYNC, request, Deadline(20))
    remote.close()
    for nodes in members[:1], members:
        text = status(nodes).text
        assert r"[red]\x1b" in text and "\x1b" not in text
    page = members[0].port.scrape()
    assert page("member_info", node_id=name, address=name) == 1 and page("forged") is None
