import itertools

import pytest

from kvstore import Namespace
from kvstore_cli.commands.bench import Case, _result
from kvstore_cli.traffic.bench_client import BenchClient, Timing

pytestmark = pytest.mark.long

SPACE = Namespace("model", "uint8", 1)


def test_it_measures_every_case_and_leaves_the_node_as_it_was(kvstore, start_node, connect):
    node = start_node("--ram", "8MiB")
    client, mine = connect(node), SPACE.keys([1])
    client.put(mine, [b"mine"])
    flags = "--sizes=100B,1MiB", "--concurrency=1,2", "--seconds=0"
    report = kvstore.report("bench", *flags, KVSTORE_TARGET=node.address)

    cases = {(r["operation"], r["block_bytes"], r["lane"], r["clients"]) for r in report["results"]}
    work = [*itertools.product(["get", "put"], [100, 1 << 20]), ("match", None)]
    assert cases == {(*w, lane, n) for w in work for lane in ("shm", "tcp", "grpc") for n in (1, 2)}
    for result in report["results"]:
        assert result["blocks_per_s"] > 0 and 0 < result["p50_s"] <= result["p99_s"]
    assert (report["wrong_blocks"], report["problems"]) == (0, {})

    stats = client.stats()[node.address]
    assert stats["blocks"] == 1 and client.get(mine) == [b"mine"]
    # One warm-up round and one timed round: each put that was timed really stored its blocks.
    timed = sum(r["calls"] * r["batch"] for r in report["results"] if r["operation"] == "put")
    assert stats["ram_hits"] == 2 * timed < stats["stored_blocks"]
    assert not kvstore.leftovers()


def test_without_a_target_it_uses_a_throwaway_node(invoke):
    result = invoke("bench", "--sizes=512", "--lanes=tcp", "--concurrency=1", "--seconds=0")
    assert result.exit_code == 0
    assert "throwaway" in result.stdout and "0 blocks wrong" in result.stdout


def test_throughput_counts_hits_from_the_first_start_to_the_last_end():
    rounds = [[Timing([0, 1, 2], 20, 20), Timing([1, 3, 4], 12, 20)]]
    result = _result("get", "tcp", Case(("get",), 1000, 10, 2), rounds)
    assert (result["bytes_per_s"], result["missed_blocks"]) == (32 * 1000 / 4, 8)
    assert (result["calls"], result["p50_s"], result["max_s"]) == (4, 1, 2)


def test_a_client_finds_wrong_bytes(start_node, connect):
    node, keys = start_node(), SPACE.keys(range(4))
    connect(node).put(keys[:1], [bytes(64)])
    client = BenchClient(node.address)
    client.prepare("tcp", [keys], 64)
    for wrong in 1, 0:
        client.put()
        client.get()
        assert client.end_round() == wrong


def test_a_batch_that_the_store_cannot_hold_is_refused(invoke, start_node):
    result = invoke("bench", "-t", start_node().address, "--sizes=2MiB", "--batch=64")
    assert "lower --concurrency, --batch or --sizes" in str(result.exception)


@pytest.mark.parametrize("flag", ["--sizes=1,x", "--sizes=1GiB", "--lanes=udp", "--concurrency=0"])
def test_a_bad_flag_is_named(invoke, flag):
    result = invoke("bench", flag)
    assert result.exit_code == 2 and f"Invalid value for '{flag.split('=')[0]}'" in result.stderr
