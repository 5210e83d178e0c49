"""`True` from flush and status 0 from clear, when the sender knows less than the cluster does."""

import shutil
import signal
import threading

import pytest

from kvstore import protocol
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client import Client
from kvstore_client.node.dialer import Dialer
from kvstore_client.node.lanes.grpc_lane import GrpcLane
from kvstore_client.routing import probed
from kvstore_client.routing.broadcast import broadcast
from tests.blocks import eventually, holds
from tests.client.cluster.nodes import holders, sees, start_nodes, target
from tests.client.cluster.test_absence import GONE, KEPT, OLD, delete, fill, served
from tests.nodes import frozen


def empty(node, drive):
    node.kill()
    shutil.rmtree(drive)
    node.start()


def test_a_listed_node_that_has_never_answered_may_lack_a_delete(three, connect):
    fill(three[0].address)
    three[0].stop()
    client = connect(target(three))
    assert client.put(KEPT, OLD).all() and client.flush()
    client.delete(GONE)
    assert not client.flush()
    three[0].start()
    eventually(client.flush)
    assert not holders(three, GONE).any()


def test_a_forgotten_member_that_is_still_listed_is_not_waited_for(three, connect, command):
    fill(where := target(three))
    three[0].kill()
    assert command("forget", three[0].address, "--target", where).status == 0
    client = connect(where)
    assert client.delete(GONE).all() and client.flush()


def test_a_member_that_has_only_just_joined_gets_the_delete(three, join, monkeypatch):
    monkeypatch.setattr(probed, "PROBE_EVERY_S", 600)
    client = join(three[:2])
    assert client.put(KEPT, OLD).all()
    fill(where := target(three))
    assert holders(three[2:], GONE).any()
    client.delete(GONE)
    assert not client.flush()
    assert served(where, GONE) == 0


def test_a_flush_tells_once_of_puts_to_a_node_that_has_been_replaced(three, join):
    client = join(three)
    assert client.put(KEPT, OLD).all()
    empty(three[0], three[0].drive)
    sees(client, three)
    eventually(lambda: len(client.stats()) == 3)
    assert not client.flush() and client.flush()


def test_grpc_does_not_pass_on_to_the_next_run_unseen(start_node, drives, connect, monkeypatch):
    """The channel connects again by itself, and may do so before its loss has been noticed."""
    noticing, notice = threading.Event(), GrpcLane.wait_until_closed
    monkeypatch.setattr(
        GrpcLane, "wait_until_closed", lambda *arguments: noticing.wait(60) and notice(*arguments)
    )
    client = connect(node := start_node(*drives(1)), lane="grpc")
    assert client.put(KEPT, OLD).all()
    node.kill()
    node.start()
    assert not client.flush()
    noticing.set()
    eventually(client.flush)


def test_a_clear_names_a_member_that_it_hears_of_late(three, monkeypatch):
    fill(target(three))
    three[2].stop()
    monkeypatch.setattr(probed, "_FIRST_PROBE_S", 0.1)
    with frozen(three[0]), frozen(three[1]):
        for node in three[:2]:
            threading.Timer(1, node.process.send_signal, [signal.SIGCONT]).start()
        request = pb.ClearRequest(everything=True, timeout_ms=10_000)
        answers = broadcast(target(three[:2]), {"": Dialer()}, protocol.CLEAR, request, 10)
    assert len(answers.replies) == 2 and list(answers.unreachable) == [three[2].address]


def test_an_emptied_node_replaces_its_old_self_though_it_was_first_seen_alone(three, command):
    fill(where := target(three))
    for node in three[1:]:
        node.stop()
    empty(three[0], three[0].drive)
    fill(where)
    for node in three[1:]:
        node.start()
    fill(where)
    status = command("status", "--target", where)
    assert status.status == 0 and len(status.report) == 3


def test_a_node_drops_its_blocks_if_all_who_knew_have_been_replaced(stack, tmp_path):
    nodes = start_nodes(stack, [[f"--drive={tmp_path}/{name}:32MiB"] for name in "ab"])
    fill(where := target(nodes))
    nodes[0].stop()
    delete(where)
    empty(nodes[1], tmp_path / "b")
    nodes[0].start()
    with Client(where) as writer:
        writer.put(KEPT, OLD)
        eventually(lambda: len(writer.stats()) == 2)
    assert served(where, GONE) == 0


def test_a_member_that_catches_up_keeps_the_hints_for_those_still_away(three, join, command):
    fill(where := target(three))
    for node in three[:2]:
        node.stop()
    delete(where)
    three[1].start()
    join(three[1:]).close()
    three[2].kill()
    assert command("forget", three[2].address, "--target", where).status == 0
    three[0].start()
    assert (served(where, GONE), served(where, KEPT)) == (0, 60)


@pytest.mark.parametrize("replicas", [1, 2], ids=["popular", "short of copies"])
def test_a_node_that_gets_copies_from_a_reader_becomes_a_member(three, join, command, replicas):
    keys, blocks = GONE[:1], OLD[:1]
    with Client(where := target(three[:2])) as writer:
        assert writer.put(keys, blocks).all()
    (other,) = (node for node in three[:2] if not holders([node], keys).any())
    other.stop()
    reader = join([node for node in three if node is not other], replicas=replicas)
    eventually(lambda: holds(reader, keys, blocks).all() and holders(three[2:], keys).all())
    reader.close()
    other.start()
    clear = command("clear", "--salt=gone", "--target", where)
    assert clear.status == 1 and three[2].address in clear.error
