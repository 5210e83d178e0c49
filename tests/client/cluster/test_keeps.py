"""Every copy of a kept block is kept, whichever node it comes to be on."""

import pytest
from typer.testing import CliRunner

from kvstore_cli.main import build_app
from kvstore_client import Client, KeepError
from kvstore_client.routing import draining, sweep
from kvstore_server.keeping.keep_file import FILE
from tests.blocks import KIB, contents, eventually, figures, holds
from tests.client.cluster.nodes import copies, scattered, sees, start_nodes, target

KEYS, BLOCKS = scattered(60, "kept"), contents(60, KIB)


def kept_bytes(nodes):
    def ask(node):
        with Client(node.address) as client:
            return figures(client)["kept_bytes"]

    return sum(map(ask, nodes))


@pytest.fixture
def client(three, join):
    client = join(three, replicas=2)
    assert client.put(KEYS, BLOCKS).all()
    keep = client.keep(KEYS, 3600, name="manual")
    assert (keep.copies, keep.bytes, kept_bytes(three)) == (2, BLOCKS.nbytes, 2 * BLOCKS.nbytes)
    return client


def test_a_drain_hands_the_keep_over(three, client, command, join, monkeypatch):
    monkeypatch.setattr(draining, "_NOTICE_S", 0)  # no client is putting
    (before,) = client.keeps()
    assert command("drain", three[0].address, "-t", target(three)).status == 0
    for node in three:
        node.kill()
    for node in three[1:]:
        node.start()
    assert kept_bytes(three[1:]) == 2 * BLOCKS.nbytes
    (keep,) = eventually(lambda: [k for k in join(three[1:]).keeps() if k.copies == 2])
    assert keep.until == pytest.approx(before.until, abs=20)


@pytest.mark.parametrize("by", ["repair", "reads", "a put and a repair"])
def test_restored_copies_are_kept(three, client, command, by):
    three[0].kill()
    eventually(lambda: len(client._router.membership.topology(client.deadline()).nodes) == 2)
    assert client.keeps()[0].copies == 1
    if by == "reads":
        assert holds(client, KEYS, BLOCKS).all()
    else:
        assert by == "repair" or client.put(KEYS, BLOCKS).all()
        assert command("forget", three[0].address, "-t", target(three)).status == 0
        checked = command("repair", "--check", "-t", target(three[1:]))
        assert checked.status == 1 and "'manual' has under 2 kept copies" in checked.error
        assert command("repair", "-t", target(three[1:])).status == 0
        assert kept_bytes(three[1:]) == 2 * BLOCKS.nbytes
    eventually(lambda: client.keeps()[0].copies == 2)


def test_a_repair_does_not_undo_a_release(three, client, command, monkeypatch):
    assert (
        "Keeps take 120.0 KiB"
        in CliRunner().invoke(build_app(), ["status", "-t", target(three)]).stdout
    )
    monkeypatch.setattr(sweep.Sweep, "_restore", lambda *_: client.release("manual"))
    assert command("repair", "-t", target(three)).status == 0
    assert kept_bytes(three) == 0


def test_a_release_that_a_member_misses_says_so(three, client, command):
    three[0].kill()
    sees(client, three[1:])
    assert command("warm", "--list", "-t", target(three)).status == 1
    result = command("warm", "--release=manual", "-t", target(three))
    assert result.status == 1 and three[0].address in result.error
    assert "all of it" in command("warm", "--release=manual", "-t", three[1].address).error
    three[0].start()
    sees(client, three)
    assert client.release("manual") and kept_bytes(three) == 0


def test_a_keep_that_was_replaced_while_a_member_was_away_stays_replaced(three, client, command):
    three[0].kill()
    sees(client, three[1:])
    assert client.put(keys := scattered(10, "new"), BLOCKS[:10]).all()
    client.keep(keys, 3600, name="manual")
    three[0].start()
    sees(client, three)
    eventually(lambda: copies(three, KEYS).min() == 2)  # it no longer hides its blocks
    assert [keep.blocks for keep in client.keeps()] == [10]
    checked = command("repair", "--check", "-t", target(three))
    assert checked.status == 1 and "'manual' was replaced" in checked.error
    assert command("repair", "-t", target(three)).status == 0
    assert kept_bytes(three) == 2 * 10 * KIB


def test_a_clear_wins_and_leaves_no_trace_of_the_keep(three, client, command):
    assert command("clear", "--model=test", "-t", target(three)).status == 0
    assert not any(b"manual" in (node.drive / FILE).read_bytes() for node in three)
    assert not copies(three, KEYS).any() and client.keeps() == []


def test_one_nodes_refusal_undoes_the_keep_and_stops_a_drain(stack, join, command, monkeypatch):
    monkeypatch.setattr(draining, "_NOTICE_S", 0)
    nodes = start_nodes(stack, [[], ["--keep-quota=2KiB"]])
    client = join(nodes)
    assert client.put(KEYS, BLOCKS).all()
    with pytest.raises(KeepError, match=f"{nodes[1].address} cannot keep 'manual'.*quota"):
        client.keep(KEYS, 3600, name="manual")
    assert kept_bytes(nodes) == 0
    with pytest.raises(KeepError, match="under 2 copies"):
        join(nodes, replicas=2).keep(KEYS, 3600, name="manual")
    client.keep(KEYS[copies(nodes[:1], KEYS) > 0], 3600, name="manual")
    result = command("drain", nodes[0].address, "-t", target(nodes))
    assert result.status == 1 and "quota" in result.error
