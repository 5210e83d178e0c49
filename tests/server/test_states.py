"""A block's states, with no bytes and no I/O."""

import numpy as np
import pytest

from kvstore_server.blocks.states import BlockStates
from kvstore_server.eviction.lru import Lru
from kvstore_server.index import Index
from kvstore_server.space import Space
from tests.blocks import chain

KEYS, SIZES = chain(1), np.array([100])


class NotingDrive:
    base = 0

    def __init__(self):
        self.given_back = []

    def erase(self, numbers):
        self.given_back.append("record")

    def free(self, offsets, lengths):
        self.given_back.append((offsets.item(), lengths.item()))


@pytest.fixture
def one_block():
    """Room for one block, and a block in RAM."""
    index, space, drive = Index(1), Space(100), NotingDrive()
    states = BlockStates(index, Lru(index), space, [drive])
    slots = states.add(KEYS, SIZES, 0, 0, 0)
    states.enter_ram(slots, space.take(SIZES))
    return states, slots, space, drive


def test_a_held_block_misses_at_once_but_is_freed_with_its_last_hold(one_block):
    states, slots, space, drive = one_block
    states.queue(slots)
    states.written(slots, np.array([4096]))
    with states.hold(slots):
        with states.hold(slots):
            states.remove(slots)
        assert not states.index.find(KEYS.digests).any() and states.removed(slots).all()
        assert (states.index.room, space.free, drive.given_back) == (0, 0, ["record"])
    assert (states.index.room, space.free, drive.given_back) == (1, 100, ["record", (4096, 100)])
    assert states.removed_blocks == 0


def test_a_queued_block_is_held_until_it_is_skipped(one_block):
    states, slots, _, _ = one_block
    states.queue(slots)
    assert (states.index.held(slots).all(), states.queued_bytes) == (True, 100)
    states.skip(slots)
    assert (states.index.held(slots).any(), states.queued_bytes) == (False, 0)
    assert states.skipped(slots).all() and states.in_ram(slots).all()


def test_a_hold_cannot_be_released_twice(one_block):
    states, slots, _, _ = one_block
    with states.hold(slots), states.hold(slots) as hold:
        pass
    with pytest.raises(AssertionError, match="released already"):
        hold.release()
    assert not states.index.held(slots).any()
