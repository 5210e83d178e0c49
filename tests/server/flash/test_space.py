"""`Space` against a map of every byte."""

import numpy as np
import pytest

from kvstore_server.space import Space


@pytest.mark.parametrize("seed", range(6))
def test_extents_never_overlap_and_free_bytes_add_up(seed):
    chance, space = np.random.default_rng(seed), Space(1 << 16)
    used, held = np.zeros(space.size, np.int8), []
    for _ in range(200):
        sizes = chance.integers(1, 200, chance.choice([1, 3]))
        lengths = chance.choice(sizes, chance.choice([1, 8, 100]))
        align, least = chance.choice([1, 1, 64]), chance.choice([0, 0, 300])
        offsets = space.take(lengths, int(align), int(least))
        for offset, length in zip(offsets, lengths, strict=False):
            used[offset : offset + length] += 1
            held.append((offset, length))
        assert used.max() <= 1
        assert space.used == used.sum()
        if len(offsets) < len(lengths):
            chance.shuffle(held)
            freed, held = held[:100], held[100:]
            space.give(*np.array(freed).T)
            for offset, length in freed:
                used[offset : offset + length] = 0
