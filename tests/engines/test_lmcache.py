"""The plugin under LMCache's own L2 adapter, against a real node."""

import logging
import select
import signal
import time

import numpy as np
import pytest
from lmcache.v1.distributed.l2_adapters import native_plugin_l2_adapter

from kvstore import Namespace
from kvstore_client.engines import common, lmcache_labels
from kvstore_client.engines.lmcache import KVStorePlugin
from tests.blocks import figures, floats
from tests.client.test_caches import wait_until_described
from tests.engines.lmcache_tier import DESCRIPTION, SETTINGS, Tier, chunk_keys, plugin_config

CHUNK_BYTES = 100_000


def chunks(count):
    return np.random.default_rng(count).integers(0, 256, (count, CHUNK_BYTES), np.uint8)


@pytest.fixture
def tier():
    made = []
    yield (
        lambda node, **settings: (
            made.append(Tier(plugin_config(node.address, **settings))) or made[-1]
        )
    )
    for each in made:
        each.l2.close()


@pytest.fixture
def lmcache_log(caplog):
    """What reaches LMCache's own logger."""
    log = native_plugin_l2_adapter.logger
    with caplog.at_level(logging.DEBUG, log.name), pytest.MonkeyPatch.context() as patch:
        patch.setattr(log, "handlers", [caplog.handler])
        yield caplog


def test_by_default_only_chunks_with_a_label_are_shared(start_node, tier, lmcache_log):
    def labelled(path="org/model", served_name="a+b@v2", **fields):
        label = lmcache_labels.label(Namespace("model", "bfloat16", 1, **fields))
        return chunk_keys(
            1, model_name=lmcache_labels.model_text(path, served_name), cache_salt=label
        )

    node, plain = start_node(), chunk_keys(2)
    assert tier(node).store(plain[:1], chunks(1))
    l2 = tier(node, trust_settings=False)
    assert l2.lookup(plain[:1]) == l2.load(plain[:1], chunks(1)) == [False]
    assert not l2.store(plain[1:], chunks(1))
    assert lmcache_log.text.count("Give it KVStoreLMCacheConnector") == 1

    assert l2.store(labelled(), chunks(1))
    assert l2.lookup(labelled()) == tier(node).lookup(labelled()) == [True]
    assert l2.lookup(labelled(path="/models/c++")) == [True]
    assert l2.lookup(labelled(served_name="c+b@v2")) == [False]
    assert l2.lookup(labelled(revision="new")) == l2.lookup(labelled(lora="a")) == [False]
    assert l2.lookup(chunk_keys(1, cache_salt=labelled()[0].cache_salt)) == [False]


def test_each_chunk_of_a_batch_counts_for_its_engines_cache(start_node, tier, connect, lmcache_log):
    def labelled(count, **fields):
        label = lmcache_labels.label(Namespace("model", "bfloat16", 16, **fields))
        model = lmcache_labels.model_text("/path", "org/model")
        return chunk_keys(count, model_name=model, cache_salt=label)

    node, weights = start_node(), "ab" * 32
    first = labelled(1, revision=weights) + labelled(1, revision=weights, salt="s", lora="l")
    keys = first + labelled(3, revision="my/own" * 50, tp_size=2) + chunk_keys(4)
    l2, client = tier(node), connect(node)
    assert l2.store(keys, chunks(9)) and l2.load(first, chunks(2)) == [True, True]

    wait_until_described(client, 3)
    caches = sorted(figures(client)["caches"], key=lambda cache: cache["blocks"])
    assert [(c["model"], c["blocks"], c["hits"]) for c in caches] == [
        ("org/model", 2, 2),
        ("org/model", 3, 0),
        ("org/model", 4, 0),
    ]
    hashed, given, trusted = (cache["descriptions"][0]["fields"] for cache in caches)
    assert hashed["weights"] == weights[:12] and trusted["given engine"] == "vllm 1"
    assert {n for n in hashed if hashed[n] != given[n]} == {"weights", "tensor_parallel_size"}
    assert all(lmcache_log.text.count(c["descriptions"][0]["id"]) == 1 for c in caches[:2])


def test_another_server_finds_loads_and_deletes_chunks(start_node, tier, monkeypatch):
    monkeypatch.setattr(common, "CALL_BYTES", 2 * CHUNK_BYTES)
    node, data = start_node(), chunks(6)
    keys = chunk_keys(3) + chunk_keys(3, cache_salt="alice")
    assert tier(node).store(keys[:5], data[:5])

    reader, out = tier(node), np.zeros_like(data)
    assert reader.lookup(keys) == reader.load(keys, out) == [True] * 5 + [False]
    assert (out[:5] == data[:5]).all()
    reader.l2.delete(keys[1:2])
    assert reader.lookup(keys[:3]) == [True, False, True]


def test_with_the_codec_chunks_come_back_exact_and_take_less_room(start_node, tier, connect):
    label = lmcache_labels.label(Namespace("model", "bfloat16", 16))
    model = lmcache_labels.model_text("/path", "org/model")
    keys = chunk_keys(2, model_name=model, cache_salt=label) + chunk_keys(2)
    node, data, loaded = start_node(), floats(4, CHUNK_BYTES), chunks(4)
    assert tier(node, codec="lossless").store(keys, data)
    assert tier(node, codec="lossless").load(keys, loaded) == [True] * 4
    assert np.array_equal(loaded, data)
    assert tier(node).lookup(keys) == [False] * 4

    wait_until_described(client := connect(node), 2)
    assert 0 < figures(client)["stored_bytes"] < 0.8 * data.nbytes
    caches = figures(client)["caches"]
    assert [cache["descriptions"][0]["fields"]["codec"] for cache in caches] == ["lossless"] * 2


def test_chunks_of_another_identity_miss(start_node, tier):
    node = start_node()
    writer = tier(node)
    assert writer.store(chunk_keys(1), chunks(1))
    for change in {"revision": "r2"}, {"dtype": "float16"}, {"engine": "vllm 1 --quantization fp8"}:
        assert tier(node, **change).lookup(chunk_keys(1)) == [False], change
    for change in (
        {"model_name": "org/other"},
        {"kv_rank": 2 << 24},
        {"object_group_id": 1},
        {"cache_salt": "alice"},
    ):
        assert writer.lookup(chunk_keys(1, **change)) == [False], change
    assert writer.lookup(chunk_keys(1)) == [True]


def test_with_lora_only_salted_chunks_are_shared(start_node, tier):
    node, plain, salted = start_node(), chunk_keys(2), chunk_keys(1, cache_salt="adapter-1f3a")
    assert tier(node).store(plain[:1], chunks(1))
    with_lora = tier(node, lora="salted")
    assert with_lora.lookup(plain[:1]) == [False]
    assert not with_lora.store(plain[1:], chunks(1))
    assert with_lora.store(salted, chunks(1))
    assert with_lora.lookup(salted) == [True]


def test_tokens_and_tls_come_from_the_environment(secure_store, tier, lmcache_log):
    l2, keys, data = tier(secure_store, lane="tcp"), chunk_keys(2), chunks(2)
    assert l2.store(keys, data)
    with secure_store.refusing():
        assert not tier(secure_store).store(keys, data)
        assert l2.lookup(keys) == l2.load(keys, data.copy()) == [False, False]
    assert l2.load(keys, data.copy()) == [True, True]
    assert "refused the token" in lmcache_log.text
    assert secure_store.token not in lmcache_log.text


def test_a_clear_by_writer_takes_the_chunks_that_may_follow_that_writers(secure_store, tier):
    keys, others = chunk_keys(2), chunk_keys(1, model_name="another/model")
    assert tier(secure_store, writer="faulty").store(keys[:1], chunks(1))
    assert (sound := tier(secure_store, writer="sound")).store(keys[1:], chunks(1))
    assert sound.store(others, chunks(1))
    assert secure_store.as_admin("clear", "--writer", "faulty")["blocks"] == 2
    assert sound.lookup(keys[1:]) == [False] and sound.lookup(others) == [True]


def test_an_offline_engines_model_is_cleared_by_its_name_on_the_hub(secure_store, tier):
    keys = chunk_keys(2, model_name=f"/cache/hub/models--org--model/snapshots/{'0a' * 20}")
    assert tier(secure_store).store(keys, chunks(2))
    assert secure_store.as_admin("clear", "--model", "org/model")["blocks"] == 2


def test_a_dead_node_misses_and_hits_resume(start_node, tier):
    node, keys, data = start_node(), chunk_keys(2), chunks(2)
    node.kill()
    l2 = tier(node)
    assert not l2.store(keys, data)
    assert l2.lookup(keys) == l2.load(keys, data.copy()) == [False, False]
    node.start()
    assert l2.store(keys, data)
    assert l2.load(keys, data.copy()) == [True, True]


def test_batches_do_not_queue_behind_a_frozen_node(start_node):
    node, names, data = start_node(), ["model@0@0@00"], chunks(1)
    plugin = KVStorePlugin(target=node.address, timeout=0.5, **SETTINGS)
    node.process.send_signal(signal.SIGSTOP)
    started, outcomes = time.monotonic(), []
    batches = [plugin.submit_batch_set(names, [data[0].data]) for _ in range(100)]
    while len(outcomes) < len(batches):
        assert select.select([plugin.event_fd()], [], [], 30)[0]
        outcomes += plugin.drain_completions()
    assert time.monotonic() - started < 25  # one after another, they would take 50 s
    assert sorted(outcomes) == [(batch, False, "not stored", [False]) for batch in batches]
    plugin.close()


def test_a_batch_that_raises_still_completes(start_node):
    plugin = KVStorePlugin(target=start_node().address, **SETTINGS)
    batch = plugin.submit_batch_get(["model@0@0@00"], [memoryview(b"read-only")])
    assert select.select([plugin.event_fd()], [], [], 30)[0]
    [outcome] = plugin.drain_completions()
    plugin.close()
    assert outcome[:2] == (batch, False)
    assert "read-only" in outcome.error


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        *(({name: ""}, f"needs the text setting '{name}'") for name in DESCRIPTION),
        ({"trust_settings": "false"}, "must be true or false"),
        ({"lora": "yes"}, "'lora' must be 'none'"),
        ({"codec": "zstd", "trust_settings": False}, "codec must be 'lossless'"),
        ({"host": "x"}, "no setting 'host'"),
    ],
)
def test_bad_settings_are_refused(change, complaint):
    with pytest.raises(ValueError, match=complaint):
        KVStorePlugin(**SETTINGS | change)
