"""Chooses the window of a drive that costs least to compact: few and cold blocks, none held.

Counting only bytes would pick the new blocks beside the last window, again and again. A drive with
too many blocks to weigh is searched only around those that are next to be evicted.
"""

import numpy as np

from kvstore.arrays import Array, distinct, round_up
from kvstore_server.flash.device.drive import Drive
from kvstore_server.flash.stripe import Stripe
from kvstore_server.index import Slots
from kvstore_server.space import PAGE
from kvstore_server.turns import in_turns, pace

_BLOCKS_WEIGHED = 1 << 14  # about; of more, a sample stands for the rest
_COLDEST_COST = 0.25  # of a byte in a window, at the lowest priority; the highest costs 1 more
_KEPT_HEAT = 8  # a kept block costs this much more, since it has to be moved


async def choose_window(stripe: Stripe, drive: Drive, width: int) -> int | None:
    """Its start. Nobody else may be compacting the drive."""
    size, directory = drive.space.size, stripe.states.drive_directories[drive.number]
    reach = max(size * 2 * _BLOCKS_WEIGHED // max(drive.block_count, 1), width)
    first, anywhere, last = directory.where_to_look(size, width)
    middles = [anywhere]
    if reach < size:
        await pace()
        victims, _ = stripe.extents(drive, stripe.on(drive, stripe.next_victims()))
        middles[:0] = victims[(victims >= first) & (victims < last)][::256].tolist()
    for middle in middles:
        low, high = max(middle - reach, first), min(middle + reach, last)
        slots, grain = await _sample(stripe, drive, low, high)
        directory.note_window(width)
        if (start := _cheapest_window(stripe, drive, slots, grain, width, low, high)) is not None:
            return start
    directory.forget()  # so that the next try may look anywhere
    return None


async def _sample(stripe: Stripe, drive: Drive, low: int, high: int) -> tuple[Slots, int]:
    """The blocks in a range that are held or lie on a multiple of a *grain*, and that grain."""
    directory = stripe.states.drive_directories[drive.number]
    parts = [slots async for slots in in_turns(directory.blocks(low, high)) if len(slots)]
    grain = 1 if sum(map(len, parts)) <= _BLOCKS_WEIGHED else (high - low) // _BLOCKS_WEIGHED
    sample: list[Slots] = [np.empty(0, np.intp)]
    async for slots in in_turns(parts):
        starts, lengths = stripe.extents(drive, slots)
        sample.append(slots[(-starts % grain < lengths) | stripe.index.held(slots)])
    await pace()
    return directory.still_in(distinct(np.concatenate(sample)), low, high), grain


def _cheapest_window(
    stripe: Stripe, drive: Drive, slots: Slots, grain: int, width: int, low: int, high: int
) -> int | None:
    index = stripe.index
    # The blocks' extents come first, and then the drive's spare room, which must stay where it is.
    starts, lengths = np.hstack((stripe.extents(drive, slots), drive.spare))
    heat, fixed = np.zeros(len(starts)), np.ones(len(starts), bool)
    heat[stripe.states.policy.priority(slots).argsort()] = np.linspace(0, 1, len(slots))
    heat[: len(slots)][index.kept[slots]] = _KEPT_HEAT
    fixed[: len(slots)] = index.held(slots)
    order = starts.argsort()
    starts, ends = starts[order], (starts + lengths)[order]

    options = round_up(np.append(low, ends), PAGE)  # a window starts where a block ends
    options = options[options + width <= high]
    first, stop = ends.searchsorted(options, "right"), starts.searchsorted(options + width)

    def sum_in_each_window(values: Array) -> Array:
        running = np.append(0, values[order].cumsum())
        sums: Array = running[stop] - running[first]
        return sums

    costs = sum_in_each_window(lengths.clip(min=grain) * (_COLDEST_COST + heat))
    costs[sum_in_each_window(fixed) > 0] = np.inf
    return int(options[costs.argmin()]) if np.isfinite(costs).any() else None
