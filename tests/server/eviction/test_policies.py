"""What holds under either policy."""

import numpy as np
import pytest

from benchmarks.traffic import generate
from kvstore import Namespace
from kvstore.namespace import ROUTE_RUN
from kvstore_cli.simulator.simulation import SimulatedNode, ideal_lru, keys_of
from kvstore_server.eviction.adaptive import Adaptive
from kvstore_server.eviction.lru import Lru
from kvstore_server.eviction.tree import orphaned_share
from tests.blocks import where

pytestmark = pytest.mark.long

SPACE = Namespace("m", "d", 1)


@pytest.fixture(params=[Lru, Adaptive])
def node(request):
    return SimulatedNode(request.param, 400)


def prompt(number, blocks=20):
    return SPACE.keys([number] * blocks)


def held(node, keys):
    return node.index.find(keys.digests) != 0


def assert_tail_goes_first(node, keys):
    for number in range(1000, 1200):
        node.serve(prompt(number, 7))
        kept = held(node, keys)
        assert kept[: kept.sum()].all()
    assert not kept.any()


def test_without_reuse_the_oldest_go(node):
    for number in range(300):
        node.serve(prompt(number))
    assert [n for n in range(300) if held(node, prompt(n)).all()] == list(range(280, 300))


def test_a_late_read_ranks_all_of_its_prompt_above_the_requests_since_its_match(node):
    early, later = prompt(0, 50), prompt(1, 10)
    node.put(early)
    node.match(early)
    node.serve(later)
    node.policy.read(slots := node.index.find(early.digests))
    assert node.index.rank[slots].min() > node.index.rank[node.index.find(later.digests)].max()


def test_tails_go_first_when_a_prompt_came_in_several_calls(node):
    keys = prompt(0, 60)
    for call in range(6):
        node.put(keys[call * 10 : call * 10 + 10])
        node.serve(prompt(call + 1))
    assert_tail_goes_first(node, keys)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1), (2, 1, 0)])
@pytest.mark.parametrize("keys", [prompt(0, 60), SPACE.named(map(str, range(60)))])
def test_tails_go_first_when_a_put_was_split(node, keys, order):
    node.policy.offered(keys.digests, node.index.find(keys.digests))
    for share in order:
        node.store(keys[share * 20 : share * 20 + 20])
    node.put(keys)
    assert_tail_goes_first(node, keys)


@pytest.mark.parametrize("keys", [prompt(0, 60), SPACE.named(map(str, range(60)))])
def test_tails_go_first_when_other_requests_came_between_a_prompts_puts(node, keys):
    node.match(keys)
    for call in range(6):
        node.put(keys[call * 10 : call * 10 + 10])
        node.serve(prompt(call + 1))
    assert_tail_goes_first(node, keys)


@pytest.mark.parametrize("named", [False, True])
def test_lru_is_ideal_when_prompts_come_in_pieces(named):
    requests, node, hits = generate("agents", 400), SimulatedNode(Lru, 300), 0
    for request in requests:
        keys = SPACE.named(map(str, request)) if named else SPACE.keys(request)
        hits += (matched := node.match(keys))
        for start in range(matched, len(keys), 16):
            node.put(keys[start : start + 16])
    assert hits == pytest.approx(ideal_lru(requests, 300).sum(), rel=0.005)


def test_a_long_prompt_in_many_puts_keeps_its_head(node):
    node.match(keys := SPACE.named(map(str, range(8000))))
    for start in range(0, len(keys), 40):
        node.put(keys[start : start + 40])
    assert held(node, keys)[:360].all()


def test_reading_only_a_tail_keeps_its_head(node):
    node.serve(keys := prompt(0, 60))
    for number in range(1, 10):
        node.serve(prompt(number))
    node.read(keys[-1:])
    assert_tail_goes_first(node, keys)


@pytest.mark.parametrize("use", ["match", "read", "put"])
@pytest.mark.parametrize("blocks", [1, 20])
def test_a_prefix_in_use_stays(node, use, blocks):
    node.serve(keys := prompt(0, blocks))
    for number in range(1, 600):
        node.serve(prompt(number))
        if number % 5 == 0:
            assert held(node, keys).all()
            getattr(node, use)(keys)


@pytest.mark.parametrize("shape", ["agents", "documents", "recent+turns"])
def test_no_block_outranks_its_parent(node, shape):
    index, orphans = node.index, set()  # a put can evict its own head to make room
    for keys in keys_of(generate(shape, 800)):
        node.serve(keys)
        slots = where(index, lambda slots: index.alive(slots) & (index.depth[slots] > 0))
        parents = index.parents(slots)
        orphans.update(index.fingerprint[slots[parents == 0]].tolist())
        for place in (index.rank[slots] >= index.rank[parents]).nonzero()[0]:
            assert orphans & {*index.fingerprint[[slots[place], parents[place]]].tolist()}
    assert len(orphans) < node.evicted_blocks / 200


def test_recovered_blocks_go_oldest_first_and_tails_first(node):
    node.put(old := prompt(0, 60))
    node.put(newer := prompt(1, 60))
    slots = node.index.find((old + newer).digests)
    node.index.rank[slots] = 1.7e18 + 1e9 * np.arange(120)
    node.policy.recovered()
    for number in range(2, 18):
        node.serve(prompt(number))
    assert held(node, old).tolist() == [True] * 20 + [False] * 40
    assert_tail_goes_first(node, newer)


def test_a_loop_of_parents_does_no_harm(node):
    keys = prompt(0)
    keys.lineage["parent"][0] = keys.lineage["parent"][-1]
    node.put(keys)
    for number in range(1, 10):
        node.serve(prompt(number))
    node.read(keys[5:])
    assert np.isfinite(node.index.rank).all()
    assert orphaned_share(node.index) == 0


def test_orphans_are_the_bytes_behind_a_hole(node):
    node.put(keys := prompt(0, 41))
    node.index.size[node.index.find(keys[31:].digests)] = 3
    node.index.remove(node.index.find(keys[30:31].digests))
    assert orphaned_share(node.index) == 0.5


def test_a_parent_on_another_node_makes_no_orphan(node):
    node.put(prompt(0, 2 * ROUTE_RUN)[ROUTE_RUN:])
    assert orphaned_share(node.index) == 0
    assert orphaned_share(node.index, alone=True) == 1


def test_a_named_keys_parent_may_be_on_another_node(node):
    keys = SPACE.named(["a", "b"])
    keys.lineage["parent"], keys.lineage["depth"] = 1, 5
    node.put(keys)
    assert orphaned_share(node.index) == 0
