"""A block is stored in *parts*, which are the same whatever the engine's width and block size.

A part is a *column* of KV heads, for a *span* of 16 tokens, in all layers of one cache group and
pipeline stage. A column is one head, unless the model has over 8 or an odd count. Here is a block
of 32 tokens, in a model with four KV heads:

                 head 0   head 1   head 2   head 3
    span 0     |   0    |   1    |   2    |   3    |      At width 1, the rank moves all eight.
    span 1     |   4    |   5    |   6    |   7    |      At width 2, each rank moves two columns.

Where a kernel packs its tokens, a part is a column of the whole block. Where the cache cannot be
cut by head either, a part is all that one rank has of the block. pages.py decides which.
"""

import math
from collections.abc import Iterable
from functools import cache
from hashlib import sha256
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from kvstore import Keys
from kvstore.arrays import Digests
from kvstore.keys import DIGEST, KEY_BYTES, fingerprints

SPAN_TOKENS = 16  # vLLM's smallest usual block, so every larger one is a whole number of spans
# Widths that divide this share their parts. With more, there would be more keys and smaller copies.
_MOST_COLUMNS = 8


def columns_held(heads: int, shards: int) -> int:
    """Into how many columns a rank cuts its `heads`, if so many ranks have distinct ones."""
    return math.gcd(heads, _MOST_COLUMNS // math.gcd(_MOST_COLUMNS, shards))


class Parts(NamedTuple):
    """How one group's blocks are cut in one stage, and which of their parts a worker holds."""

    stage: int
    group: int
    rows: int  # the spans of a block, or 1 if it is not cut by its tokens
    columns: int  # of all ranks together
    held: range  # of the columns

    @property
    def per_block(self) -> int:
        return self.rows * len(self.held)

    def keys(self, spans: Keys, blocks: int) -> Keys:
        """The keys of the held parts, row by row, given those of the spans of so many blocks.

        A row goes by the key of its last span, and keeps that span's route. So the parts of a
        block go to the same nodes, and a lost node breaks few prompts.
        """
        if not blocks:
            return spans
        step, held = len(spans) // (blocks * self.rows), np.array(self.held)
        rows, names = spans[step - 1 :: step], _names(self.stage, self.group, self.columns)
        lineage = np.repeat(rows.lineage[:, None], len(held), axis=1)
        # Depths help to place a part, so they must not depend on who holds it.
        lineage["depth"] = lineage["depth"] // step * self.columns + held
        # Parents may. A rank's parts form one chain, so that its puts never wait for another's.
        # The fingerprint of a sum is the sum of the fingerprints.
        prints, before = fingerprints(names), spans.lineage["parent"][::step]
        parents = (fingerprints(rows.digests)[:, None] + prints[held - 1]) * (held > 0)
        parents[:, 0] = np.where(before, before + prints[held[-1]], parents[:, 0])
        lineage["parent"] = parents
        digests = (rows.digests[:, None] + names[held]).reshape(-1, 2)
        return Keys(digests, lineage.ravel(), spans.codec)


def of_all_ranks(parts: Iterable[Parts]) -> list[Parts]:
    """The same cuts, once each and with every column held."""
    return sorted({each._replace(held=range(each.columns)) for each in parts}, key=lambda p: p[:-1])


def block_by_block(parts: list[Parts], spans: Keys, blocks: int) -> Keys:
    """The keys of all these parts of the first block, then of the second, and so on."""
    keys = Keys.join(each.keys(spans, blocks) for each in parts)
    numbers = np.concatenate([np.arange(blocks).repeat(each.per_block) for each in parts])
    return keys if len(parts) == 1 else keys[numbers.argsort(kind="stable")]


def last_rows(parts: list[Parts]) -> list[int]:
    """Where among a block's keys each rank's chain may end, whatever the width that stored it."""
    ends = accumulate(each.per_block for each in parts)
    return [
        n for each, end in zip(parts, ends, strict=True) for n in range(end - len(each.held), end)
    ]


@cache
def _names(stage: int, group: int, columns: int) -> Digests:
    """For each column, what is added to a span's key."""
    names = (b"%d %d %d/%d" % (stage, group, column, columns) for column in range(columns))
    return np.frombuffer(b"".join(sha256(name).digest()[:KEY_BYTES] for name in names), DIGEST)
