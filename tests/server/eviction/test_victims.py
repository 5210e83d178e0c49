import numpy as np
import pytest

from kvstore import Namespace
from kvstore_server.blocks.states import BlockStates
from kvstore_server.eviction.lru import Lru
from kvstore_server.eviction.victims import Victims
from kvstore_server.index import Index
from kvstore_server.space import Space
from tests.blocks import where


@pytest.mark.parametrize("seed", range(3))
def test_victims_are_the_lowest_ranks_that_nobody_holds(seed):
    random = np.random.default_rng(seed)
    keys = Namespace("m", "d", 1).keys(range(40_000))
    index = Index(len(keys))
    states = BlockStates(index, Lru(index), Space(0), [])
    victims = Victims(index, index.alive, index.rank.take)
    for start in range(0, len(keys), 500):
        new = keys[start : start + 500]
        slots = states.add(new, random.integers(1, 100, 500), 0, 0, 0)
        index.rank[slots] = random.random(500) + start / 10_000
        victims.entered(slots)
        alive = where(index)
        index.rank[random.choice(alive, 200)] += random.random(200)
        hold = states.hold(random.choice(alive, 50, replace=False))

        amount = random.integers(1, 20_000)
        free = np.setdiff1d(alive, hold.slots)
        free = free[index.rank[free].argsort()]
        expected = free[: index.size[free].cumsum().searchsorted(amount) + 1]
        assert victims.take(amount, index.size.take).tolist() == expected.tolist()
        states.evict(expected)
        hold.release()


@pytest.mark.parametrize("held", [False, True])
def test_one_call_looks_at_a_bounded_part_of_a_large_index(monkeypatch, held):
    monkeypatch.setattr(Index, "end", 20_000_001)
    index, looked_at = Index(20_000_000), []
    index.count, tier = index.max_blocks, np.arange(1, 101) * 200_000
    in_tier = np.zeros(index.end, bool)
    in_tier[tier], index.holds[tier], index.rank[tier] = True, held, np.arange(100, 0, -1)

    def member(rows):
        looked_at.append(len(found := in_tier[rows]))
        return found

    victims = Victims(index, member, index.rank.take)
    victims.entered(tier)
    assert victims.take(3, np.ones_like).tolist() == ([] if held else tier[:-4:-1].tolist())
    assert sum(looked_at) < 1_200_000
