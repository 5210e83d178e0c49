"""The policy in a real node."""

import numpy as np
import pytest

from benchmarks.traffic import generate
from kvstore import Namespace
from kvstore_cli.simulator.simulation import keys_of, simulate
from kvstore_server.eviction.adaptive import Adaptive
from tests.blocks import figures

pytestmark = pytest.mark.long

SPACE = Namespace("m", "d", 1)
BLOCK = 4096


def serve(client, keys, size=BLOCK):
    held = client.match(keys)
    blocks = np.zeros((len(keys), size), np.uint8)
    hits = int(client.get_into(keys[:held], blocks[:held]).cumprod().sum())
    assert client.put(keys[hits:], blocks[hits:]).all()
    return hits


def test_a_node_hits_as_its_simulation_does(start_node, connect):
    requests = keys_of(generate("documents", 800))
    client = connect(start_node("--ram", 512 * BLOCK))
    hits = 0
    for number, keys in enumerate(requests):
        hits += serve(client, keys)
        assert client.contains(requests[max(number - 3, 0)]).all()
    assert hits == pytest.approx(simulate(Adaptive, requests, 512).hits.sum(), rel=0.03)
    assert figures(client)["orphaned_share"] < 0.02


def test_both_tiers_beat_lru(start_node, connect, tmp_path):
    requests = keys_of(generate("documents", 1000))
    results = []
    for policy in "adaptive", "lru":
        flags = "--ram=1MiB", f"--drive={tmp_path}/{policy}:4MiB", f"--eviction={policy}"
        client = connect(start_node(*flags))
        hits = sum(serve(client, keys) for keys in requests)
        results.append(np.array([hits, figures(client)["ram_hits"]]))
    assert (results[0] > 1.05 * results[1]).all()


def test_blocks_of_mixed_sizes_beat_lru_in_bytes(start_node, connect):
    requests = keys_of(generate("documents", 1000))
    sizes = [BLOCK * 8 if keys[1][0] % 4 == 0 else 512 for keys in requests]
    results = []
    for policy in "adaptive", "lru":
        client = connect(start_node("--ram=4MiB", f"--eviction={policy}"))
        pairs = zip(requests, sizes, strict=True)
        results.append(sum(size * serve(client, keys[1:], size) for keys, size in pairs))
    assert results[0] > 1.05 * results[1]


def test_prefetched_blocks_wait_in_ram_for_their_read(start_node, connect, drives):
    client = connect(start_node("--ram=1MiB", *drives(1)))
    serve(client, cold := SPACE.keys([0] * 16))
    for number in range(1, 40):
        serve(client, SPACE.keys([number] * 16))
    assert client.prefetch(cold).all()
    for number in range(40, 60):  # more than RAM holds
        serve(client, SPACE.keys([number] * 16))
    assert serve(client, cold) == figures(client)["ram_hits"] == 16


def test_stats_report_the_share_of_orphaned_bytes(start_node, connect):
    client = connect(start_node())
    serve(client, keys := SPACE.keys(range(11)))
    assert figures(client)["orphaned_share"] == 0
    client.delete(keys[6:7])
    assert figures(client)["orphaned_share"] == pytest.approx(0.4)
