"""How a node is divided, how calls are cut and merged, and the channel that carries them."""

import asyncio
import os
import socket

import numpy as np
import psutil
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kvstore import ProtocolError, system
from kvstore.placement import shards_for
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_server.cluster.participant import Participant, StoreIdentity
from kvstore_server.erasure.modes import Modes
from kvstore_server.errors import SetupError
from kvstore_server.host import numa
from kvstore_server.security import tenants
from kvstore_server.settings import Settings
from kvstore_server.sharding import layout, merges
from kvstore_server.sharding.channel import Calling, Descriptor, answer_calls
from tests.server.hosts import TwoSockets

GIB = 1 << 30


@pytest.fixture
def divide(tmp_path, monkeypatch):
    """Takes the drives' NUMA nodes, where -1 is for none."""
    host = TwoSockets(tmp_path / "sys", monkeypatch)
    devices = {str(home): host.drive(f"nvme{home + 1}", home) for home in (-1, 0, 1)}
    monkeypatch.setattr(layout, "_device_of", lambda folder: devices[folder.parent.name])

    def divide(homes, cores=64, ram=64 * GIB, sizes=None, free=1 << 50, **others):
        monkeypatch.setattr(system, "usable_cores", lambda: cores)
        monkeypatch.setattr(numa, "available_bytes", lambda _: free)
        sized = enumerate(zip(homes, sizes or [100] * len(homes), strict=True))
        drives = [f"{tmp_path}/{home}/{n}:{size}GiB" for n, (home, size) in sized]
        whole = Settings(drive=drives, ram=ram, **others)
        return layout.divide(whole, tenants.divide(whole, None))

    return divide


@pytest.mark.parametrize(
    ("drives", "cores", "ram_gib", "shards"),
    [
        (10, 20, 400, 5),
        (10, 64, 400, 5),
        (3, 64, 400, 1),
        (10, 7, 400, 1),
        (10, 64, 2, 1),
        (0, 64, 400, 1),
    ],
)
def test_the_usual_count(divide, drives, cores, ram_gib, shards):
    assert len(divide([-1] * drives, cores, ram_gib * GIB - 1)) == shards


def test_by_default_no_shard_is_short_of_ram_however_unequal_the_drives(divide):
    assert len(divide([-1] * 4, ram=4 * GIB, sizes=[4000, 4000, 1, 1])) == 1
    assert len(divide([-1] * 5, ram=2 * GIB)) == 1
    assert len(divide([-1] * 4, ram=2 * GIB)) == 2


def test_a_shard_stays_by_its_drives_if_there_is_room(divide):
    homes = [0, 1] * 4
    assert [(each.drives, each.numa_node) for each in divide(homes)] == [
        ([0, 2], 0),
        ([4, 6], 0),
        ([1, 3], 1),
        ([5, 7], 1),
    ]
    for slices in divide(homes, free=31 * GIB), divide(homes, numa_node=0):
        assert [each.numa_node for each in slices] == [None] * 4


def test_too_many_shards_are_refused(divide):
    with pytest.raises(SetupError, match="a drive of its own"):
        divide([0, 1], shards=3)
    with pytest.raises(SetupError, match="raise --ram"):
        divide([], ram=4 << 20, shards=5)


@settings(max_examples=50, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.tuples(st.integers(-1, 1), st.integers(1, 4000)), min_size=1, max_size=12),
    st.data(),
)
def test_each_drive_is_in_one_shard(divide, drives, data):
    homes, sizes = zip(*drives, strict=True)
    asked = data.draw(st.none() | st.integers(1, len(drives)))
    slices = divide(homes, sizes=sizes, shards=asked)
    assert sorted(n for each in slices for n in each.drives) == list(range(len(drives)))
    assert len(slices) == (asked or len(slices))
    for each in slices:
        assert each.share == pytest.approx(sum(sizes[n] for n in each.drives) / sum(sizes))
        assert each.drives and all(each.numa_node in (None, homes[n]) for n in each.drives)
        assert asked or len(slices) == 1 or (len(each.drives) >= 2 and each.share >= 1 / 64)


@given(
    st.integers(0, 2**32 - 1),
    st.lists(st.integers(0, 4).map((1 << 40).__mul__), min_size=1, max_size=8).filter(any),
    st.integers(1, 300),
)
def test_any_stretch_of_a_prompt_is_spread_by_the_weights(route, weights, count):
    shards = shards_for(np.full(count, route, np.uint32), np.arange(count), weights)
    counts = np.bincount(shards, minlength=len(weights))
    assert counts == pytest.approx(count * np.divide(weights, sum(weights)), abs=4)
    assert not counts[np.equal(weights, 0)].any()


@given(st.lists(st.integers(-1, 2), min_size=1, max_size=30))
def test_a_request_is_cut_and_the_replies_are_joined_by_row(holders):
    holders, rng = np.array(holders), np.random.default_rng(0)
    keys, sums = (rng.integers(1, 256, (len(holders), width), np.uint8) for width in (16, 8))
    request = pb.PutRequest(keys=keys.tobytes(), checksums=sums.tobytes(), writer="w")
    replies = []
    for shard in range(3):
        held = holders == shard
        assert merges.part_of(request, held.nonzero()[0], admitted=True) == pb.PutRequest(
            keys=keys[held].tobytes(), checksums=sums[held].tobytes(), writer="w", admitted=True
        )
        noisy = np.where(held[:, None], sums, ~sums)
        replies.append(pb.LocateReply(mask=held.tobytes(), checksums=noisy.tobytes(), clock=shard))
    joined, held = merges.located(replies, len(holders)), holders >= 0
    assert joined.mask == held.tobytes() and not joined.clock  # one shard took it for no offer
    assert joined.checksums == (sums * held[:, None]).tobytes()


@given(st.lists(st.tuples(st.sets(st.integers(0, 99)), st.integers(0, 99)), min_size=1))
def test_a_merged_sample_is_complete_up_to_its_highest(shards):
    def sample(prints, highest):
        listed = np.array(sorted(each for each in prints if each <= highest), "<u8")
        return pb.SampleReply(fingerprints=listed.tobytes(), highest=highest)

    merged = merges.samples([sample(*each) for each in shards])
    assert merged == sample(set().union(*(prints for prints, _ in shards)), merged.highest)


@given(st.lists(st.tuples(st.integers(0, 9), st.booleans()), min_size=1))
def test_a_clear_is_erased_only_if_it_is_on_every_shard(shards):
    merged = merges.cleared(
        [
            pb.ClearReply(blocks=count, erased=erased, sources=[{"model": "m", "blocks": count}])
            for count, erased in shards
        ]
    )
    assert merged.erased == all(erased for _, erased in shards)
    assert merged.blocks == merged.sources[0].blocks == sum(count for count, _ in shards)


@pytest.mark.parametrize("crashes", [False, True])
def test_a_hint_is_not_done_if_a_shard_crashed_before_the_flush(crashes):
    node, hint = pb.HelloReply(run_id=b"first"), pb.Hint(erasure_id=b"x" * 8)

    class Shards:
        async def apply(self, *_):
            node.run_id = b"second" if crashes else node.run_id
            return True

        async def flush(self, _):
            return True

    async def apply():
        identity = StoreIdentity(node, list, None)
        return await Participant(identity, Shards(), Modes(float), [], float).apply([hint], 1)

    assert asyncio.run(apply()) == [hint.erasure_id] * (not crashes)


async def echo(seen, value):
    seen.append(value)
    return value


async def read(_, descriptor, padding):
    return os.pread(descriptor.fd, 10, 0), len(padding)


async def fail(_, error):
    raise error


def over_a_channel(work):
    async def run():
        (ours, theirs), seen = socket.socketpair(type=socket.SOCK_SEQPACKET), []
        answering = asyncio.create_task(answer_calls(theirs, seen))
        taking = asyncio.create_task((calling := Calling(ours)).run())
        with theirs:
            await work(calling, seen, theirs)
            answering.cancel()
            await asyncio.wait([answering])
        await taking

    before = psutil.Process().num_fds()
    asyncio.run(run())
    assert psutil.Process().num_fds() <= before


@settings(max_examples=20)
@given(st.lists(st.sampled_from([0, 1, 65_400, 65_536, 1_000_000]), max_size=8))
def test_calls_of_any_size_arrive_whole_and_in_order(sizes):
    values = [bytes([n]) * size for n, size in enumerate(sizes)]

    async def work(calling, seen, _):
        assert await asyncio.gather(*(calling.call(echo, v) for v in values)) == values == seen

    over_a_channel(work)


def test_descriptors_and_errors_cross_and_the_end_fails_every_call(tmp_path):
    async def work(calling, _, theirs):
        (path := tmp_path / "file").write_bytes(b"contents")
        with path.open() as file:  # it is closed long before its turn comes
            calls = [calling.call(read, Descriptor(file.fileno()), bytes(10**6)) for _ in range(3)]
        assert await asyncio.gather(*calls) == [(b"contents", 10**6)] * 3
        for raised, seen in (ProtocolError, ProtocolError), (KeyError, RuntimeError):
            with pytest.raises(seen, match="why"):
                await calling.call(fail, raised("why"))
        with path.open() as file:
            unsent = calling.call(read, Descriptor(file.fileno()), bytes(10**6))
        theirs.shutdown(socket.SHUT_RDWR)
        for call in lambda: unsent, lambda: calling.call(echo, b""):
            with pytest.raises(ConnectionError):
                await call()

    over_a_channel(work)
