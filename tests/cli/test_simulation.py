import functools
import itertools

import numpy as np
import pytest

from kvstore.protocol import MAX_KEYS
from kvstore_cli.simulator.simulation import belady, keys_of, simulate
from kvstore_server.eviction.adaptive import Adaptive
from kvstore_server.eviction.lru import Lru

pytestmark = pytest.mark.long


def most_hits(requests, capacity):
    """Tries every set of blocks that could be kept after each request."""

    @functools.cache
    def search(number, held):
        if number == len(requests):
            return 0
        request = requests[number].tolist()
        choices = sorted({*held, *request})
        kept = itertools.combinations(choices, min(capacity, len(choices)))
        hits = len(list(itertools.takewhile(held.__contains__, request)))
        return hits + max(search(number + 1, blocks) for blocks in kept)

    return search(0, ())


@pytest.mark.parametrize("seed", range(20))
def test_belady_is_the_best_that_can_be_done(seed):
    random = np.random.default_rng(seed)
    chains = [[0, 1, 2], [0, 1, 3], [0, 4], [5, 6, 7], [5], [8]]
    requests = [np.array(chains[chain]) for chain in random.integers(6, size=12)]
    capacity = seed % 4 + 1
    assert belady(requests, capacity).sum() == most_hits(requests, capacity)


@pytest.mark.parametrize("policy", [Lru, Adaptive])
@pytest.mark.parametrize("capacity", [1, 100, MAX_KEYS + 5, MAX_KEYS + 10])
def test_a_prompt_keeps_as_much_of_its_head_as_fits(policy, capacity):
    requests = keys_of([np.arange(MAX_KEYS + 10), np.arange(0)] * 2)
    assert simulate(policy, requests, capacity).hits.tolist() == [0, 0, capacity, 0]
