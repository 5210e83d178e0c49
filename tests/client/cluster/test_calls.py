"""A healthy cluster."""

import asyncio
import gc
import json
import os
import re
import socket
import weakref

import numpy as np
import pytest
from typer.testing import CliRunner

from kvstore import Keys, Namespace
from kvstore_cli.main import build_app
from kvstore_client import AsyncClient, Client
from kvstore_client.node.queries import Query
from kvstore_client.routing import targets
from kvstore_client.routing.membership import UNLISTED
from tests.blocks import KIB, chain, contents, eventually, holds
from tests.client.cluster.nodes import holders, scattered, target, up


@pytest.mark.parametrize("replicas", [1, 2])
def test_every_method_gives_what_one_node_would(four, join, lane, replicas):
    client = join(four, lane=lane, replicas=replicas)
    keys, blocks = chain(200, (lane, replicas)), contents(200, 3 * KIB)
    stored = np.arange(200) != 150
    assert client.put(keys[stored], blocks[stored]).all() and client.flush()
    assert (holders(four, keys).sum(axis=0) == replicas * stored).all()

    assert client.match(keys) == 150 and client.match(keys[:70]) == 70
    assert 0 < client.estimate(keys) < 20
    assert (holds(client, keys, blocks) == stored).all()
    expected = [bytes(block) if held else None for block, held in zip(blocks, stored, strict=True)]
    assert client.get(keys) == expected and client.get(keys[7:8]) == expected[7:8]
    with client.view(keys) as views:
        assert [view and bytes(view) for view in views] == expected
    out = [[bytearray(KIB), bytearray(2 * KIB)] for _ in keys]
    out[3] = bytearray(5)
    assert client.get_into(keys, out).sum() == 198 and b"".join(out[-1]) == expected[-1]
    for ask in client.contains, client.prefetch, lambda keys: client.pin(keys, 9), client.delete:
        assert (ask(keys) == stored).all()
    assert not holders(four, keys).any()
    assert {node["lane"] for node in client.stats().values()} == {lane}


def test_empty_repeated_and_very_many_keys(four, join):
    client, none = join(four), chain(0)
    assert client.match(none) == 0 and client.get(none) == []
    assert len(client.put(none, [])) == len(client.get_into(none, [])) == 0
    assert len(client.delete(none)) == len(client.pin(none, 1)) == 0
    keys, blocks = chain(20_000, "many"), contents(20_000, 8)
    assert client.put(keys, blocks).all() and client.match(keys) == 20_000
    assert holds(client, keys[[5, 99, 5]], blocks[[5, 99, 5]]).all()


def test_the_order_and_spelling_of_the_list_do_not_matter(four, join):
    keys, blocks = scattered(200, "spelling"), contents(200, 64)
    join(four).put(keys, blocks)
    places = holders(four, keys)
    assert places.sum(axis=1).min() > 25
    join(four).delete(keys)
    respelled = target(four[::-1]).replace("127.0.0.1", " localhost")
    with Client(f"{respelled},{four[0].address}") as other:
        eventually(lambda: len(up(other)) == 5)
        assert other.put(keys, blocks).all()
    assert (holders(four, keys) == places).all()


def test_a_new_node_cools_nothing_and_revives_nothing(four, join):
    before, after = join(four[:2]), join(four)
    keys, blocks = scattered(100, "growth"), contents(100, KIB)
    before.put(keys, blocks)
    assert after.match(keys) == 100 and holds(after, keys, blocks).all()
    assert after.put(keys, contents(100, KIB, seed=1)).all()  # the first write still wins
    assert not holders(four[2:], keys).any() and holds(after, keys, blocks).all()
    assert after.delete(keys).all() and not before.contains(keys).any()


def test_a_put_makes_up_missing_copies(four, join):
    keys, blocks = scattered(50, "repair"), contents(50, KIB)
    join(four).put(keys, blocks)
    join(four, replicas=3).put(keys, blocks)
    assert (holders(four, keys).sum(axis=0) == 3).all()


def test_each_key_of_a_match_is_counted_once(four, join):
    def unmatched():
        return sum(node["unmatched_blocks"] for node in client.stats().values())

    client = join(four)
    before = unmatched()
    assert client.match(scattered(100, "absent")) == 0
    eventually(lambda: unmatched() >= before + 100)
    assert unmatched() == before + 100


def test_a_read_that_hits_asks_only_the_owner(four, join, monkeypatch):
    client, keys, asked, ask = join(four), chain(1, "owner"), [], Query.ask
    client.put(keys, [b"x"])

    def watched(query, node, *args, **options):
        asked.append(node.address)
        return ask(query, node, *args, **options)

    def nodes_asked(keys):
        asked.clear()
        client.contains(keys)
        return len(asked)

    monkeypatch.setattr(Query, "ask", watched)
    eventually(lambda: nodes_asked(keys) == 1)  # a slow owner has the others asked too
    eventually(lambda: nodes_asked(chain(1, "nobody's")) == 4)


def test_a_call_lets_go_of_its_buffers_without_the_garbage_collector(four, join, stack):
    client, keys, block = join(four), chain(1, "let go"), np.zeros((1, KIB), np.uint8)
    stack.callback(gc.enable)
    gc.disable()
    assert client.put(keys, block).all() and client.get_into(keys, block).all()
    alive = weakref.ref(block)
    del block
    eventually(lambda: alive() is None)


def test_a_prefix_that_everyone_reads_is_served_by_every_node(four, join):
    def served():
        return np.array([node["read_bytes"] for node in client.stats().values()])

    client, keys, blocks = join(four), chain(9, "hot")[1:], contents(8, KIB)
    client.put(keys, blocks)
    eventually(lambda: holds(client, keys, blocks).all() and holders(four, keys).all())
    before = served()
    assert all(holds(client, keys, blocks).all() for _ in range(100))
    assert (served() - before).max() < 0.5 * 100 * blocks.nbytes
    assert client.delete(keys).all() and not holders(four, keys).any()


def test_chats_behind_a_long_system_prompt_do_not_all_go_to_one_node(four, join):
    client, space = join(four), Namespace("test", "uint8", 1, salt="crowd")
    chats = [space.keys([0] * 8 + [chat] * 16) for chat in range(1, 121)]
    for keys in chats:
        assert client.put(keys, contents(24, 64)).all()
    assert all(client.match(keys) == 24 for keys in chats)
    places = holders(four, Keys.join(keys[8:] for keys in chats))
    assert places.sum() == 120 * 16 and places.sum(axis=1).max() < 0.5 * places.sum()


def gets(client, keys, blocks):
    return np.array([client.get(keys) == list(map(bytes, blocks))])


@pytest.mark.parametrize("read", [holds, gets])
def test_a_near_cache_serves_repeated_reads(four, join, read, request):
    def served(node):
        return client.stats()[node.address]["read_bytes"]

    client, near = join(four[:3], near=four[3], lane="tcp"), four[3]
    keys, blocks = scattered(20, request.node.name), contents(20, 40 * KIB)
    client.put(keys, blocks)
    eventually(lambda: read(client, keys, blocks).all() and holders([near], keys).all())
    before = served(near)
    eventually(lambda: read(client, keys, blocks).all() and served(near) >= before + blocks.nbytes)
    assert client.stats()[near.address]["lane"] == "shm"


def test_a_near_cache_never_outlives_another_hosts_delete(four, join):
    client, other = join(four[:3], near=four[3]), join(four[:3])
    keys, old, new = scattered(20, "stale"), contents(20, KIB), contents(20, KIB, seed=1)
    other.put(keys, old)
    eventually(lambda: holds(client, keys, old).all() and holders(four[3:], keys).all())
    other.delete(keys)
    assert client.get(keys) == [None] * 20 and client.match(keys) == 0
    other.put(keys, new)
    assert holds(client, keys, new).all() and holds(client, keys, new).all()


def test_an_advertised_address_that_is_out_of_reach_is_passed_over(start_node, connect, caplog):
    node = start_node("--listen=127.0.0.2:0", "--advertise=127.0.0.3")
    assert connect(node, lane="tcp").put(chain(1), [b"x"]).all()
    assert "cannot enter the tcp lane at its advertised '127.0.0.3'" in caplog.text


def test_dns_is_resolved_again_and_its_failure_changes_nothing(start_node, stack, monkeypatch):
    first = start_node("--listen=127.0.0.2:0")
    port = first.address.partition(":")[2]
    second = start_node(f"--listen=127.0.0.3:{port}")
    records, asked, resolve = ["127.0.0.2"], [], socket.getaddrinfo

    def getaddrinfo(name, *args, **options):
        if name != "kv.test":
            return resolve(name, *args, **options)
        asked.append(name)
        if not records:
            raise socket.gaierror("no such name")
        return [found for record in records for found in resolve(record, *args, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    monkeypatch.setattr(targets, "_RESOLVE_S", 0.05)
    client = stack.enter_context(Client(f"dns://kv.test:{port}"))
    keys, blocks = scattered(50, "dns"), contents(50, KIB)
    assert client.put(keys, blocks).all() and up(client) == {first.address}
    records.append("127.0.0.3")
    eventually(lambda: up(client) == {first.address, second.address})
    records.clear()
    asked.clear()
    eventually(lambda: len(asked) > 1)
    assert holds(client, keys, blocks).all() and len(up(client)) == 2
    records.append("127.0.0.2")
    second.kill()
    eventually(lambda: client.stats()[second.address].get("error") == UNLISTED)
    assert up(client) == {first.address}


def test_the_async_client(four):
    async def main():
        keys, blocks = scattered(40, "async"), contents(40, KIB)
        async with AsyncClient(target(four), replicas=2) as client:
            assert (await client.put(keys, blocks)).all()
            assert await asyncio.gather(*(client.match(keys) for _ in range(50))) == [40] * 50
            async with client.view(keys) as views:
                assert b"".join(views) == blocks.tobytes()

    asyncio.run(main())


def test_a_forked_child_and_its_parent_both_go_on(four, join):
    client, keys, blocks = join(four), scattered(20, "fork"), contents(20, KIB)
    client.put(keys, blocks)
    if not (child := os.fork()):
        os._exit(client.get(keys) != list(map(bytes, blocks)))
    assert os.waitpid(child, 0)[1] == 0 and holds(client, keys, blocks).all()


def test_a_closed_client_ends_its_pins_and_refuses_calls(four, join):
    client, keys, observer = join(four), scattered(20, "closed"), join(four)
    client.put(keys, contents(20, KIB))
    assert client.pin(keys, 60).all()
    client.close()
    eventually(lambda: not any(node["pinned_bytes"] for node in observer.stats().values()))
    with pytest.raises(ValueError, match="closed"):
        client.match(keys)


def test_status_lists_every_node(four):
    with socket.socket() as unserved:
        unserved.bind(("127.0.0.1", 0))
        absent = f"127.0.0.1:{unserved.getsockname()[1]}"
        command = ["status", f"--target={target(four)},{absent}"]
        result = CliRunner().invoke(build_app(), command, env={"COLUMNS": "80"})
        figures = json.loads(CliRunner().invoke(build_app(), [*command, "--json"]).stdout)
    assert all(re.search(f"{node.address} +up +shm ", result.stdout) for node in four)
    assert "4 of 5 up" in result.stdout and f"{absent}  down" in result.stdout
    assert absent in str(result.exception)
    assert [figures[node.address]["node_id"] for node in four] == list("abcd")


@pytest.mark.parametrize(
    ("target", "options", "cause"),
    [
        (" , ", {}, "not HOST:PORT"),
        ("127.0.0.1:1;127.0.0.1:2", {}, "not HOST:PORT"),
        ("127.0.0.1:1,127.0.0.1:0", {}, "needs the port"),
        ("dns://name", {}, "not HOST:PORT"),
        ("etcd://127.0.0.1:1", {}, "lacks the cluster's name"),
        ("etcd://127.0.0.1:1/a/b", {}, "a cluster's name"),
        ("etcd://me:secret@127.0.0.1:1/a", {}, "KVSTORE_ETCD_USER"),
        ("redis://127.0.0.1:1", {}, "a target is"),
        ("127.0.0.1:1", {"replicas": 0}, "replicas must"),
        ("127.0.0.1:1", {"near": "here"}, "not HOST:PORT"),
    ],
)
def test_a_mistake_is_named(target, options, cause):
    with pytest.raises(ValueError, match=cause):
        Client(target, **options)
