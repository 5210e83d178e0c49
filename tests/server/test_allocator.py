"""Room in the arena, with no Store around it."""

import contextlib

import numpy as np
import pytest

from kvstore_server.blocks.states import BlockStates
from kvstore_server.eviction.lru import Lru
from kvstore_server.index import Index
from kvstore_server.ram import Allocator, Arena
from kvstore_server.space import footprints
from tests.blocks import KIB, MIB, chain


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
        reservation = fill(arena, stored_size).try_reserve(sizes := np.array(sizes))
    assert reservation
    assert np.array_equal(reservation.lengths, footprints(sizes))
    order = reservation.offsets.argsort()
    starts, ends = reservation.offsets[order], (reservation.offsets + reservation.lengths)[order]
    assert starts[0] >= 0 and (starts[1:] >= ends[:-1]).all() and ends[-1] <= arena.size
