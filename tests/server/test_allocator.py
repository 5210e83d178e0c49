"""Room in the arena, with no Store around it."""

import asyncio
import contextlib

import numpy as np
import pytest

from kvstore_server import turns
from kvstore_server.blocks.states import BlockStates
from kvstore_server.eviction.lru import Lru
from kvstore_server.index import Index
from kvstore_server.ram import Allocator, Arena, defragmenter
from kvstore_server.ram import allocator as allocator_module
from kvstore_server.space import LARGE_BYTES, PAGE, footprints
from tests.blocks import KIB, MIB, chain, where


def reserve(allocator, sizes):
    """With as many turns as it takes, but without waiting for any hold to end."""
    return allocator.try_reserve(sizes) or asyncio.run(allocator._reserve_in_turns(sizes))


def fill(arena, size):
    """Fills the arena with blocks whose ranks have nothing to do with their places."""
    count = arena.size // size
    index = Index(count)
    states = BlockStates(index, policy := Lru(index), arena.space, [])
    allocator = Allocator(arena, states, policy)
    with allocator.try_reserve(sizes := np.full(count, size)) as reservation:
        slots = states.add(chain(count), sizes, 0, 0, 0)
        index.rank[slots] = np.random.default_rng(0).random(count)
        reservation.assign(np.arange(count), slots)
    return allocator


@pytest.mark.parametrize(
    ("stored_size", "sizes"),
    [(512, [*range(1, 1000), 3 * MIB]), (32 * KIB, [*[32 * KIB] * 100, 4 * MIB])],
    ids=["packed", "aligned"],
)
def test_the_small_blocks_of_a_put_leave_a_way_for_its_large_one(stored_size, sizes):
    # Nothing is held, so a put that failed here would wait in vain until its deadline.
    with contextlib.closing(Arena(32 * MIB)) as arena:
        reservation = reserve(fill(arena, stored_size), sizes := np.array(sizes))
    assert reservation
    assert np.array_equal(reservation.lengths, footprints(sizes))
    order = reservation.offsets.argsort()
    starts, ends = reservation.offsets[order], (reservation.offsets + reservation.lengths)[order]
    assert starts[0] >= 0 and (starts[1:] >= ends[:-1]).all() and ends[-1] <= arena.size


class Churn:
    """An arena whose blocks are each filled with a byte of their own, under random holds."""

    def __init__(self, arena, rng):
        self.arena, self.rng, self.bytes = arena, rng, np.asarray(arena.memory)
        self.index = index = Index(4096)
        self.states = BlockStates(index, policy := Lru(index), arena.space, [])
        self.allocator = Allocator(arena, self.states, policy)
        self.movable, self.fixed = [], []  # holds; the fixed ones with their offsets

    def put(self, sizes):
        if reservation := reserve(self.allocator, sizes):
            self.fill(reservation, sizes)
        return bool(reservation)

    def fill(self, reservation, sizes):
        with reservation:
            slots = self.states.add(chain(len(sizes), self.rng.random()), sizes, 0, 0, 0)
            self.index.rank[slots] = self.rng.random(len(slots))
            for slot, offset, size in zip(slots, reservation.offsets, sizes, strict=True):
                self.bytes[offset : offset + size] = slot % 251
            reservation.assign(np.arange(len(slots)), slots)

    def hold_anew(self, share, fixed_blocks):
        for hold in self.movable + [hold for hold, _ in self.fixed]:
            hold.release()
        alive = where(self.index)
        self.movable = [self.states.hold(alive[self.rng.random(len(alive)) < share], fixed=False)]
        fixed = self.rng.permutation(alive)[:fixed_blocks]
        self.fixed = [(self.states.hold(fixed), self.index.ram[fixed])]

    def room(self):
        """The most unheld bytes between two fixed blocks, less what padding may take."""
        ((fixed, _),), (movable,) = self.fixed, self.movable
        starts, lengths = self.states.ram_extents(fixed.slots)
        offsets, held = self.states.ram_extents(movable.slots)
        runs = zip(
            [0, *np.sort(starts + lengths)], [*np.sort(starts), self.arena.size], strict=True
        )
        rooms = []
        for start, end in runs:
            inside = held[(offsets >= start) & (offsets < end)]
            mixed = min((inside < LARGE_BYTES).sum(), (inside >= LARGE_BYTES).sum())
            rooms.append(end - start - inside.sum() - PAGE * (mixed + 3 * bool(len(starts))))
        return max(rooms) // PAGE * PAGE

    def holes(self):
        return self.arena.space.holes(0, self.arena.size)

    def check(self):
        index, slots = self.index, where(self.index)
        assert all(index.alive(hold.slots).all() for hold in self.movable)
        assert all(np.array_equal(index.ram[hold.slots], was) for hold, was in self.fixed)
        offsets, lengths = self.states.ram_extents(slots)
        assert not (offsets[lengths >= LARGE_BYTES] % PAGE).any()
        starts, ends = np.sort(np.hstack(((offsets, offsets + lengths), self.holes())))
        assert [0, *ends] == [*starts, self.arena.size]  # blocks and holes tile the arena
        assert self.arena.space.used == lengths.sum()
        for slot, offset in zip(slots, offsets, strict=True):
            assert (self.bytes[offset : offset + index.size[slot]] == slot % 251).all()

    def check_wipe(self):
        """A clear must reach whatever a moved block has left behind."""
        asyncio.run(self.allocator.reservations.wipe_free_space())
        assert not any(self.bytes[start:end].any() for start, end in self.holes().T)


@pytest.mark.parametrize("seed", range(4))
def test_a_put_that_fits_the_unheld_room_is_placed_and_moves_no_fixed_block(seed):
    rng = np.random.default_rng(seed)
    with contextlib.closing(Arena(2 * MIB)) as arena:
        churn = Churn(arena, rng)
        for _ in range(40):
            churn.hold_anew(0, 0)
            least, most = np.sort(rng.choice([2 * KIB, 9 * KIB, 40 * KIB, 200 * KIB], 2))
            for _ in range(4):
                assert churn.put(rng.integers(least, most + 1, 500 * KIB // most))
            churn.hold_anew(rng.choice([0.05, 0.5, 0.9]), rng.choice([0, 0, 1, 5]))
            if (pages := churn.room() // PAGE) > 0:
                pages = rng.choice([pages, rng.integers(pages) + 1])
                cuts = np.unique([0, pages, *rng.integers(pages, size=rng.choice([0, 2, 9]))])
                assert churn.put(np.diff(cuts) * PAGE)
            churn.put(np.array([rng.integers(1, arena.size)]))  # it may not fit, but does no harm
            churn.check()
            churn.check_wipe()


def test_a_waiter_that_cannot_be_served_holds_up_no_other():
    async def wait_in_line(allocator):
        states = allocator._states
        everything = states.hold(slots := where(states.index))
        states.hold(slots[:1])
        hopeless = asyncio.create_task(allocator.reserve(np.array([MIB]), 600))
        small = asyncio.create_task(allocator.reserve(np.array([KIB]), 20))
        await asyncio.sleep(0)
        everything.release()
        assert await small and not hopeless.done()

    with contextlib.closing(Arena(MIB)) as arena:
        asyncio.run(wait_in_line(fill(arena, 64 * KIB)))


@pytest.mark.parametrize("seed", range(4))
def test_blocks_may_come_go_and_be_fixed_between_the_steps_of_making_room(seed, monkeypatch):
    async def put_amid_changes(churn, size):
        job = asyncio.create_task(churn.allocator._reserve_in_turns(np.array([size])))
        wipe = asyncio.create_task(churn.allocator.reservations.wipe_free_space())
        turns_taken = 0
        while not job.done():
            await asyncio.sleep(0)
            assert all(np.array_equal(churn.index.ram[h.slots], was) for h, was in churn.fixed)
            if (turns_taken := turns_taken + 1) % 8 == 0 and turns_taken < 200:
                churn.hold_anew(0, 0)
                churn.states.remove(rng.permutation(where(churn.index))[:3])
                churn.hold_anew(share, rng.choice([0, 0, 1]))
                if reservation := churn.allocator.try_reserve(sizes := np.array([KIB])):
                    churn.fill(reservation, sizes)
        await wipe
        return job.result()

    rng, placed = np.random.default_rng(seed), 0
    with contextlib.closing(Arena(2 * MIB)) as arena:
        churn = Churn(arena, rng)
        for share in 0, 0.3, 0.7:
            churn.hold_anew(0, 0)
            for _ in range(4):
                assert churn.put(rng.integers(2 * KIB, 9 * KIB, 100))
            churn.hold_anew(share, 0)
            with monkeypatch.context() as patch:
                patch.setattr(turns, "_TURN_S", 0)
                patch.setattr(defragmenter, "_STEP_BYTES", 32 * KIB)
                if reservation := asyncio.run(put_amid_changes(churn, 300 * KIB)):
                    churn.fill(reservation, reservation.lengths)
                    placed += 1
            churn.check()
            churn.check_wipe()
    assert placed >= 2


def test_small_puts_do_not_starve_a_large_one_that_takes_turns(monkeypatch):
    async def put_amid_small_puts(allocator):
        job = asyncio.create_task(allocator._reserve_in_turns(np.array([128 * KIB])))
        for turn in range(300):
            await asyncio.sleep(0)
            if job.done():
                return job.result()
            with allocator.try_reserve(sizes := np.full(16, KIB)) as reservation:
                slots = allocator._states.add(chain(16, turn + 1), sizes, 0, 0, 0)
                index.rank[slots] = turn + 1
                reservation.assign(np.arange(16), slots)
        return None

    # A step of the large put evicts less than the small ones take in a turn. They never wait.
    monkeypatch.setattr(turns, "_TURN_S", 0)
    monkeypatch.setattr(allocator_module, "_MOST_VICTIMS", 8)
    monkeypatch.setattr(allocator_module, "in_one_turn", lambda steps: list(steps) is not None)
    with contextlib.closing(Arena(2 * MIB)) as arena:
        allocator = fill(arena, KIB)
        index = allocator._states.index
        assert asyncio.run(put_amid_small_puts(allocator))
        assert index.count > 1600  # and little more was evicted than it needed


def test_a_wipe_during_a_slide_reaches_a_block_that_stuck_out_of_its_stretch(monkeypatch):
    def stretch_with_room(_):
        yield
        return 96 * KIB, 256 * KIB

    with contextlib.closing(Arena(MIB)) as arena:
        churn = Churn(arena, np.random.default_rng(0))
        assert churn.put(np.full(4, 64 * KIB))
        slots = where(churn.index)
        mover, sticking_out = churn.allocator._defragmenter, slots[1:2]
        churn.states.hold(slots[3:])  # it stays, so the slide has a step left after the others move
        monkeypatch.setattr(mover, "_stretch_with_room", stretch_with_room)
        steps = mover.slide(64 * KIB)
        while churn.index.ram[sticking_out] == 64 * KIB:
            next(steps)
        churn.states.remove(sticking_out)
        asyncio.run(churn.allocator.reservations.wipe_free_space())
        list(steps)
        churn.check()
        assert not (churn.bytes == sticking_out).any()
