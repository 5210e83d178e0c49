"""Clears, expiry and modes, on a Store in this process."""

import asyncio
import contextlib
import time

import numpy as np
import pytest

from kvstore import Keys, Namespace, ProtocolError, checksums, protocol
from kvstore.modes import Mode
from kvstore.names import UNKNOWN, tag
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_server import turns
from kvstore_server.admission.control import LOCAL
from kvstore_server.api import Api
from kvstore_server.erasure import eraser, state_file
from kvstore_server.index import columns
from tests.blocks import KIB, chain, contents
from tests.server.flash.direct import Direct


class WallClock:
    """The real time, or some seconds after it."""

    def __init__(self):
        self.ahead_s = 0

    def __call__(self):
        return time.time() + self.ahead_s


@pytest.fixture
def wall_clock():
    return WallClock()


@pytest.fixture
def start(tmp_path, wall_clock):
    with contextlib.ExitStack() as stack:

        def start(drives=0, **settings):
            folders = [f"{tmp_path}/{n}:16MiB" for n in range(drives)]
            node = Direct(wall_clock, **{"drive": folders} | settings)
            return stack.enter_context(contextlib.closing(node)).start()

        yield start


def api(node):
    return Api(node.store, pb.HelloReply())


async def clearing(node, **fields):
    request = pb.ClearRequest(**{"timeout_ms": 20_000} | fields)
    return await api(node).awaited[protocol.CLEAR](request, LOCAL)


def clear(node, **fields):
    return node.run(clearing(node, **fields))


def set_mode(node, model, mode):
    request = pb.SetModeRequest(model=model, mode=mode)
    return node.run(api(node).awaited[protocol.SET_MODE](request, LOCAL))


def stats(node):
    return node.run(api(node).awaited[protocol.STATS](pb.StatsRequest(), LOCAL))


def origins(keys, blocks, writer, born):
    origins = np.zeros(len(keys), protocol.ORIGIN)
    origins["checksum"] = checksums.bind(checksums.hash_each(blocks), keys.digests)
    origins["writer"], origins["born"] = writer, born
    return origins


def in_ram(node, mark):
    return mark in bytes(node.arena.memory)


def on_drives(folder, mark):
    return any(mark in path.read_bytes() for path in folder.glob("*/*"))


@pytest.mark.parametrize("seed", range(4))
def test_a_clear_takes_exactly_the_blocks_that_match_all_it_names(start, seed):
    rng, node, parts, traits = np.random.default_rng(seed), start(), [], []
    for number in range(40):
        model, salt, writer = trait = rng.integers(1, 4, 3).tolist()
        keys = Namespace(str(model), "uint8", 1, salt=str(salt), part=number).keys(range(5))
        node.run(node.write(keys, contents(5, 64), writer=tag(str(writer))))
        parts.append(keys)
        traits += [trait] * 5
    keys, traits, left = Keys.join(parts), np.array(traits), np.ones(200, bool)
    for _ in range(5):
        fields, matching = {}, left.copy()
        for column in rng.permutation(3)[: rng.integers(1, 4)]:
            chosen = rng.integers(1, 5, rng.integers(1, 3))
            fields[("models", "salts", "writers")[column]] = [tag(str(n)) for n in chosen]
            matching &= np.isin(traits[:, column], chosen)
        assert clear(node, dry_run=True, **fields).blocks == matching.sum()
        assert clear(node, **fields).bytes == 64 * matching.sum()
        left &= ~matching
        assert np.array_equal(node.contains(keys), left)
    assert stats(node).cleared_blocks == 200 - left.sum()


@pytest.mark.parametrize("fields", [{}, {"everything": True, "salts": [1]}])
def test_a_clear_of_everything_must_say_so(start, fields):
    with pytest.raises(ProtocolError, match="everything"):
        clear(start(), **fields)


@pytest.mark.parametrize("size", [1000, 33_000])
def test_no_trace_is_left_in_ram_or_on_the_drives(start, tmp_path, size):
    node, count, mark = start(2, ram="1MiB"), 1_500_000 // size, b"<secret>"
    secret, other, blocks = chain(count, "secret"), chain(10, "other"), contents(10, size + 1)
    assert node.put(secret, [mark * (size // 8)] * count).all() and node.flush()
    node.delete(secret[-3:])
    assert node.put(other, blocks).all() and node.flush()
    assert node.store.pin(b"client", secret.digests[-6:-3], 60).all()
    assert in_ram(node, mark) and on_drives(tmp_path, mark)

    reply = clear(node, salts=[tag("secret")])
    assert (reply.blocks, reply.erased, reply.held_blocks) == (count - 3, True, 0)
    assert not in_ram(node, mark) and not on_drives(tmp_path, mark)
    assert stats(node).pinned_bytes == 0
    assert node.get(other) == list(map(bytes, blocks))
    node.crash()
    assert not node.contains(secret).any() and node.get(other) == list(map(bytes, blocks))


def test_a_viewed_block_misses_at_once_and_is_zeroed_when_let_go(start, monkeypatch):
    monkeypatch.setattr(eraser, "_RELEASE_S", 0.01)
    node, keys = start(), chain(1)
    node.put(keys, [b"<secret>"])
    hold = node.states.hold(node.index.find(keys.digests))
    assert clear(node, everything=True).held_blocks == 1
    assert not node.contains(keys).any() and in_ram(node, b"<secret>")
    hold.release()
    for _ in range(1000):
        node.wait(0.02)
        if not in_ram(node, b"<secret>"):
            return
    pytest.fail("it was never zeroed")


def test_a_put_that_a_clear_overtakes_stores_only_other_blocks(start):
    node, keys, blocks = start(), chain(1, "gone") + chain(1, "kept"), [b"<secret>", b"other"]
    meanwhile = clearing(node, salts=[tag("gone")], timeout_ms=1)  # its wipe waits for the put
    assert node.run(node.write(keys, blocks, meanwhile=meanwhile)).tolist() == [False, True]
    assert not in_ram(node, b"<secret>")
    assert node.put(keys, blocks).all()


def test_a_put_from_before_the_node_started_is_refused(start):
    before, node = time.monotonic(), start()
    assert not node.run(node.write(chain(1), [b"old"], offered_at=before)).any()
    assert node.run(node.write(chain(1), [b"new"], offered_at=time.monotonic())).all()


def test_blocks_miss_from_the_start_of_a_long_clear(start, monkeypatch):
    monkeypatch.setattr(columns, "_SCAN_SLOTS", 4)
    monkeypatch.setattr(turns, "_TURN_S", 0)
    node, keys = start(), chain(400)
    node.put(keys, contents(400, 8))

    async def meanwhile():
        job = asyncio.create_task(clearing(node, everything=True))
        while node.index.count == 400:
            await asyncio.sleep(0)
        assert node.index.count and not node.contains(keys).any()
        assert not (await node.write(keys[:2], [b"a", b"b"])).any()
        await job

    node.run(meanwhile())
    assert node.index.count == 0


def test_a_copy_keeps_its_origin_unless_it_is_cleared_expired_or_anothers(start):
    node, keys, blocks, now = start(max_age="1h"), chain(5), contents(5, 8), int(time.time())
    clear(node, writers=[2])
    theirs = origins(keys, blocks, [1, 2, 1, 1, 3], [now - 9, now, now - 3600, now, now + 999])
    theirs["checksum"][3] += 1
    assert node.run(node.write(keys, blocks, origins=theirs)).tolist() == [1, 0, 0, 0, 1]
    kept = node.index.origins(node.index.find(keys.digests[[0, 4]]))
    assert kept[0] == theirs[0] and kept[1]["writer"] == 3 and kept[1]["born"] <= time.time()


def test_blocks_that_hide_their_salt_are_reported(start):
    node, keys = start(), chain(2)
    keys.lineage["salt"] = UNKNOWN
    node.put(keys, contents(2, 8))
    node.store.tag("test")
    reply = clear(node, salts=[tag("customer")])
    assert (reply.blocks, reply.opaque_models) == (0, ["test"])
    assert not clear(node, salts=[tag("customer")], models=[tag("other")]).opaque_models


def test_an_expired_block_is_no_hit_and_can_be_stored_again(start, wall_clock):
    node, keys = start(max_age="1h"), chain(4)
    node.put(keys, [b"old"] * 4)
    wall_clock.ahead_s = 3590
    assert node.put(keys, [b"old"] * 4).all() and node.get(keys) == [b"old"] * 4  # no renewal
    wall_clock.ahead_s = 3600
    assert node.store.get_small(keys[0]) is None and node.get(keys[1:2]) == [None]
    assert node.store.lookups.match(keys.digests[2:3]) == (0, False)
    assert node.run(node.write(keys, [b"new"] * 4)).all() and node.get(keys) == [b"new"] * 4
    assert stats(node).expired_blocks == 4


def test_age_outlives_a_restart_and_expired_bytes_leave_unasked(start, wall_clock, tmp_path):
    node, old, young = start(2), chain(8, "old"), chain(8, "young")
    wall_clock.ahead_s = -3600
    node.put(old, [b"<secret>" * KIB] * 8)
    wall_clock.ahead_s = 0
    node.put(young, blocks := contents(8, KIB))
    assert node.flush() and on_drives(tmp_path, b"<secret>")
    node.restart(max_age="30m")
    for _ in range(200):
        node.wait(0.1)
        if not on_drives(tmp_path, b"<secret>"):
            break
    assert not on_drives(tmp_path, b"<secret>")
    assert node.get(old + young) == [None] * 8 + list(map(bytes, blocks))


@pytest.mark.parametrize("corrected", ["while running", "before a restart", "while stopped"])
def test_a_block_stored_by_a_fast_clock_expires_on_time(start, wall_clock, corrected):
    node, fast, later = start(2, max_age="2h"), chain(4, "fast"), chain(4, "later")
    wall_clock.ahead_s = 3600
    assert node.put(fast, contents(4, 64 * KIB)).all() and node.flush()
    if corrected == "while stopped":
        node.stop()
    wall_clock.ahead_s = 0
    if corrected == "while stopped":
        node.start()
    assert node.put(later, contents(4, KIB)).all()
    if corrected != "while running":

        def latest_saved_s():
            batches = (batch for drive in node.drives for _, batch, _ in drive.files.read_records())
            return max(batch["born_ns"].max(initial=0) for batch in batches) / 1e9

        node.wait_until(lambda: node.flush() and latest_saved_s() <= wall_clock() + 2)
        node.stop()
    wall_clock.ahead_s = 6600
    if corrected != "while running":
        node.start()
    assert node.contains(fast + later).all()
    wall_clock.ahead_s = 7260
    assert not node.contains(fast + later).any()


def test_the_latest_mode_on_any_drive_outlives_a_crash(start, tmp_path):
    node, (first, second) = start(2), (tmp_path / n / state_file.FILE for n in "01")
    node.put(keys := chain(2), contents(2, 8))
    assert node.flush() and set_mode(node, "test", "off").saved
    node.crash()
    assert not node.contains(keys).any() and stats(node).models[0].name == "test"
    stale = second.read_bytes()
    set_mode(node, "test", "read-only")
    node.stop()
    second.write_bytes(stale)
    assert stats(node.start()).models[0].mode == Mode.READ_ONLY
    node.stop()
    first.write_bytes(b'{"modes": [[')
    assert stats(node.start()).models[0].mode == Mode.READ_ONLY
    assert node.contains(keys).all()


def test_a_put_under_way_when_its_model_is_turned_off_stores_nothing(start):
    node = start()
    turn_off = node.store.set_mode("test", Mode.OFF)
    assert not node.run(node.write(chain(2), [b"a", b"b"], meanwhile=turn_off)).any()
    assert node.index.count == 0


def test_modes_and_counters_are_bounded(start):
    node = start()
    for number in range(256):
        set_mode(node, f"off-{number}", "off")
    with pytest.raises(ProtocolError, match="turn one on"):
        set_mode(node, "one more", "off")
    set_mode(node, "off-7", "on")
    set_mode(node, "one more", "off")
    match = api(node).instant[protocol.MATCH]
    for number in range(300):
        match(pb.KeysRequest(keys=bytes(16), model=f"model-{number}"))
    models = {row.name: row for row in stats(node).models}
    assert len(models) == 256 + 255 + 1 and models["#other"].unmatched_blocks == 45
    assert stats(node).unmatched_blocks == 300
