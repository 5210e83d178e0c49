"""Sorts the stretches of a request into *kinds*, by what may predict their reuse.

Nothing here says how a kind behaves. That is learned from the traffic, in reuse.py.
"""

from math import ceil, log2
from typing import NamedTuple

# The roles. A request is up to four stretches, in this order.
SHARED = 0  # last used by some other request: a system prompt
CONTINUED = 1  # last used by the request that this one continues
FRESH = 2  # never seen before
LAST = 3  # the last fresh block, which the next turn may replace

# Use levels below this count a conversation's turns. The rest count a prefix's sharers.
FIRST_SHARED_LEVEL = 8
LEVELS, GAPS, GROWTHS = 16, 32, 8
MAX_KINDS = 4 * LEVELS * GAPS * GROWTHS


class Traits(NamedTuple):
    """What the history knows of a stretch."""

    role: int
    turn: int = 0  # its conversation's earlier requests; 0 outside a conversation
    uses: int = 0  # how many requests have gone on from it
    gap: float = 0.0  # the usual time between its uses
    growth: int = 0  # how many fresh blocks its request has


class Kind(NamedTuple):
    """The traits, rounded on logarithmic scales."""

    role: int
    use_level: int = 0
    gap: int = 0  # in half octaves; 0 if it has been used only once
    growth: int = 0

    @property
    def hot(self) -> bool:
        """Whether it has come back too often for that to be chance: 3 times whole, or 8 in all."""
        return (
            self.use_level >= (FIRST_SHARED_LEVEL + 4 if self.growth else 3) and self.role < FRESH
        )


def kind_of(traits: Traits, usual_length: float) -> Kind:
    """Growth is set against the usual length of a stretch, so it suits blocks of any size."""
    role, turn, uses, gap, growth = traits
    growth = min(ceil(growth / max(usual_length / GROWTHS, 1)).bit_length(), GROWTHS - 1)
    if turn:  # above the third, two levels for each doubling
        level = turn if turn < 4 else min((turn * turn).bit_length(), FIRST_SHARED_LEVEL) - 1
    elif role < FRESH:
        level = min(FIRST_SHARED_LEVEL + uses.bit_length(), LEVELS - 1)
    else:
        return Kind(role, growth=growth)
    return Kind(role, level, min(1 + int(2 * log2(max(gap, 1))), GAPS - 1), growth)
