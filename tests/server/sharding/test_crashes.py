"""A shard or its supervisor is killed, frozen or stopped."""

import signal
import time

import grpc
import numpy as np
import pytest

from kvstore import protocol
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client import Client
from tests.blocks import KIB, chain, contents, eventually, figures, holds
from tests.client.cluster.load import CONTENT, KEPT, Load
from tests.deadlines import ends_within
from tests.nodes import ForkedNode, shards_of
from tests.scraping import MetricsPort
from tests.server.raw import rpc
from tests.server.sharding.nodes import crash, has_ended, is_whole, kill_shard, shard_away

pytestmark = pytest.mark.long

BLOCKS = contents(40, 40 * KIB)


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    folder, metrics = tmp_path_factory.mktemp("crashes"), MetricsPort()
    flags = "--shards=2", "--ram=64MiB", "--headroom=1", metrics.flag
    drives = (f"--drive={folder}/drive{n}:64MiB" for n in range(4))
    with (log := folder / "log").open("wb") as file, ForkedNode(*flags, *drives, log=file) as node:
        node.metrics = metrics
        yield node
    assert "Traceback" not in log.read_text()


def stored(client, salt):
    assert client.put(keys := chain(len(BLOCKS), salt), BLOCKS).all() and client.flush()
    return keys


def counters(node):
    families = (each for each in node.metrics.scrape().families if each.type != "gauge")
    return {(s.name, *sorted(s.labels.items())): s.value for f in families for s in f.samples}


def test_a_shard_that_is_killed_under_load_is_soon_back(node, connect):
    with Load(client := connect(node)):
        for number in 0, 1:
            time.sleep(0.3)
            assert kill_shard(node, number) < 5
    assert all(holds(client, keys, CONTENT.make(keys)).all() for keys in KEPT)


def test_while_a_shard_is_away_the_others_serve_and_the_node_says_so(node, connect):
    clients = [connect(node, lane=lane, timeout=20) for lane in ("shm", "tcp", "grpc")]
    keys, gone = stored(clients[0], "away"), stored(clients[0], "deleted meanwhile")
    with clients[0].view(keys) as views:
        before = counters(node)
        with shard_away(node, 1):
            eventually(lambda: node.metrics.get("/readyz")[0] == 503)
            during, seen = counters(node), figures(clients[1])
            assert [drive["state"] for drive in seen["drives"]] == ["ok"] * 2 + ["failed"] * 2
            for number, client in enumerate(clients):
                assert holds(client, keys, BLOCKS).mean() == pytest.approx(0.5, abs=0.1)
                assert client.put(new := chain(len(BLOCKS), ("new", number)), BLOCKS).all()
                assert holds(client, new, BLOCKS).all() and not client.flush()
            assert not clients[1].delete(gone).any() and not any(clients[1].get(gone))
        assert list(map(bytes, views)) == list(map(bytes, BLOCKS))
    after = counters(node)
    for earlier, later in (before, during), (during, after):
        assert [name for name, value in earlier.items() if later.get(name, -1) < value] == []
    eventually(lambda: node.metrics.get("/readyz")[0] == 200)
    eventually(clients[1].flush)
    for client in clients:
        assert holds(client, keys, BLOCKS).all() and holds(client, new, BLOCKS).all()
        assert not client.contains(gone).any()


def test_a_crash_is_told_to_each_client_before_the_shard_can_be_back(node, connect):
    """Otherwise a flush could vouch for puts and deletes that went with it."""
    with grpc.insecure_channel(node.address) as channel:
        request = pb.HelloRequest(protocol=protocol.VERSION)
        next(attached := rpc(channel, protocol.ATTACH, "unary_stream")(request))
        shards_of(node)[0].kill()
        with ends_within(0.3):
            assert not list(attached)
    eventually(lambda: is_whole(connect(node)))


def test_flush_tells_of_lost_puts_once_and_deletes_stay(node, connect):
    clients = [connect(node, lane=lane, timeout=20) for lane in ("shm", "tcp", "grpc")]
    deleted = [stored(client, ("deleted", number)) for number, client in enumerate(clients)]
    for number, client in enumerate(clients):
        assert client.put(chain(len(BLOCKS), ("unflushed", number)), BLOCKS).all()
    for client, keys in zip(clients, deleted, strict=True):
        assert client.delete(keys).all()
    kill_shard(node, 0)
    for client, keys in zip(clients, deleted, strict=True):
        assert not any(client.get(keys))
        assert [client.flush(), client.flush()] == [False, True]


def test_a_clean_stop_does_not_vouch_for_a_delete_that_a_shard_had_lost(node, connect):
    keys = stored(client := connect(node, timeout=20), "lost delete")
    with grpc.insecure_channel(node.address) as channel:
        delete = rpc(channel, protocol.DELETE)
        request = pb.DeleteRequest(keys=bytes(keys), erasure_id=b"x" * protocol.ERASURE_ID_BYTES)
        assert all(delete(request).mask)
        kill_shard(node, 1)
        assert client.put(keys, BLOCKS).all()  # as if the shard had brought them back
        assert node.stop() == 0
        node.start()
        delete(request, wait_for_ready=True)  # as its client would, on hearing of the crash
    assert not client.contains(keys).any()


def test_a_frozen_shard_holds_no_call_past_its_time_and_is_replaced(node, connect):
    keys = stored(client := connect(node, timeout=0.5), "frozen")
    relayed, restarts = connect(node, lane="grpc", timeout=0.5), figures(client)["shard_restarts"]
    assert holds(relayed, keys, BLOCKS).all()
    (shard := shards_of(node)[1]).suspend()
    for each in client, relayed:
        with ends_within(0.5):
            assert not holds(each, keys, BLOCKS).all()
        with ends_within(0.5):
            assert not each.flush(0.5)
    with grpc.insecure_channel(node.address) as channel:
        assert not rpc(channel, protocol.FLUSH)(pb.FlushRequest(timeout_ms=100), timeout=3).synced
    assert figures(connect(node, timeout=5))["up"] and node.metrics.get("/readyz")[0] == 503
    eventually(lambda: has_ended(shard) and is_whole(connect(node), restarts + 1))
    assert holds(client, keys, BLOCKS).all()


def test_a_clean_stop_loses_nothing_and_a_prompt_then_loads_from_all_drives(node, connect):
    client, keys, blocks = connect(node, timeout=20), chain(256, "long"), contents(256, 64 * KIB)
    assert client.put(keys, blocks).all()
    shards = shards_of(node).values()
    for shard in shards:  # as a service manager signals the whole group
        shard.send_signal(signal.SIGTERM)
    assert node.stop() == 0 and all(map(has_ended, shards))
    node.start()
    assert client.flush()
    before = [drive["read_bytes"] for drive in figures(client)["drives"]]
    assert holds(client, keys, blocks).all()
    read = np.subtract([drive["read_bytes"] for drive in figures(client)["drives"]], before)
    assert read == pytest.approx(blocks.nbytes / 4, rel=0.25)


def test_a_stop_while_a_shard_is_away_is_no_clean_one(node, connect):
    client, old = connect(node, timeout=20), shards_of(node)[1]
    assert client.put(chain(len(BLOCKS), "unflushed at a stop"), BLOCKS).all()
    old.kill()
    eventually(lambda: shards_of(node).get(1, old) != old)
    shards = shards_of(node).values()
    assert node.stop() == 0 and all(map(has_ended, shards))
    node.start()
    assert [client.flush(), client.flush()] == [False, True]


def test_no_shard_outlives_its_supervisor(node, connect):
    keys = stored(client := connect(node, timeout=20), "supervisor")
    (frozen := shards_of(node)[0]).suspend()
    try:
        crash(node)
    finally:
        has_ended(frozen) or frozen.kill()
    node.start()
    assert holds(client, keys, BLOCKS).all()


def test_a_shard_without_drives_returns_empty_with_the_nodes_modes(start_node, command):
    node = start_node("--shards=2")
    with Client(node.address, timeout=20) as client:
        keys = stored(client, "ram")
        with shard_away(node, 0):
            assert client.delete(keys[:20]).any() and client.flush()
            assert command("mode", "test", "read-only", "-t", node.address).status == 0
        hit = holds(client, keys, BLOCKS)
        assert hit[20:].any() and not hit[20:].all() and not hit[:20].any()
        assert not client.put(keys[:20], BLOCKS[:20]).any()
