"""What a keep promises on one node: under pressure, across restarts, and against erasures."""

import asyncio

import numpy as np
import pytest

from kvstore import Namespace
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client import AsyncClient, KeepError
from kvstore_server.errors import SetupError
from kvstore_server.keeping.keep_file import FILE
from kvstore_server.security.tenants import TenantsFile, divide
from kvstore_server.settings import Settings
from tests.blocks import KIB, MIB, chain, contents, eventually, figures, holds

KEYS, BLOCKS = chain(8, "manual"), contents(8, 64 * KIB)
HOUR = 3600


def crowd(store, rounds, count=16):
    """Traffic that is read again, so that any policy prefers it to blocks that nobody reads."""
    blocks = contents(count, 64 * KIB)
    for number in range(rounds):
        keys = chain(count, (crowd.calls, number))
        assert store.put(keys, blocks, timeout=20).all()
        store.match(keys)
    crowd.calls += 1
    assert store.flush()


crowd.calls = 0


@pytest.mark.parametrize(
    "settings",
    [{"count": 0}, {"count": 2, "size": "2MiB"}, {"count": 0, "max_blocks": 48, "eviction": "lru"}],
    ids=str,
)
def test_kept_blocks_outlast_any_traffic_until_released(served, settings):
    store, others = served(**settings), chain(8, "not kept")
    assert store.put(KEYS, BLOCKS).all() and store.put(others, BLOCKS).all()
    keep = store.keep(KEYS, HOUR, name="manual", tokens=128)
    assert (keep.model, keep.tokens, keep.bytes, keep.copies) == ("test", 128, BLOCKS.nbytes, 1)
    eventually(lambda: crowd(store, 4) or not store.contains(others).any())
    assert store.contains(KEYS).all()
    assert store.figures()["kept_bytes"] == BLOCKS.nbytes
    assert store.release("manual") and not store.release("manual")
    assert (store.keeps(), store.figures()["kept_bytes"]) == ([], 0)
    eventually(lambda: crowd(store, 2) or not store.contains(KEYS).all())


def test_with_drives_a_keep_may_be_larger_than_the_ram(served):
    store, keys, blocks = served(size="6MiB", ram="1MiB"), chain(20), contents(20, 64 * KIB)
    assert store.put(keys, blocks, timeout=20).all()
    store.keep(keys, HOUR, name="manual")
    crowd(store, 12, count=8)
    assert store.figures()["pinned_bytes"] == 0
    assert [store.get(keys[n : n + 1], timeout=20)[0] for n in range(20)] == list(
        map(bytes, blocks)
    )


def test_small_kept_blocks_all_over_a_drive_move_aside_for_large_ones(served):
    store, blocks = served(size="8MiB", ram="8MiB", keep_quota="4MiB"), contents(230, 32 * KIB)
    keys = Namespace("test", "uint8", 1).named(map(str, range(230)))
    assert store.put(keys, blocks, timeout=20).all()
    store.keep(keys[::2], HOUR, name="scattered")
    assert store.put(large := chain(1), contents(1, 2560 * KIB), timeout=20).all() and store.flush()
    store.crash()
    assert store.contains(large).all()
    assert store.get(keys[::2], timeout=20) == list(map(bytes, blocks[::2]))


@pytest.mark.parametrize("encrypted", [False, True])
def test_a_keep_and_a_release_outlive_a_power_cut(served, folders, tmp_path, encrypted):
    (key := tmp_path / "key").write_text("ab" * 32)
    store = served(2, "2MiB", **({"encryption_key": key} if encrypted else {}))
    assert store.put(KEYS, BLOCKS).all()
    until = store.keep(KEYS, HOUR, name="the manual").until
    store.crash()
    assert (b"the manual" in (folders[0] / FILE).read_bytes()) != encrypted
    crowd(store, 8)
    (keep,) = store.keeps()
    assert keep.kept_blocks == 8 and keep.until == pytest.approx(until, abs=20)
    assert holds(store, KEYS, BLOCKS).all()
    stale = (folders[0] / FILE).read_bytes()
    assert store.release("the manual")
    store.cut_power()
    (folders[0] / FILE).write_bytes(stale)  # as on a drive that was away
    assert store.start().keeps() == []


def test_a_damaged_file_is_passed_over(served, folders):
    store = served(2)
    assert store.put(KEYS, BLOCKS).all() and store.keep(KEYS, HOUR, name="manual")
    store.stop()
    (folders[0] / FILE).write_bytes(b"{")
    assert store.start(keep_quota=0).keeps()[0].kept_blocks == 8  # and a lower quota ends none


def test_a_start_with_less_room_ends_the_newest_keeps(direct):
    node, more = direct(), chain(8)
    assert node.put(KEYS + more, [*BLOCKS, *BLOCKS]).all()
    assert not keep_directly(node, HOUR).refusal
    assert not keep_directly(node, HOUR, "more", more).refusal
    node.restart(max_blocks=20)
    assert [keep.name for keep in node.store.list_keeps().keeps] == ["manual"]


def test_past_the_quota_nothing_changes(served):
    store, more = served(keep_quota="768KiB"), chain(8, "more")
    assert store.put(KEYS + more, [*BLOCKS, *BLOCKS]).all()
    store.keep(KEYS, HOUR, name="manual")
    for name in "other", "manual":
        with pytest.raises(KeepError, match=r"takes 512.0 KiB, and 512.0 KiB of its quota of 768"):
            store.keep(more, HOUR, name=name)
    with pytest.raises(KeepError, match="1 of the 9 blocks are not in the store"):
        store.keep(KEYS + chain(1), HOUR, name="other")
    store.keep(KEYS[:4] + more[:4], HOUR, name="shared")  # a block counts once
    assert store.figures()["kept_bytes"] == 768 * KIB
    store.keep(KEYS[:2], 2 * HOUR, name="manual")
    assert [(k.name, k.kept_blocks) for k in store.keeps()] == [("manual", 2), ("shared", 8)]
    assert store.figures()["kept_bytes"] == 512 * KIB


def test_without_drives_keeps_and_pins_share_half_of_the_ram(served):
    store, pinned = served(0), chain(28)
    assert store.put(KEYS + pinned, [*BLOCKS, *contents(28, 64 * KIB)]).all()
    assert store.pin(pinned, HOUR).all()
    with pytest.raises(KeepError, match="share the RAM for pins"):
        store.keep(KEYS, HOUR, name="manual")
    assert (store.figures()["kept_bytes"], store.figures()["pinned_bytes"]) == (0, 28 * 64 * KIB)


def test_blocks_that_no_drive_takes_are_not_called_kept(served):
    store = served(drive_write_budget="100kB")
    assert store.put(KEYS, BLOCKS).all()
    store.flush()
    assert store.put(late := chain(8), BLOCKS).all()
    with pytest.raises(KeepError, match="did not take the blocks"):
        store.keep(late, HOUR, name="manual")
    assert store.keeps() == []


def test_a_keep_of_more_keys_than_one_request_takes(served):
    store, keys = served(0, ram="16MiB"), chain(20_000)
    assert store.put(keys, contents(20_000, 8), timeout=20).all()
    assert store.keep(keys, HOUR, name="long").bytes == 160_000
    assert store.keeps()[0].kept_blocks == 20_000


@pytest.mark.parametrize("count", [0, 1])
def test_a_deleted_block_leaves_its_keep_for_good(served, count):
    store = served(count)
    assert store.put(KEYS, BLOCKS).all() and store.keep(KEYS, HOUR, name="manual")
    assert store.delete(KEYS[6:]).all() and not store.contains(KEYS[6:]).any()
    assert store.put(KEYS, BLOCKS).all()
    (keep,) = store.keeps()
    assert (keep.blocks, keep.kept_blocks, keep.copies) == (8, 6, 0)
    assert store.figures()["kept_bytes"] == BLOCKS[:6].nbytes


def keep_directly(node, seconds, name="manual", keys=KEYS):
    info = pb.KeepInfo(name=name, seconds=seconds)
    return node.run(node.store.keep(info, keys.digests, timeout_s=20))


def test_a_keep_ends_on_time_though_the_node_was_stopped(direct):
    now = [1.8e9]
    node = direct(wall_clock=lambda: now[0])
    assert node.put(KEYS, BLOCKS).all()
    for hours in 1, 2:
        assert not keep_directly(node, hours * HOUR, f"{hours}h").refusal
    now[0] += HOUR
    node.restart()
    assert [(k.name, k.seconds) for k in node.store.list_keeps().keeps] == [("2h", HOUR)]
    now[0] += HOUR
    node.call(node.store.tick)
    assert not node.index.kept.any() and node.contains(KEYS).all()


def test_max_age_wins_and_the_keep_says_so(direct):
    now = [1.8e9]
    node = direct(wall_clock=lambda: now[0], max_age="1h")
    assert node.put(KEYS, BLOCKS).all()
    now[0] += 600
    keep = keep_directly(node, 5 * HOUR).keep
    assert (keep.seconds, keep.cut_short) == (HOUR - 600, True)
    now[0] += HOUR
    assert not node.contains(KEYS).any() and not node.store.list_keeps().keeps


def test_each_tenant_has_its_own_keeps_and_quota(start_node, connect, secrets):
    node = start_node(*secrets.tenants)
    a, b = (connect(node, token=token) for token in (secrets.a, secrets.b))
    assert a.put(KEYS, BLOCKS).all() and a.keep(KEYS, HOUR, name="manual")
    assert b.keeps() == [] and not b.release("manual") and len(a.keeps()) == 1
    assert (figures(b)["kept_bytes"], figures(b)["keep_quota_bytes"]) == (0, 8 * MIB)


def test_quotas_are_divided_and_checked():
    tenants = {"a": {"token": "a" * 32}, "b": {"token": "b" * 32, "keep_quota": "1MiB"}}
    file = TenantsFile(tenants=tenants)
    shares = divide(Settings(ram="64MiB", keep_quota="8MiB"), file)
    assert [share.settings.keep_limit for share in shares.values()] == [4 * MIB, MIB]
    with pytest.raises(SetupError, match=r"--keep-quota is 33.0 MiB, but .* only half"):
        divide(Settings(ram="64MiB", keep_quota="33MiB"), None)
    with pytest.raises(SetupError, match="tenant b's keep_quota"):
        divide(Settings(ram="3MiB"), file)


def test_on_each_lane_a_keep_outlives_its_client(start_node, connect, lane):
    async def keep():
        async with AsyncClient(node.address, lane=lane) as client:
            assert (await client.put(KEYS, BLOCKS)).all()
            await client.keep(KEYS, HOUR, name="manual")
            await client.keep(KEYS, HOUR, name="other")
            assert await client.release("other") and len(await client.keeps()) == 1

    node = start_node()
    asyncio.run(keep())
    client = connect(node)
    assert figures(client)["kept_bytes"] == BLOCKS.nbytes
    for seconds, name in (0, "a"), (np.nan, "a"), ("1h", "a"), (1, ""), (1, "a\n"), (1, "é" * 65):
        with pytest.raises(ValueError, match="a keep's"):
            client.keep(KEYS, seconds, name=name)
    node.kill()
    for call in client.keeps, lambda: client.release("a"), lambda: client.keep(KEYS, 1, name="a"):
        with pytest.raises(KeepError, match="did not answer"):
            call()
