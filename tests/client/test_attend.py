"""`attend` on real nodes: alone, with shards, and in a cluster."""

import asyncio
import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import grpc
import numpy as np
import pytest

from kvstore import Namespace, protocol
from kvstore.attention import ITEM_BYTES, Attention
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client import AsyncClient, BlockShape, Client
from kvstore_client.node.dialer import LANES
from kvstore_client.routing import attending
from tests.attention import SHAPE, assert_attends, kv_blocks, some_queries
from tests.blocks import chain, figures
from tests.client.cluster.nodes import holders, scattered, sees, start_nodes, target
from tests.deadlines import ends_within
from tests.nodes import ForkedNode, frozen
from tests.server.raw import rpc

QUERIES = some_queries()
LARGE = BlockShape("float32", kv_heads=1, block_tokens=1024, head_dim=32)  # 256 KiB
HEAVY = some_queries(1, 4096, LARGE)  # with a block of that, half a billion operations


@pytest.fixture(scope="module", params=[1, 2], ids=["whole", "shards"])
def node(request):
    with ForkedNode("--ram=128MiB", f"--shards={request.param}") as node:
        yield node


@pytest.fixture
def stored(request):
    """Puts blocks under keys of this test's own. Gives the keys and the blocks' numbers."""

    def put(client, count, shape=SHAPE, make_keys=chain):
        keys, (blocks, numbers) = make_keys(count, request.node.name), kv_blocks(count, shape)
        assert client.put(keys, blocks, timeout=20).all()
        return keys, numbers

    return put


@pytest.fixture
def three():
    with contextlib.ExitStack() as stack:
        yield start_nodes(stack, [[], [], ["--shards=2"]])


@pytest.mark.parametrize(("lane", "dtype"), [*zip(LANES, ITEM_BYTES, strict=True)])
def test_attention_covers_all_the_blocks_or_misses(node, connect, stored, lane, dtype):
    client, shape = connect(node, lane=lane, timeout=20), replace(SHAPE, dtype=dtype)
    keys, numbers = stored(client, 1200, shape)  # for several threads
    assert_attends(client.attend(keys, QUERIES, shape), numbers, QUERIES)
    rows = [5, 3, 3]
    assert_attends(client.attend(keys[rows], QUERIES, shape, scale=2), numbers[rows], QUERIES, 2)
    nothing = client.attend(keys[:0], QUERIES, shape)
    assert not nothing.output.any() and (nothing.log_sum_exp == -np.inf).all()
    client.delete(keys[700:701])
    assert client.attend(keys, QUERIES, shape) is None
    halves = [client.attend(part, QUERIES, shape) for part in (keys[701:], keys[:700])]
    assert_attends(Attention.merge(halves), np.delete(numbers, 700, axis=0), QUERIES)


def test_the_most_queries_and_more_keys_than_a_request_takes(node, connect, stored, lane):
    client, shape = connect(node, lane=lane, timeout=20), BlockShape("float32", 1, 1, 32)
    keys, numbers = stored(client, 1, shape)
    found = client.attend(keys[[0, 0, 0]], HEAVY, shape)
    assert_attends(found, numbers.repeat(3, axis=0), HEAVY)
    many, few = np.zeros(protocol.MAX_KEYS + 1, int), QUERIES[:1, :1]
    assert_attends(client.attend(keys[many], few, shape), numbers[many], few)


def test_the_async_client(node, connect, stored):
    keys, numbers = stored(connect(node), 5)

    async def attend():
        async with AsyncClient(node.address, timeout=20) as client:
            return await client.attend(keys, QUERIES, SHAPE, scale=0.5)

    assert_attends(asyncio.run(attend()), numbers, QUERIES, 0.5)


def test_the_callers_mistakes_are_named(node, connect, stored, lane):
    keys, _ = stored(client := connect(node, lane=lane, timeout=20), 4)
    for queries, shape, message in [
        (QUERIES[0], SHAPE, r"must be \[heads, tokens, 32\]"),
        (QUERIES[:3], SHAPE, "a multiple of 2 heads"),
        (QUERIES[:, :0], SHAPE, "1 or more"),
        (QUERIES.astype(int), SHAPE, "floating-point"),
        (QUERIES * np.nan, SHAPE, "finite"),
        (some_queries(4, 1025), SHAPE, "4100 queries .* past the limit of 4096"),
        (QUERIES, (2, 16, 32), "must be a BlockShape"),
        (QUERIES, replace(SHAPE, block_tokens=8), "has 4096 bytes, but its shape calls for 2048"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            client.attend(keys, queries, shape)
    coded = Namespace("m", "bfloat16", 1, codec="lossless").keys(range(4))
    with pytest.raises(ValueError, match="use keys without a codec"):
        client.attend(coded, QUERIES, SHAPE)
    assert not figures(client)["client"]


def test_a_plain_grpc_program(node, connect, stored):
    keys, numbers = stored(connect(node), 6)
    sound = {"keys": bytes(keys), "queries": QUERIES.tobytes(), **vars(SHAPE)}
    with grpc.insecure_channel(node.address) as channel:

        def attend(**changes):
            return rpc(channel, protocol.ATTEND)(pb.AttendRequest(**sound | changes))

        assert_attends(Attention.from_reply(attend(), QUERIES), numbers, QUERIES, 1)
        assert attend(keys=keys[0] + bytes(16)) == pb.AttendReply(missing=b"\0\1")
        assert "calls for 8192" in attend(dtype="float32").refusal
        for changes, message in [
            ({"dtype": "float8_e4m3fn"}, "reads only bfloat16, float16, float32"),
            ({"kv_heads": 0}, "kv_heads must be 1 or more"),
            ({"block_tokens": 1025}, "past the limit"),
            ({"head_dim": 2**32 - 1}, "past the limit"),
            ({"queries": b""}, "same count of queries"),
            ({"queries": bytes(4 * 32 * 3)}, "same count of queries"),
            ({"queries": bytes(7)}, "not a multiple of 4"),
            ({"queries": bytes(4 * 32 * 4098)}, "past the limit of 4096"),
            ({"queries": (QUERIES * np.inf).tobytes()}, "finite"),
        ]:
            with pytest.raises(grpc.RpcError, match=message) as failure:
                attend(**changes)
            assert failure.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_a_scan_that_cannot_end_in_time_is_refused_at_once(node, connect, stored):
    keys, _ = stored(client := connect(node, timeout=5), 2, LARGE)
    with ends_within(0.5):
        assert client.attend(keys[np.arange(16_000) % 2], HEAVY, LARGE) is None
    after = figures(client)
    assert after["client"] == {"cut": 16_000}
    assert after["admission"]["refused_blocks"]["deadline"] == 16_000


def test_a_slow_first_scan_does_not_get_quick_ones_refused(start_node, connect, stored):
    client, narrow = connect(start_node(), timeout=20), BlockShape("float32", 1, 1024, 1)
    keys, _ = stored(client, 2, narrow)
    assert client.attend(keys, some_queries(1, 4096, narrow), narrow)  # nearly all exponentials
    keys, _ = stored(client, 2, LARGE, scattered)
    client.attend(keys[np.arange(8000) % 2], QUERIES[:1, :1], LARGE, timeout=1)
    assert figures(client)["ram_hits"] > 2  # it began, though a busy host may not end it


@pytest.mark.long
def test_the_node_answers_others_during_a_scan_and_has_no_torch(start_node, connect, stored):
    keys, _ = stored(client := connect(node := start_node(), timeout=60), 30, LARGE)
    answered = 0
    with ThreadPoolExecutor() as threads:
        scanning = threads.submit(client.attend, keys, HEAVY, LARGE)
        while not scanning.done():
            answered += 0 < figures(client)["ram_hits"] < len(keys)
    assert scanning.result() and answered > 1
    assert "torch" not in Path(f"/proc/{node.process.pid}/maps").read_text()


@pytest.mark.long
def test_calls_that_are_cut_off_end_on_time_and_hold_nothing(start_node, connect, stored, lane):
    client = connect(start_node("--ram=16MiB"), lane=lane)
    keys, _ = stored(client, 40, LARGE)
    with ThreadPoolExecutor(8) as threads:
        deadline = client.deadline(4)
        calls = [threads.submit(client.attend, keys, HEAVY, LARGE, timeout=deadline) for _ in "abc"]
        time.sleep(0.1)
        with ends_within(0.1):
            deadline.cancel()
            assert None in [call.result() for call in calls]
    whole = np.zeros((1, 15 << 20), np.uint8)  # it fits only once every other block can go
    assert client.put(chain(1, "whole"), whole, timeout=20).all()


def test_blocks_come_from_flash_and_may_outgrow_the_ram(start_node, connect, stored, drives):
    client = connect(start_node("--ram=4MiB", *drives(2, "32MiB")), timeout=20)
    keys, numbers = stored(client, 48, LARGE)
    assert client.flush()
    assert_attends(client.attend(keys, QUERIES, LARGE), numbers, QUERIES)
    after = figures(client)
    assert after["flash_hits"] >= 32 and after["read_bytes"] == 48 * LARGE.block_bytes


def damage(node, drive, block):
    assert node.stop() == 0
    with open(data := drive / "kvstore.data", "r+b") as file:
        file.seek(data.read_bytes().index(block.tobytes()))
        file.write(bytes([block.tobytes()[0] ^ 1]))
    node.start()


def test_a_damaged_block_is_never_used(start_node, connect, stored, drives, tmp_path):
    node = start_node(*drives(1, "8MiB"))
    keys, numbers = stored(connect(node), 5, LARGE)
    damage(node, tmp_path / "drive0", numbers[3])
    client = connect(node, timeout=20)
    assert client.attend(keys, QUERIES, LARGE) is None
    assert figures(client)["corrupt_blocks"] == 1
    assert client.contains(keys).tolist() == [True, True, True, False, True]
    assert client.put(keys, numbers).all()
    assert_attends(client.attend(keys, QUERIES, LARGE), numbers, QUERIES)


def test_a_tenant_scans_only_its_own_blocks_within_its_quota(start_node, connect, stored, tmp_path):
    text = '[tenants.slow]\ntoken = "s"\nbandwidth = "10MB/s"\n[tenants.free]\ntoken = "f"'
    (file := tmp_path / "tenants.toml").write_text(text)
    file.chmod(0o600)
    node = start_node(f"--tenants={file}")
    slow, free = connect(node, token="s", timeout=20), connect(node, token="f", timeout=20)
    keys, numbers = stored(slow, 12, LARGE)
    assert free.attend(keys, QUERIES, LARGE) is None
    assert slow.attend(keys, QUERIES, LARGE, timeout=0.2) is None
    began = time.monotonic()
    assert_attends(slow.attend(keys, QUERIES, LARGE), numbers, QUERIES)
    assert time.monotonic() - began > 0.25


@pytest.mark.long
def test_a_cluster_scans_each_block_once_while_it_has_a_copy(three, stored, lane):
    with Client(target(three), replicas=2, lane=lane, timeout=20) as client:
        sees(client, three)
        keys, numbers = stored(client, 90, make_keys=scattered)
        assert_attends(client.attend(keys, QUERIES, SHAPE), numbers, QUERIES)
        hits = [node["ram_hits"] for node in client.stats().values()]
        assert sum(hits) == 90 and all(hits)
        three[0].kill()
        assert_attends(client.attend(keys, QUERIES, SHAPE), numbers, QUERIES)
        three[1].kill()
        assert client.attend(keys, QUERIES, SHAPE) is None


@pytest.mark.parametrize(
    "fault",
    ["loses a block", *(pytest.param(f, marks=pytest.mark.long) for f in ("dies", "freezes"))],
)
def test_other_copies_stand_in_for_a_node_that_fails_after_the_lookup(
    three, connect, stored, monkeypatch, fault
):
    sees(client := connect(target(three), replicas=2, timeout=20), three)
    keys, numbers = stored(client, 90, make_keys=scattered)
    its, ask_all = keys[holders(three[:1], keys)[0]], attending.ask_all
    with contextlib.ExitStack() as stack:
        faults = {
            "loses a block": lambda: connect(three[0]).delete(its[::2]),
            "dies": three[0].kill,
            "freezes": lambda: stack.enter_context(frozen(three[0])),
        }

        def fail_and_ask(*arguments):
            faults.pop(fault, list)()
            return ask_all(*arguments)

        monkeypatch.setattr(attending, "ask_all", fail_and_ask)
        assert_attends(client.attend(keys, QUERIES, SHAPE), numbers, QUERIES)
    assert fault not in faults


def test_a_frozen_node_is_a_miss_by_the_deadline(start_node, connect, stored):
    node = start_node()
    for lane in LANES:
        keys, _ = stored(client := connect(node, lane=lane), 3)
        with frozen(node), ends_within(0.2):
            assert client.attend(keys, QUERIES, SHAPE, timeout=0.2) is None
