"""Sorts the stretches of a request into kinds, by what may predict their return.

Nothing here says how a kind behaves. That is learned from the traffic, in `returns.py`.
"""

import numpy as np

from kvstore.arrays import Array

# A request is up to four stretches, in this order.
SHARED = 0  # last used by some other request: a system prompt
THREAD = 1  # last used by the request that this one continues
FRESH = 2  # never seen before
TIP = 3  # the last fresh block, which the next turn may replace

_SHAPE = 4, 16, 40, 8  # role, standing, gap, growth
_SHARED_STANDING = 8
KINDS = int(np.prod(_SHAPE))


def kind_of(role: int, turn: int = 0, uses: int = 0, gap: int = 0, growth: int = 0) -> int:
    """A number below KINDS. Each measure is rounded to a power of two.

    `turn` counts the earlier requests of a conversation. Outside one it is 0, and `uses` counts
    those that shared the prefix. `gap` is the time since the last of them, and `growth` is the
    number of fresh blocks.
    """
    if turn:
        standing = turn if turn < 4 else min((turn * turn).bit_length() - 1, _SHARED_STANDING - 1)
    else:
        standing = _SHARED_STANDING + min(uses.bit_length(), 7)
    gap, growth = min(gap.bit_length(), 39), min(growth.bit_length(), 7)
    return ((role * 16 + standing) * 40 + gap) * 8 + growth


def traits(kinds: Array) -> tuple[Array, list[Array]]:
    """Each kind's family, and its value of each trait. Kinds with a value in common share data."""
    role, standing, gap, growth = np.unravel_index(kinds, _SHAPE)
    outside = standing >= _SHARED_STANDING
    family = np.where(role == TIP, 2, (role == FRESH) | ~outside)
    group = 2 * family + outside
    return family, [
        family * 16 + standing,
        group * 8 + growth,
        role * 2 + outside,
        group * 40 + gap,
    ]
