"""Sorts the stretches of a request into *kinds*, by what may predict their reuse.

A kind is a stretch's role and three rounded measures, packed into one number. Nothing here says how
a kind behaves. That is learned from the traffic, in reuse.py.
"""

import numpy as np
from numpy.typing import NDArray

Kinds = NDArray[np.intp]
Groups = NDArray[np.intp]  # for each kind, the number of a group that it belongs to

# The roles. A request is up to four stretches, in this order.
SHARED = 0  # last used by some other request: a system prompt
CONTINUED = 1  # last used by the request that this one continues
FRESH = 2  # never seen before
LAST = 3  # the last fresh block, which the next turn may replace

_SHAPE = _ROLES, _USE_LEVELS, _GAPS, _GROWTHS = 4, 16, 40, 8
# Use levels below this count a conversation's turns. The rest count a prefix's sharers.
_FIRST_SHARED_LEVEL = 8
KINDS = int(np.prod(_SHAPE))


def kind_of(role: int, turn: int = 0, uses: int = 0, gap: int = 0, growth: int = 0) -> int:
    """A number below KINDS. Each measure is rounded to a power of two.

    `turn` counts the earlier requests of a conversation. Outside one it is 0, and `uses` counts
    those that shared the prefix. `gap` is the time since the last of them, and `growth` is the
    number of fresh blocks.
    """
    if not turn:
        use_level = _FIRST_SHARED_LEVEL + min(uses.bit_length(), 7)
    elif turn < 4:
        use_level = turn
    else:  # two levels for each doubling
        use_level = min((turn * turn).bit_length() - 1, _FIRST_SHARED_LEVEL - 1)
    gap, growth = min(gap.bit_length(), _GAPS - 1), min(growth.bit_length(), _GROWTHS - 1)
    return ((role * _USE_LEVELS + use_level) * _GAPS + gap) * _GROWTHS + growth


def traits(kinds: Kinds) -> tuple[Groups, list[Groups]]:
    """Each kind's family, and its group under each of four traits. A group pools its evidence.

    The families are 0 for a shared prefix, 1 for a conversation or fresh blocks, and 2 for the last
    block. The traits are the use level, the growth, the role and the gap.
    """
    role, use_level, gap, growth = np.unravel_index(kinds, _SHAPE)
    shared = use_level >= _FIRST_SHARED_LEVEL
    family = np.where(role == LAST, 2, (role == FRESH) | ~shared)
    group = 2 * family + shared
    return family, [
        family * _USE_LEVELS + use_level,
        group * _GROWTHS + growth,
        role * 2 + shared,
        group * _GAPS + gap,
    ]
