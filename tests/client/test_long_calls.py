"""However much work a call is given, it stops at its deadline.

Deadlines here run on this process's CPU time, so a busy host changes nothing.
"""

import asyncio
import contextlib
import gc
import time

import numpy as np
import pytest

from kvstore import Keys
from kvstore.keys import LINEAGE
from kvstore.protocol import MAX_KEYS
from kvstore_client import AsyncClient, Paged, async_client, deadline
from kvstore_client.node import reads
from kvstore_client.node.changes import MOST_LOGGED_KEYS
from tests.blocks import KIB, MIB, chain, contents, figures
from tests.client.cluster.nodes import sees, target
from tests.nodes import ForkedNode, frozen

TIMEOUT_S, SLACK_S = 0.01, 0.1
BLOCK_BYTES = 64 * MIB


def random_keys(count, seed):
    random, lineage = np.random.default_rng(seed), np.zeros(count, LINEAGE)
    lineage["route"] = random.integers(1 << 32, size=count)
    return Keys(random.integers(1 << 63, size=(count, 2), dtype=np.uint64), lineage)


@pytest.fixture(scope="module")
def nodes():
    with contextlib.ExitStack() as stack:
        flags = (["--ram=288MiB"], ["--ram=16MiB", "--node-id=a"], ["--ram=16MiB", "--node-id=b"])
        yield [stack.enter_context(ForkedNode(*each, "--headroom=1")) for each in flags]


@pytest.fixture(params=["one node", "cluster"])
def client(request, nodes, connect):
    if request.param == "one node":
        return connect(nodes[0], timeout=60)
    sees(client := connect(target(nodes[1:]), timeout=60), nodes[1:])
    return client


@pytest.fixture
def on_time(monkeypatch):
    """Makes a call with a short timeout, and returns its result."""

    def on_time(call, *args, **options):
        with monkeypatch.context() as patch:
            # The clock must not jump, or a probe that is under way would time out at once.
            offset_s = time.monotonic() - time.process_time()
            patch.setattr(deadline, "monotonic", lambda: time.process_time() + offset_s)
            gc.disable()  # a collection's time depends on what earlier tests left
            try:
                began = time.process_time()
                result = call(*args, timeout=TIMEOUT_S, **options)
                assert time.process_time() - began < TIMEOUT_S + SLACK_S
            finally:
                gc.enable()
        return result

    return on_time


def test_a_large_block_in_fine_pieces(nodes, connect, lane, on_time):
    client, memory = connect(nodes[0], lane=lane, timeout=60), np.zeros(BLOCK_BYTES, np.uint8)
    assert client.put(keys := chain(1, "large"), [memory]).all()
    transposed = memory.reshape(1, 16 * KIB, -1).swapaxes(1, 2)
    for blocks in transposed, list(transposed), Paged([transposed], [0]):
        assert not on_time(client.get_into, keys, blocks).any()
        assert not on_time(client.put, chain(1, "never stored"), blocks).any()


@pytest.mark.parametrize("count", [1, 2048])
def test_a_transposed_array_that_was_never_touched(nodes, connect, on_time, count):
    client, keys = connect(nodes[0], timeout=60), chain(count, f"{count} sparse")
    assert client.put(keys, blocks := contents(count, MIB // count)).all()
    # Even the first piece of this lies all over 1 GiB, which the kernel has yet to provide.
    rows = np.zeros((512, 2 * MIB), np.uint8)[:, :2048].T
    out = rows[None] if count == 1 else rows
    assert not on_time(client.get_into, keys, out).any() or np.array_equal(
        out.ravel(), blocks.ravel()
    )
    out = np.zeros((512, 64 * KIB), np.uint8)[:, :2048].T  # several bands
    assert client.get_into(keys, out[None] if count == 1 else out).all()
    assert np.array_equal(out.ravel(), blocks.ravel())


def test_a_long_list(nodes, connect, on_time):
    client, keys = connect(nodes[0], timeout=60), random_keys(400_000, 1)
    assert figures(client)["up"]
    flat, sent = [bytearray(8)] * len(keys), np.ones(len(keys), bool)
    assert not on_time(client.get_into, keys, flat).any()
    assert not on_time(client.put, keys, flat, sent=sent).any() and not sent.any()
    assert not on_time(client.get_into, keys[:2], [flat, flat]).any()
    assert figures(client)["client"] == {"timeouts": 3}


def test_a_million_keys(client, on_time):
    keys, blocks = random_keys(1 << 20, 2), np.zeros((1 << 20, 8), np.uint8)
    assert on_time(client.match, keys, held=(held := np.ones(len(keys), bool))) == 0
    assert not held.any() and not any(on_time(client.get, keys))
    for call, *args in [client.contains], [client.pin, 1], [client.get_into, blocks]:
        assert not on_time(call, keys, *args).any()
    stored = on_time(client.put, keys, blocks)
    assert not stored.all() and client.contains(keys[stored]).all()


def test_the_parts_of_a_long_call_give_one_answer(client):
    keys, blocks = random_keys(MAX_KEYS + 9, 3), contents(MAX_KEYS + 9, 16)
    held = np.arange(len(keys)) != (gap := MAX_KEYS + 3)
    assert client.put(keys, blocks, sent=(sent := ~held)).all() and sent.all()
    assert client.delete(keys[[gap]]).all()
    assert client.match(keys) == client.match(keys, held=(found := ~held)) == gap
    hit = client.get_into(keys, out := np.zeros_like(blocks))
    for mask in found, hit, client.contains(keys), client.prefetch(keys), client.pin(keys, 0):
        assert np.array_equal(mask, held)
    expected = [block.tobytes() if ok else None for block, ok in zip(blocks, held, strict=True)]
    with client.view(keys) as views:
        assert views == client.get(keys) == expected
    assert np.array_equal(out[held], blocks[held]) and client.estimate(keys) < np.inf
    assert np.array_equal(client.delete(keys), held)


def test_a_long_delete_reaches_every_key_or_fails_the_flush(nodes, connect):
    client, keys = connect(nodes[0], timeout=60), random_keys(MOST_LOGGED_KEYS + 100, 4)
    stored = np.r_[:200, len(keys) - 1]
    assert client.put(keys[stored], contents(len(stored), 1)).all()
    assert np.array_equal(client.delete(keys).nonzero()[0], stored) and client.flush()
    (over := client.deadline()).cancel()
    assert not client.delete(keys, timeout=over).any()
    assert not client.flush()


def test_a_get_keeps_the_blocks_that_came_in_time(nodes, connect, lane, monkeypatch):
    def receive_one_piece(*args):
        received = as_bytes(*args)
        ends.cancel()
        return received

    client, as_bytes = connect(nodes[0], lane=lane, timeout=60), reads._as_bytes
    assert client.put(keys := chain(2, "two"), blocks := contents(2, MIB)).all()
    monkeypatch.setattr(reads, "_as_bytes", receive_one_piece)
    first, second = client.get(keys, timeout=(ends := client.deadline()))
    assert first == blocks[0].tobytes() and second is None


def test_a_cancel_ends_an_async_call_that_waits_for_a_thread(nodes, monkeypatch):
    async def main():
        async with AsyncClient(nodes[0].address, timeout=600) as client:
            first, second = client.deadline(), client.deadline()
            calls = [asyncio.create_task(client.get(chain(1), timeout=t)) for t in (first, second)]
            await asyncio.sleep(0)
            second.cancel()
            try:
                assert await asyncio.wait_for(calls[1], 20) == [None] and not calls[0].done()
            finally:
                first.cancel()
                await calls[0]

    monkeypatch.setattr(async_client, "_THREADS", 1)
    with frozen(nodes[0]):
        asyncio.run(main())
