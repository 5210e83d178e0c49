"""What a Store in a shard knows of its tenant's Stores in the node's other shards."""

from typing import NamedTuple


class Siblings(NamedTuple):
    """A node of one shard has none."""

    shards: int = 0
    # Their drives: each one's id in hex, or its folder if its label cannot be read.
    drives: frozenset[str] = frozenset()
    block_limit: int = 0  # of all the tenant's Stores together; also set while drives are settled


NO_SIBLINGS = Siblings()
