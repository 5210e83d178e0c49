"""Engines describe their caches, and real nodes count each one's bytes and hits."""

import gc
import json
import logging
import threading
import time

import numpy as np
import pytest

from kvstore import Namespace, caches
from kvstore_client import Client
from kvstore_client.engines.common import describe_cache
from tests.blocks import KIB, MIB, contents, eventually, figures, holds
from tests.client.cluster.conftest import command, join, stack  # noqa: F401
from tests.client.cluster.nodes import copies, start_nodes, target
from tests.nodes import frozen
from tests.server.sharding.nodes import kill_shard


def engine(client, block_size=16, model="model", **fields):
    """Describes a cache to a twin of the client. Returns that, and the cache's namespace."""
    space = Namespace(model, "bfloat16", block_size, layout=repr(fields))
    describe_cache(twin := client.forgiving(), space, {"block_size": block_size, **fields})
    return twin, space


def scattered(space, count):
    return space.named(map(str, range(count)))


def totals(*nodes):
    """Blocks, bytes and hits by block size, which is None for blocks with no description."""
    found = {}
    for cache in (cache for node in nodes for cache in node["caches"]):
        size = int(each[0]["fields"]["block_size"]) if (each := cache["descriptions"]) else None
        found[size] = np.add(
            found.get(size, 0), [cache[n] for n in ("blocks", "held_bytes", "hits")]
        )
    return {size: tuple(sums.tolist()) for size, sums in found.items()}


def descriptions(node):
    return [each for cache in node.get("caches", ()) for each in cache["descriptions"]]


def wait_until_described(client, count):
    eventually(lambda: all(len(descriptions(node)) == count for node in client.stats().values()))


def test_each_way_to_put_and_get_counts_for_its_cache(start_node, connect, lane):
    client = connect(start_node(), lane=lane)
    (small, small_space), (large, large_space) = engine(client, 16), engine(client, 32)
    wait_until_described(client, 2)
    keys, blocks = scattered(small_space, 40), contents(40, 100)
    untagged = scattered(Namespace("model", "uint8", 1), 40)
    for row in range(40):  # these are committed in groups, which mix the caches
        assert small.put(keys[row : row + 1], blocks[row : row + 1]).all()
        assert client.put(untagged[row : row + 1], [b"1234567"]).all()
        assert small.get(keys[row : row + 1]) == small.get(keys[row : row + 1]) != [None]
    assert holds(client, keys, blocks).all()  # a hit counts for the block, whoever reads it
    keys, blocks = scattered(large_space, 5), contents(5, MIB)
    assert large.put(keys[:4], blocks[:4]).all()
    assert holds(large, keys, blocks).sum() == 4 and holds(large, keys[:1], blocks[:1]).all()
    with large.view(keys[:2]) as views:
        assert None not in views
    large.delete(keys[:1])

    node = figures(client)
    assert totals(node) == {16: (40, 4000, 120), 32: (3, 3 * MIB, 7), None: (40, 280, 0)}
    assert [(m["name"], m["held_bytes"]) for m in node["models"]] == [("model", 3 * MIB + 4280)]


@pytest.mark.parametrize("kind", ["plain", "encrypted", "shards"])
def test_a_restart_keeps_the_descriptions_and_bytes(start_node, connect, drives, tmp_path, kind):
    (tmp_path / "key").write_text(bytes(range(32)).hex())
    flags = {"encrypted": [f"--encryption-key={tmp_path}/key"], "shards": ["--shards=2"]}
    node = start_node(*drives(2, "256MiB"), *flags.get(kind, []))  # smaller ones keep no names
    client, blocks = connect(node, lane="grpc"), contents(30, 40 * KIB)
    engines = [engine(client, 16), engine(client, 32)]
    for (twin, space), count in zip(engines, (10, 20), strict=True):
        assert twin.put(scattered(space, count), blocks[:count]).all()
    wait_until_described(client, 2)
    assert [each["in_use"] for each in descriptions(figures(client))] == [True, True]
    assert client.flush()
    client.close()
    node.stop()
    node.start()

    assert holds(client := connect(node), scattered(engines[0][1], 10), blocks[:10]).all()
    after = figures(client)
    assert totals(after) == {16: (10, 400 * KIB, 10), 32: (20, 800 * KIB, 0)}
    assert [each["in_use"] for each in descriptions(after)] == [False, False]
    assert [(m["name"], m["held_bytes"]) for m in after["models"]] == [("model", 1200 * KIB)]


def test_an_idle_engine_tells_a_node_that_starts_late_or_again(start_node, connect):
    node = start_node()
    node.stop()
    twin, _ = engine(connect(node))
    for _ in range(2):
        node.start()
        wait_until_described(connect(node), 1)
        node.kill()
    assert twin.cache_tag


def test_a_shard_that_dies_takes_its_bytes_and_leaves_its_hits(start_node, connect):
    client = connect(node := start_node("--shards=2"))
    twin, space = engine(client)
    keys, blocks = scattered(space, 60), contents(60, KIB)
    assert twin.put(keys, blocks).all() and holds(twin, keys, blocks).all()
    eventually(lambda: totals(figures(client)) == {16: (60, 60 * KIB, 60)})
    kill_shard(node, 1)
    after = figures(connect(node))
    assert 0 < (left := after["blocks"]) < 60
    assert totals(after) == {16: (left, left * KIB, 60)}
    assert [model["held_bytes"] for model in after["models"]] == [left * KIB]


def test_copies_keep_their_cache(stack, join, command):  # noqa: F811
    *nodes, near = start_nodes(
        stack, [["--node-id=a"], ["--node-id=b", "--ram=64MiB", "--shards=2"], []]
    )
    twin, space = engine(client := join(nodes, replicas=2))
    keys, blocks = scattered(space, 30), contents(30, KIB)
    assert twin.put(keys, blocks).all()
    for node in nodes:  # each gets its blocks back from the other
        node.kill()
        node.start()
        assert command("repair", "--target", target(nodes)).status == 0
        assert (copies(nodes, keys) == 2).all()
    wait_until_described(client, 1)
    assert {size: sums[:2] for size, sums in totals(*client.stats().values()).items()} == {
        16: (60, 60 * KIB)
    }

    reader, _ = engine(join(nodes, near))
    assert holds(reader, keys, blocks).all()
    eventually(lambda: totals(reader.stats()[near.address]) == {16: (30, 30 * KIB, 0)})


def test_a_tenant_sees_only_its_own_caches(start_node, connect, secrets):
    node = start_node(*secrets.tenants)
    first, second = connect(node, token=secrets.a), connect(node, token=secrets.b)
    engines = engine(first, 16), engine(second, 32)
    for (twin, _), size in zip(engines, (16, 32), strict=True):
        wait_until_described(twin, 1)
        assert totals(figures(twin)) == {size: (0, 0, 0)}


def test_a_full_node_refuses_a_description_and_still_counts_its_blocks(start_node, connect, caplog):
    node, padding = start_node(), {f"field {n}": "x" * 90 for n in range(60)}
    client = connect(node)
    engines = [engine(client, n + 1, **padding) for n in range(caches.MAX_DESCRIPTIONS)]
    wait_until_described(client, len(engines))
    assert all("further fields" in each["fields"] for each in descriptions(figures(client)))
    late, space = engine(connect(node), 1000)
    assert late.put(scattered(space, 1), [b"block"]).all()
    eventually(lambda: "will not describe this engine's cache" in caplog.text)
    assert totals(figures(client))[None] == (1, 5, 0)


def test_a_cache_is_logged_once_and_without_secrets(start_node, connect, caplog):
    client, space = (
        connect(start_node()),
        Namespace("once", "fp8", 16, revision="ab" * 32),
    )
    fields = {
        "rope": {"key": "hidden"},
        "source": "s3://user:hidden@bucket",
        "hf_token": "hidden",
        "unset": None,
        "text": "a\nhidden",
        "sizes": (1, 2),
    }
    with caplog.at_level(logging.INFO):
        assert describe_cache(client, space, fields) == describe_cache(client, space, fields) != 0
    (line,) = [message for message in caplog.messages if "'once'" in message]
    (stored,) = eventually(lambda: descriptions(figures(client)))
    shown = json.dumps(stored["fields"], sort_keys=True)
    assert line == f"kvstore: cache {stored['id']} of 'once': {shown}"
    assert sorted(stored["fields"]) == ["dtype", "rope", "sizes", "source", "text", "weights"]
    assert (stored["fields"]["weights"], stored["fields"]["sizes"]) == ("ab" * 6, "[1, 2]")
    assert "hidden" not in line


def test_describing_waits_for_no_node_and_its_thread_ends_with_the_client(start_node):
    node, before = start_node(), set(threading.enumerate())
    with frozen(node):
        began, client = time.monotonic(), Client(node.address, timeout=30)
        engine(client)
        assert time.monotonic() - began < 2
    del client
    gc.collect()
    eventually(lambda: set(threading.enumerate()) <= before)
