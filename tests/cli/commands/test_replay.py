import json

import numpy as np
import pytest

from kvstore import Namespace
from kvstore.keys import fingerprints
from kvstore_cli import store
from kvstore_cli.commands.replay import play
from kvstore_cli.errors import CommandError
from kvstore_cli.traffic import engine
from kvstore_cli.traffic.content import Content
from kvstore_cli.traffic.trace import read_trace

SPACE = Namespace("model", "uint8", 1)
SHORT = [[0, 1, 2], [0, 1, 3, 4], [], [5], [0, 1, 2, 6]]  # 5 of its 12 blocks come again


def chats(count, turns, new_blocks):
    """Each chat comes back after all the others, a little longer."""
    return [
        [1000 * chat + block for block in range(new_blocks * (turn + 1))]
        for turn in range(turns)
        for chat in range(count)
    ]


def test_by_default_it_runs_through_ram_and_two_drives(kvstore, write_trace):
    trace = write_trace(chats(count=20, turns=3, new_blocks=10))
    report = kvstore.report("replay", trace, "--ram=2MiB", "--drive-size=16MiB")
    assert (report["requests"], report["blocks"], report["distinct_blocks"]) == (60, 1200, 600)
    assert report["prefix_hit_rate"] == report["unlimited_hit_rate"] == 0.5
    assert (report["drives"], report["capacity_blocks"]) == (2, 2048)
    assert report["capacity_share"] == 2048 / 600
    ram, flash = (report["tiers"][tier]["hit_blocks"] for tier in ("ram", "flash"))
    assert ram + flash == 600 and flash > 0
    get = report["operations"]["get"]
    assert (get["calls"], get["bytes"]) == (40, 600 * 16384)
    assert 0 < get["p50_s"] <= get["p99_s"] <= get["max_s"]
    assert report["wrong_blocks"] == 0
    assert not kvstore.leftovers()


def test_a_store_that_is_too_small_loses_hits(invoke, write_trace):
    trace = write_trace(chats(count=20, turns=3, new_blocks=10))
    report = json.loads(invoke("replay", trace, "--ram=1MiB", "--drives=0", "--json").stdout)
    assert report["capacity_blocks"] == 64
    assert report["hit_blocks"] <= 2 * 64  # the most that can last into each later turn
    assert report["tiers"]["flash"]["hit_blocks"] == 0


def test_replays_leave_a_node_as_it_was_and_do_not_help_each_other(
    invoke, write_trace, start_node, connect, monkeypatch
):
    node = start_node()
    client, mine = connect(node), SPACE.keys(range(3))
    client.put(mine, [b"a", b"b", b"c"])
    command = "replay", write_trace(SHORT), "--target", node.address, "--block-size=1001"

    text = invoke(*command).stdout
    assert "41.7% (41.7% with unlimited room)" in text and "5 blocks read, 0 wrong" in text
    assert client.stats()[node.address]["blocks"] == 3
    assert client.get(mine) == [b"a", b"b", b"c"]

    monkeypatch.setattr(type(client), "delete", lambda *_: None)  # as if the first was killed
    for _ in range(2):
        assert json.loads(invoke(*command, "--json").stdout)["hit_blocks"] == 5
    assert json.loads(invoke(*command, "--json", "--limit=2").stdout)["hit_blocks"] == 2


def test_a_wrong_byte_fails_the_command(invoke, write_trace, start_node, connect, monkeypatch):
    node, first = start_node(), SPACE.keys([0])
    block = Content(512).make(first)
    block[0, -1] ^= 1
    connect(node).put(first, block)
    monkeypatch.setattr(store, "fresh_namespace", lambda _: SPACE)
    result = invoke("replay", write_trace(SHORT), "-t", node.address, "--block-size=512", "--json")
    assert json.loads(result.stdout)["wrong_blocks"] == 3
    assert isinstance(result.exception, CommandError) and "wrong bytes" in str(result.exception)


def test_only_an_unbroken_leading_run_counts(start_node, monkeypatch):
    monkeypatch.setattr(engine, "_WINDOW_BYTES", 3 * 64)
    worker, keys = engine.StandInEngine(start_node().address, 64), SPACE.keys(range(10))
    with worker.client as client:
        assert [worker.serve(keys).hits for _ in range(2)] == [0, 10]
        client.delete(keys[7:8])
        assert worker.serve(keys).hits == 7
        client.delete(keys[4:5])
        monkeypatch.setattr(client, "match", len)  # as if it was evicted after the lookup
        outcome = worker.serve(keys)
        assert (outcome.hits, outcome.wrong) == (4, 0)
        assert client.contains(keys).all()


def test_keys_keep_their_parents(write_trace):
    first, second, *_ = play(read_trace(write_trace(SHORT)), lambda keys: keys)
    assert first[:2] == second[:2] and first[2] != second[2]
    assert np.array_equal(second.lineage["parent"][1:], fingerprints(second.digests[:-1]))
    assert second.lineage["depth"].tolist() == [0, 1, 2, 3]


def test_it_stops_when_the_node_dies(invoke, write_trace, start_node, monkeypatch):
    node, serve, served = start_node(), engine.StandInEngine.serve, []

    def kill_and_serve(self, keys):
        node.kill()
        served.append(keys)
        return serve(self, keys)

    monkeypatch.setattr(engine.StandInEngine, "serve", kill_and_serve)
    result = invoke("replay", write_trace(SHORT), "--target", node.address)
    assert f"no node answers at {node.address}" in str(result.exception)
    assert len(served) == 1


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--ram=64"], "'64' is not between 1.0 MiB"),
        (["--block-size=big"], "'big' is not a size"),
        (["--target=nonsense"], "is not HOST:PORT"),
        (["--target=nonsense", "--drives=1"], "--drives is for a throwaway node"),
        (["--drives=0", "--ram=1MiB", "--block-size=2MiB"], "lower --block-size"),
    ],
)
def test_bad_flags_name_the_cause(invoke, write_trace, flags, cause):
    result = invoke("replay", write_trace(SHORT), *flags)
    assert result.exit_code and cause in result.stderr + str(result.exception)


def test_a_node_that_cannot_start_is_one_line(kvstore, write_trace):
    line = kvstore.refusal("replay", write_trace(SHORT), "--ram=100TiB")
    assert "did not start: --ram is 100.0 TiB" in line
    assert not kvstore.leftovers()
