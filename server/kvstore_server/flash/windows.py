"""Chooses the stretch of a drive that costs least to clear."""

import numpy as np

from kvstore.arrays import Array, round_up
from kvstore_server.flash.drive import Drive
from kvstore_server.flash.stripe import Stripe
from kvstore_server.space import PAGE

_BLOCKS_WEIGHED = 1 << 15
_COLDEST_COST = 0.25  # of a byte; the hottest costs 1 more


def choose_window(stripe: Stripe, drive: Drive, wide: int) -> int | None:
    """The start of an aligned window with few and cold blocks, none of them held.

    Emptiness alone would pick the new blocks beside the last window, again and again. A drive
    with many blocks is only searched around the policy's next victims.
    """
    size = drive.space.size
    reach = max(size * _BLOCKS_WEIGHED // max(drive.block_count, 1), 2 * wide)
    victims, _ = stripe.extents(drive, stripe.on(drive, stripe.next_victims()))
    for middle in [0] if reach >= size else [*victims[::256].tolist(), size // 2]:
        low, high = max(middle - reach, 0), min(middle + reach, size)
        if (start := _cheapest(stripe, drive, wide, low, high)) is not None:
            return start
    return None


def _cheapest(stripe: Stripe, drive: Drive, wide: int, low: int, high: int) -> int | None:
    index, slots = stripe.index, stripe.within(drive, low, high)
    starts, lengths = np.hstack((stripe.extents(drive, slots), drive.spare))
    heat, fixed = np.zeros(len(starts)), np.ones(len(starts), bool)
    heat[index.rank[slots].argsort()] = np.linspace(0, 1, len(slots))
    fixed[: len(slots)] = index.holds[slots] > 0
    order = starts.argsort()
    starts, ends = starts[order], (starts + lengths)[order]

    options = np.unique(round_up(np.append(low, ends), PAGE))
    options = options[options + wide <= high]
    first, stop = ends.searchsorted(options, "right"), starts.searchsorted(options + wide)

    def sums(values: Array) -> Array:
        running = np.append(0, values[order].cumsum())
        inside: Array = running[stop] - running[first]
        return inside

    costs = np.where(sums(fixed), np.inf, sums(lengths * (_COLDEST_COST + heat)))
    return int(options[costs.argmin()]) if np.isfinite(costs).any() else None
