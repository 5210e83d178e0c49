"""Keys with a codec, through real nodes."""

import asyncio
import itertools
from dataclasses import replace
from time import monotonic

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings

from kvstore import Keys, Namespace, checksums
from kvstore_client import AsyncClient, Paged, shared_buffer
from tests.blocks import KIB, MIB, chain, coded_chain, contents, eventually, figures, floats, holds
from tests.paged import cache_plans, page_ids

_salts = itertools.count()


@pytest.fixture
def store(start_node, connect):
    return connect(start_node())


def test_the_codec_is_in_the_keys_only_if_there_is_one():
    plain = Namespace("meta-llama/Llama-3.1-8B", "bfloat16", 4, codec=None)
    keys = replace(plain, codec="lossless").keys(range(1, 10))
    assert plain.keys(range(1, 10))[0].hex() == "cb5c46282c1a6292f44a0f0f2a107fc6"
    assert keys[0].hex() == "3623f2f27efbed1f91e0e929a27b2526"
    parts = keys[1:], keys[[0]], keys[np.ones(2, bool)], keys + keys, chain(0) + keys
    assert {part.codec for part in parts} == {"lossless"}


def test_mistakes_are_named():
    with pytest.raises(ValueError, match=r"codec must be 'lossless'.*'zstd'"):
        Namespace("m", "bfloat16", 4, codec="zstd")
    with pytest.raises(ValueError, match="separate calls"):
        Keys.join([chain(1), coded_chain(1)])


@pytest.mark.parametrize(("count", "size"), [(1, 1), (1, 9001), (1, 5 * MIB), (300, 40 * KIB)])
def test_every_method_gives_the_bytes(start_node, connect, lane, count, size):
    store = connect(start_node(), lane=lane)
    keys, blocks = coded_chain(count + 1), floats(count + 1, size)
    assert store.put(keys[:-1], blocks[:-1], sent=(sent := np.zeros(count, bool))).all()
    assert sent.all()
    expected = [block.tobytes() for block in blocks[:-1]]

    assert store.match(keys) == count
    assert holds(store, keys, blocks).tolist() == [True] * count + [False]
    assert holds(store, keys[:1], blocks[:1]).all()
    assert store.get(keys) == [*expected, None]
    assert store.get(keys[:1]) == expected[:1]
    with store.view(keys[:-1]) as views:
        assert list(map(bytes, views)) == expected
        assert all(view.readonly for view in views)
    assert figures(store)["stored_bytes"] <= max(count * size / 1.43, 1)
    assert store.delete(keys).sum() == count


def in_shared_memory(blocks):
    (memory := shared_buffer(blocks.size).reshape(blocks.shape))[:] = blocks
    return memory


FORMS = {
    "a list": list,
    "pieces": lambda blocks: [[block[:7], block[7:]] for block in blocks],
    "strided pieces": lambda blocks: [[block[::2], block[1::2]] for block in blocks],
    "a strided array": lambda blocks: blocks.reshape(len(blocks), 2, -1).swapaxes(1, 2),
    "pages": lambda blocks: Paged(np.split(blocks, 4, axis=1), range(len(blocks))),
}


@pytest.mark.parametrize("size", [4 * KIB, 3 * MIB])
@pytest.mark.parametrize("form", FORMS)
def test_every_kind_of_buffer(store, form, size):
    keys, blocks = coded_chain(5), floats(5, size)
    blocks[1] = contents(1, size)
    assert store.put(keys, FORMS[form](blocks)).all()
    assert store.put(chain(5), FORMS[form](blocks)).all()
    assert store.get(keys) == store.get(chain(5))

    store.delete(keys[2:3])
    hit = store.get_into(keys, FORMS[form](out := np.zeros_like(blocks)))
    assert hit.tolist() == [True, True, False, True, True]
    assert np.array_equal(out[hit], blocks[hit])


@pytest.mark.parametrize("make", [floats, contents])
def test_a_put_from_shared_memory(store, make):
    keys, blocks = coded_chain(3), in_shared_memory(make(3, 3 * MIB))
    assert store.put(keys, blocks).all()
    assert holds(store, keys, blocks).all()


def test_any_paged_cache(store):
    @settings(max_examples=40, suppress_health_check=HealthCheck)
    @given(cache_plans(reversible=True), page_ids())
    def check(plan, ids):
        keys = coded_chain(len(ids), next(_salts))
        (_, source), (_, target) = plan.make(seed=1), plan.make(seed=2)
        assert store.put(keys, Paged(source, ids)).all()
        assert store.get_into(keys, Paged(target, range(len(ids)))).all()
        for ours, theirs in zip(source, target, strict=True):
            assert ours[list(ids)].tobytes() == theirs[: len(ids)].tobytes()

    check()


def test_the_async_client(start_node):
    async def run(address):
        async with AsyncClient(address) as store:
            assert (await store.put(keys, blocks)).all()
            assert await store.get(keys) == [block.tobytes() for block in blocks]

    keys, blocks = coded_chain(4), floats(4, 100 * KIB)
    asyncio.run(run(start_node().address))


def test_more_keys_than_one_request_takes(start_node, connect):
    store = connect(start_node(), timeout=30)
    keys, blocks = coded_chain(17_000), np.arange(17_000).repeat(16).reshape(17_000, -1)
    assert store.put(keys, blocks).all()
    assert holds(store, keys, blocks).all()


def test_a_buffer_of_another_size_misses_and_the_block_stays(store):
    keys, blocks = coded_chain(3), floats(3, 8 * KIB)
    store.put(keys, blocks)
    stored_size = len(store.get(keys.without_codec())[1])
    out = [bytearray(8 * KIB + 2), bytearray(stored_size), bytearray(8 * KIB)]
    assert store.get_into(keys, out).tolist() == [False, False, True]
    assert out[2] == blocks[2].tobytes()
    assert figures(store)["client"] == {"wrong_sizes": 2}
    assert store.contains(keys).all()


@pytest.mark.parametrize("method", ["get", "get_into"])
def test_a_block_that_cannot_be_decoded_misses_and_can_be_put_again(store, method):
    keys, blocks = coded_chain(3), floats(3, 8 * KIB)
    store.put(keys, blocks)
    stored = store.get(keys.without_codec())
    store.delete(keys[:2])
    flipped = stored[0][:100] + bytes([stored[0][100] ^ 1]) + stored[0][101:]
    store.put(keys[:2].without_codec(), [flipped, stored[1][:12]])

    hit = holds(store, keys, blocks) if method == "get_into" else store.get(keys)
    assert list(map(bool, hit)) == [False, False, True]
    assert figures(store)["client"] == {"corrupt": 2}
    store.put(keys, blocks)
    assert holds(store, keys, blocks).all()


def test_damage_is_not_blamed_on_the_buffer(store, monkeypatch):
    keys, blocks = coded_chain(1), floats(1, 8 * KIB)
    store.put(keys, blocks)

    def zeroed(sizes, move):
        move([memoryview(bytearray(sum(sizes)))])
        return (damaged := list(map(bytes, sizes))), checksums.hash_each(damaged)

    monkeypatch.setattr("kvstore_client.node.reads._as_bytes", zeroed)
    assert not holds(store, keys, blocks).any()
    assert figures(store)["client"] == {"corrupt": 1}


def test_held_blocks_are_not_encoded_again(store, monkeypatch):
    keys, blocks = coded_chain(4), floats(4, 64 * KIB)
    store.put(keys, blocks)
    monkeypatch.delattr("kvstore_client.buffers.codec.encode")
    assert store.put(keys, blocks).all()


def test_coding_stops_at_the_deadline(start_node, connect):
    store = connect(start_node("--ram=1GiB"), timeout=30)
    keys, blocks = coded_chain(200), np.broadcast_to(floats(1, 2 * MIB), (200, 2 * MIB))
    zeros, large = coded_chain(64, "zeros"), np.zeros(128 * MIB, np.uint8)
    store.put(zeros[:1], [large])
    store.put(zeros.without_codec(), store.get(zeros[:1].without_codec()) * len(zeros))

    began = monotonic()
    assert not store.put(keys, blocks, timeout=0.05).all()
    assert not store.get_into(zeros, [large] * len(zeros), timeout=0.05).all()
    assert monotonic() - began < 1


def test_a_late_put_copies_no_more_pages(start_node, connect):
    store = connect(start_node("--ram=1GiB"))
    pages = Paged([floats(1, 32 * KIB).copy() for _ in range(256)], [0] * 2000)
    store.put(coded_chain(1, "first"), pages[:1])

    began = monotonic()
    assert not store.put(coded_chain(len(pages)), pages, timeout=0.2).all()
    assert monotonic() - began < 0.7
    assert "timeouts" in figures(store)["client"]


def test_blocks_come_back_from_flash_after_a_restart(start_node, connect, drives):
    keys, blocks = coded_chain(20), floats(20, 300 * KIB)
    store = connect(node := start_node(*drives(2), "--shards=2"))
    assert store.put(keys, blocks).all() and store.flush()
    node.stop()
    assert holds(connect(start_node(*drives(2), "--shards=2")), keys, blocks).all()


def test_copies_are_made_of_the_stored_bytes(start_node, connect):
    first, second, near = (start_node(f"--node-id={name}") for name in "abc")
    keys, blocks, plain = coded_chain(8), floats(8, 64 * KIB), chain(8)
    connect(first).put(keys, blocks)
    connect(first).put(plain, blocks)
    stored = connect(first).get(keys.without_codec())

    store = connect(f"{first.address},{second.address}", replicas=2, near=near.address)
    for other in map(connect, (second, near)):
        eventually(
            lambda other=other: (
                holds(store, keys, blocks).all()
                and holds(store, plain, blocks).all()
                and other.contains(keys).all()
            )
        )
        assert other.get(keys.without_codec()) == stored
    first.kill()
    eventually(lambda: holds(store, keys, blocks).all())
