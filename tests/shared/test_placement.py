import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from kvstore import Namespace
from kvstore.placement import Placement

ROUTES = np.random.default_rng(0).integers(1 << 32, size=60_000, dtype=np.uint32)
WEIGHTS = st.dictionaries(
    st.text(max_size=4), st.integers(1 << 20, 1 << 48), min_size=2, max_size=9
)


def ranking(weights, routes=ROUTES[:200], count=99):
    placement = Placement(weights)
    return [[placement.ids[n] for n in row] for row in placement.rank(routes, count).tolist()]


def test_the_vector_in_the_docs():
    routes = np.array([1_000_000_007], np.uint32)
    assert ranking({"a": 1, "b": 1, "c": 2, "d": 4}, routes) == [["c", "d", "a", "b"]]


@given(WEIGHTS)
def test_the_order_of_the_list_does_not_matter(weights):
    assert ranking(weights) == ranking(dict(reversed(weights.items())))


@given(WEIGHTS)
def test_a_node_that_leaves_changes_nothing_among_the_others(weights):
    before, (gone, _) = ranking(weights), weights.popitem()
    assert all(sorted(row) == sorted([*weights, gone]) for row in before)
    assert ranking(weights) == [[name for name in row if name != gone] for row in before]


def test_the_vector_in_the_docs_with_hosts():
    placement = Placement({"a": 1, "b": 1, "c": 2, "d": 4}, {"c": "one", "d": "one"})
    (row,) = placement.rank(np.array([1_000_000_007], np.uint32), 5, replicas=2)
    assert [placement.ids[n] for n in row] == ["c", "a", "d", "b"]


@given(st.lists(st.sampled_from("xxxxyz"), min_size=1, max_size=14), st.integers(1, 4))
def test_owners_are_on_different_hosts_and_push_no_candidate_out(hosts, replicas):
    hosts = {f"node-{n}": host for n, host in enumerate(hosts)}
    weights = dict.fromkeys(hosts, 1)
    placement = Placement(weights, hosts)
    rows = placement.rank(ROUTES[:200], replicas + 3, replicas).tolist()
    for row, plain in zip(rows, ranking(weights), strict=True):
        firsts = {}
        for name in plain:
            firsts.setdefault(hosts[name], name)
        owners = list(firsts.values())[:replicas]
        names = [placement.ids[n] for n in row]
        assert names == [*owners, *(name for name in plain if name not in owners)][: len(row)]
        assert set(plain[: replicas + 3]) <= set(names)
        if replicas == 1 or len(firsts) == 1:
            assert names == plain[: replicas + 3]


def test_load_follows_weight():
    weights = np.arange(1, 9)
    placement = Placement({f"node-{n}": weight << 40 for n, weight in enumerate(weights.tolist())})
    shares = np.bincount(placement.rank(ROUTES, 1)[:, 0]) / len(ROUTES)
    assert np.allclose(shares, weights / weights.sum(), rtol=0.06)


def test_nothing_to_place_or_nowhere_to_place_it():
    assert Placement({}).rank(ROUTES[:3], 2).shape == (3, 0)
    assert Placement({"a": 1}).rank(ROUTES[:0], 2).shape == (0, 1)


def test_chains_with_one_first_block_spread_out_in_runs():
    space, placement = Namespace("m", "uint8", 1), Placement(dict.fromkeys("abcd", 1))
    routes = [space.keys([0, *[chat] * 63]).lineage["route"] for chat in range(400)]
    owners = np.array([placement.rank(chain, 1)[:, 0] for chain in routes])
    assert (owners[:, 1] == owners[:, 1:32].T).all() and (owners[:, 32] == owners[:, 32:].T).all()
    assert np.bincount(owners[:, :32].ravel()).max() < 0.35 * owners[:, :32].size
    assert len(set(space.named(map(str, range(64))).lineage["route"])) == 64


def test_stripes_keep_each_blocks_nodes_and_its_copies_on_different_hosts():
    placement = Placement(
        dict.fromkeys("abcdefgh", 1), dict(zip("abcdefgh", "11223344", strict=True))
    )
    ranks = placement.rank(ROUTES[:1000], 5, replicas=2)
    striped = placement.stripe(ranks, np.arange(1000), replicas=2)
    assert (np.sort(striped) == np.sort(ranks)).all() and (striped != ranks).any()
    assert (placement.hosts[striped[:, 0]] != placement.hosts[striped[:, 1]]).all()
