"""Admission and scheduling through a real node with slow drives."""

import math
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from kvstore import Namespace, protocol
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client import Client
from tests.blocks import KIB, MIB, chain, close_gate, contents, eventually, figures, holds
from tests.nodes import ForkedNode

SPACE = Namespace("chat", "uint8", 1)
BLOCKS = contents(64, 256 * KIB)


@pytest.fixture
def cold(start_node, connect, drives):
    """Starts a node, with these flags, whose one drive has BLOCKS under the keys `chain(64)`."""

    def start(*flags):
        node = start_node(*drives(1))
        assert connect(node).put(chain(64), BLOCKS).all() and node.stop() == 0
        return start_node(*drives(1), *flags)

    return start


def chat(user, blocks):
    return SPACE.keys([0, 0, *[user] * (blocks - 2)])  # two blocks of system prompt


def talk(client, user, blocks):
    keys = chat(user, blocks)
    held = client.match(keys)
    return client.put(keys[held:], contents(blocks - held, 100)).all()


@pytest.fixture(scope="module")
def overloaded(tmp_path_factory):
    """A node that has one conversation, and a hundred seconds' worth of demand on its link."""
    drive = f"--drive={tmp_path_factory.mktemp('drive')}:64MiB"
    with (
        ForkedNode("--ram=64MiB", "--link-speed=50kB/s", drive) as node,
        Client(node.address, lane="tcp") as client,
    ):
        assert talk(client, 1, 6) and talk(client, 2, 6)
        assert client.put(SPACE.named(["a", "b"]), [b"a", b"b"]).all()
        assert client.put(SPACE.named(map(str, range(64))), BLOCKS).all()
        close_gate(node, chat(1, 6))
        yield node


def test_without_headroom_new_conversations_are_refused_and_old_ones_grow(
    overloaded, connect, lane
):
    client, grown = connect(overloaded, lane=lane), 6 + ["shm", "tcp", "grpc"].index(lane) + 1
    assert not talk(client, 3, 6)
    assert client.put(chat(4, 6), contents(6, 100)).tolist() == [True] * 2 + [False] * 4
    assert talk(client, 1, grown)
    assert all(client.get(chat(1, grown)))
    stats = figures(client)
    assert stats["client"]["refused"] == 8 and stats["client"]["retry_after_s"] > 1
    assert stats["admission"]["refused_blocks"]["no_headroom"] >= 8
    assert stats["admission"]["budget_left"] < 0


def test_a_conversation_whose_last_block_was_partial_still_grows(overloaded, connect):
    keys = SPACE.keys([0, 0, 2, 2, 2, 9, 9])
    assert connect(overloaded).put(keys, contents(7, 100)).all()


@pytest.mark.parametrize("cached", [0, 1])
def test_named_keys_continue_by_what_any_client_matched(overloaded, connect, cached):
    client, keys = connect(overloaded), SPACE.named(["a", "b", f"c{cached}"])
    assert not client.put(keys[2:], [b"c"]).any()
    assert connect(overloaded).match(keys, cached=cached) == 2
    assert client.put(keys[2:], [b"c"]).all()


def test_another_model_keeps_its_share(overloaded, connect):
    assert connect(overloaded).put(chain(3), contents(3, 100)).all()


def test_a_plain_grpc_put_is_refused_with_a_hint(overloaded):
    keys = chat(7, 4)[3:]
    request = pb.PutRequest(
        keys=bytes(keys), lineage=keys.lineage.tobytes(), sizes=struct.pack("<I", 1), data=b"x"
    )
    with grpc.insecure_channel(overloaded.address) as channel:
        raw = channel.stream_unary(protocol.PUT.path)(iter([request.SerializeToString()]))
    reply = pb.PutReply.FromString(raw)
    assert reply.mask == b"\0" and reply.retry_ms > 1000


def test_a_slow_link_cuts_reads_over_it_alone(overloaded, connect):
    keys = SPACE.named(map(str, range(64)))
    assert connect(overloaded, lane="tcp").estimate(keys) == pytest.approx(16 * MIB / 50e3, rel=0.1)
    assert not connect(overloaded, lane="tcp").get_into(keys, BLOCKS.copy()).any()
    assert holds(connect(overloaded, lane="shm"), keys, BLOCKS).all()


def test_a_refused_prompt_is_stored_when_it_comes_again(start_node, connect):
    client = connect(start_node("--link-speed=1MB/s"), lane="tcp")
    assert client.put(chain(1), [b"read"]).all() and client.estimate(chain(1))  # as a reader does
    assert client.put(SPACE.named(["load"]), [bytes(6_600_000)]).all()
    eventually(lambda: figures(client)["admission"]["state"] == "closed")
    assert not talk(client, 1, 4)
    eventually(lambda: talk(client, 1, 4))


@pytest.mark.parametrize("limit", ["--drive-limit=200kB/s", "--link-speed=200kB/s"])
def test_a_bulk_load_is_admitted_while_nobody_reads(start_node, connect, drives, limit):
    client = connect(start_node(*drives(1), limit), lane="tcp")
    assert client.put(chain(64), BLOCKS).all()
    eventually(lambda: figures(client)["admission"]["budget_left"] < -1)
    assert figures(client)["admission"]["state"] == "open"
    assert client.put(chain(2, "next"), BLOCKS[:2]).all()


def test_a_bulk_load_gives_way_to_a_reader_of_flash(cold, connect):
    client = connect(cold("--drive-limit=200kB/s"), timeout=20)
    assert client.put(chain(64, "load"), BLOCKS).all()
    eventually(
        lambda: client.estimate(chain(1)) and figures(client)["admission"]["state"] == "closed"
    )
    assert not client.put(chain(2, "next"), BLOCKS[:2]).any()


def test_a_read_that_cannot_be_on_time_is_cut_to_its_leading_blocks(cold, connect, lane):
    client = connect(cold("--drive-limit=4MB/s"), lane=lane)
    assert client.estimate(chain(64)) == pytest.approx(16 * MIB / 4e6, rel=0.2)
    hit = client.get_into(chain(64), BLOCKS.copy(), timeout=1.5).tolist()
    assert hit == sorted(hit, reverse=True) and 8 <= sum(hit) <= 23
    stats = figures(client)
    assert stats["admission"]["refused_blocks"]["deadline"] == stats["client"]["cut"] >= 64 - 23
    assert stats["drives"][0]["read_bytes"] <= 23 * 256 * KIB


def test_ram_hits_and_short_reads_pass_a_long_read(cold, connect):
    node = cold("--drive-limit=5MB/s")
    client, keys = connect(node), chain(64)
    assert client.put(hot := chain(2, "hot"), BLOCKS[:2]).all()
    with ThreadPoolExecutor() as threads:
        # It takes over 3 s.
        long = threads.submit(holds, connect(node, timeout=20), keys[:63], BLOCKS[:63])
        eventually(lambda: figures(client)["admission"]["queued_reads"])
        assert holds(client, hot, BLOCKS[:2]).all() and holds(client, keys[63:], BLOCKS[63:]).all()
        assert not long.done()
        assert long.result().all()


def test_a_match_starts_the_load_and_only_what_ram_lacks_is_read(cold, connect):
    client, keys = connect(cold()), chain(64)
    assert holds(client, keys[:8], BLOCKS[:8]).all()
    assert client.match(keys) == 64
    eventually(lambda: figures(client)["ram_used_bytes"] == BLOCKS.nbytes)
    eventually(lambda: not figures(client)["admission"]["queued_reads"])
    assert holds(client, keys, BLOCKS).all()
    stats = figures(client)
    assert (stats["flash_hits"], stats["drives"][0]["read_bytes"]) == (8, BLOCKS.nbytes)


def test_a_match_leaves_on_flash_what_the_caller_has(cold, connect, lane):
    client, keys = connect(cold(), lane=lane), chain(64)
    assert client.match(keys + chain(1, "absent"), cached=48) == 64
    eventually(lambda: not figures(client)["admission"]["queued_reads"])
    eventually(lambda: figures(client)["drives"][0]["read_bytes"] == BLOCKS[48:].nbytes)
    assert client.estimate(keys[48:], copying=False) == 0 < client.estimate(keys[48:])
    assert client.estimate(keys, copying=False) > 0
    assert figures(client)["matched_blocks"] == 64
    with pytest.raises(ValueError, match="cached must be 0 or more"):
        client.match(keys, cached=-1)


def test_prefetches_wait_for_headroom(cold, connect):
    client = connect(node := cold("--link-speed=50kB/s"), lane="tcp")
    client.put(chain(1, "load"), [bytes(4 * MIB)])
    close_gate(node, chain(1, "load"))
    assert client.prefetch(chain(64)).all()
    time.sleep(0.3)
    stats = figures(client)
    assert stats["admission"]["queued_reads"] > 0 and stats["drives"][0]["read_bytes"] == 0


def test_the_drives_are_measured_before_any_traffic(start_node, connect, drives):
    stats = figures(connect(start_node(*drives(2))))
    first, second = (drive["bytes_per_s"] for drive in stats["drives"])
    assert first != second and min(first, second) > 1e6
    assert [resource["name"] for resource in stats["admission"]["resources"]] == ["flash"]


def test_a_store_that_is_down_would_take_for_ever(start_node, connect):
    client = connect(node := start_node())
    node.kill()
    assert client.estimate(chain(1)) == math.inf
