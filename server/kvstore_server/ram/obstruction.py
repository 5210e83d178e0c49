"""Finds which stalled clients keep a waiter from its room, so that no other is dropped.

Calls that make progress, and the flusher, soon let go of what they hold. What lasts is views, pins
and stalled clients. So a stalled client is in the way if the waiter would fit beside the views and
the pins, but does not fit beside that client's blocks too.
"""

from collections.abc import Sequence

import numpy as np

from kvstore.arrays import Offsets, Sizes, total
from kvstore_server.space import LARGE_BYTES, PAGE, Space

Held = tuple[Offsets, Sizes]


def obstructors(
    arena_bytes: int, wanted: Sizes, views: Held, pins: Held, stalled: Sequence[Held]
) -> list[int]:
    """The positions in `stalled` of those that must go. Those that hold least are spared first."""
    spared = [views]

    def sift(suspects: list[int]) -> list[int]:
        held = [stalled[suspect] for suspect in suspects]
        if _fits(arena_bytes, wanted, spared + held, pins):
            spared.extend(held)
            return []
        half = len(suspects) // 2
        return sift(suspects[:half]) + sift(suspects[half:]) if half else suspects

    if not _fits(arena_bytes, wanted, spared, pins):
        return []
    return sift(sorted(range(len(stalled)), key=lambda suspect: total(stalled[suspect][1])))


def _fits(arena_bytes: int, wanted: Sizes, fixed: list[Held], pins: Held) -> bool:
    """Whether there would be room if nothing else were held. Pinned blocks can move aside."""
    offsets, lengths = np.hstack(fixed)
    offsets, distinct = np.unique(offsets, return_index=True)
    space = Space(arena_bytes)
    ends = offsets + lengths[distinct]
    space.set_holes(np.array((np.append(0, ends), np.append(offsets, arena_bytes))))
    pinned_offsets, pinned_lengths = pins
    if space.free - total(pinned_lengths[~np.isin(pinned_offsets, offsets)]) < total(wanted):
        return False
    wanted = -np.sort(-wanted)
    large = wanted >= LARGE_BYTES
    placed = len(space.take(wanted[large], PAGE)) + len(space.take(wanted[~large]))
    return placed == len(wanted)
