"""`clear --writer` also takes the blocks that were computed on top of that writer's."""

import numpy as np
import pytest

from kvstore import Keys, Namespace
from kvstore_client import Client
from kvstore_client.routing.descendants import Descendants, sound
from tests.blocks import KIB, contents, eventually, holds
from tests.client.cluster.nodes import holders, target

SPACE = Namespace("test", "uint8", 1)
# Two prompts share 40 blocks. The faulty writer stores blocks 40 to 44 of the first.
TAINTED, SIBLING = SPACE.keys(range(200)), SPACE.keys([*range(40), *range(1000, 1160)])[40:]
NAMED = SPACE.named(["by the faulty writer", "by another"])
ORPHANS = Namespace("other", "uint8", 1).keys(range(9))[5:]
KEYS = Keys.join([TAINTED, SIBLING, NAMED, ORPHANS])
BLOCKS = contents(len(KEYS), KIB)
FAULTY = np.isin(np.arange(len(KEYS)), [*range(40, 45), 360])
GONE = np.isin(np.arange(len(KEYS)), [*range(40, 200), 360])


def fill(where, replicas):
    for writer, rows in ("faulty", FAULTY), ("sound", ~FAULTY):
        with Client(where, replicas=replicas, writer=writer) as client:
            assert client.put(KEYS[rows], BLOCKS[rows]).all() and client.flush()


@pytest.mark.parametrize("gap", [slice(0), slice(44, 100)])
def test_descendants_go_from_every_node_and_across_gaps(three, command, join, gap):
    fill(where := target(three), replicas=1)
    lost = join(three).delete(TAINTED[gap]).sum()
    assert command("clear", "--writer=typo", "--target", where).report["blocks"] == 0
    listed = command("clear", "--writer=faulty", "--list", "--target", where).report
    assert holders(three, KEYS).sum() == len(KEYS) - lost

    clear = command("clear", "--writer=faulty", "--target", where)
    assert clear.status == 0 and clear.report["erased"]
    assert holders(three, KEYS).any(axis=0).tolist() == (~GONE).tolist()
    assert clear.report["sources"] == listed["sources"]
    assert listed["blocks"] == GONE.sum() - lost
    assert [(row["writer"], row["blocks"]) for row in listed["sources"]] == [
        ("faulty", 6 - bool(lost)),
        ("sound", 155 - lost + bool(lost)),
    ]
    data = b"".join((node.drive / "kvstore.data").read_bytes() for node in three)
    assert [BLOCKS[row].tobytes() in data for row in (39, 45, 199)] == [True, False, False]


def test_what_follows_a_block_that_names_no_parent_goes_with_it(three, command, join):
    """As when only some of SGLang's calls say which pages come before theirs."""
    keys = SPACE.keys(range(5))
    keys.lineage["parent"][1] = 0
    assert join(three, writer="faulty").put(keys[:1], BLOCKS[:1]).all()
    assert join(three, writer="sound").put(keys[1:], BLOCKS[1:5]).all()
    assert command("clear", "--writer=faulty", "--target", target(three)).status == 0
    assert not holders(three, keys).any()


def test_a_member_that_was_away_serves_no_descendant(three, command, join):
    fill(where := target(three), replicas=2)
    away = three[holders(three, TAINTED[-1:]).argmax()]
    away.stop()
    assert command("clear", "--writer=faulty", "--target", where).status == 1
    away.start()
    served = holds(join(three, replicas=2), KEYS, BLOCKS)
    assert served[: -len(ORPHANS)].tolist() == (~GONE[: -len(ORPHANS)]).tolist()
    assert not holders(three, KEYS[GONE]).any()


def test_a_near_cache_keeps_no_descendant(four, command, join):
    fill(where := target(four[:3]), replicas=1)
    client = join(four[:3], near=four[3])
    eventually(lambda: holds(client, KEYS, BLOCKS).all() and holders(four[3:], KEYS).all())
    assert command("clear", "--writer=faulty", "--target", where).status == 0
    assert not holders(four, KEYS[GONE]).any()
    assert holds(client, KEYS, BLOCKS).tolist() == (~GONE).tolist()


def test_a_near_cache_keeps_nothing_that_it_read_during_the_search(
    four, command, join, monkeypatch
):
    def is_owed_nothing():
        members = client.stats()[four[0].address]["cluster"]["members"]
        return not any(member["missed_erasures"] for member in members)

    def long_search(descendants):
        eventually(is_owed_nothing)
        four[3].kill()  # it then takes copies again, as it would 15 s after a clear
        four[3].start()
        eventually(lambda: holds(client, KEYS, BLOCKS).all() and holders(four[3:], KEYS).all())
        remove(descendants)

    fill(where := target(four[:3]), replicas=1)
    client, remove = join(four[:3], near=four[3]), Descendants.remove
    eventually(lambda: len(client.stats()[four[0].address]["cluster"]["members"]) == 4)
    monkeypatch.setattr(Descendants, "remove", long_search)
    assert command("clear", "--writer=faulty", "--target", where).status == 0
    assert not holders(four, KEYS[GONE]).any()


def test_a_block_is_sound_only_if_all_before_it_are():
    links = {1: 0, 2: 1, 3: 2, 4: 3, 5: 2, 7: 6, 8: 7, 10: 11, 11: 12, 12: 10}  # 10 to 12 loop
    prints, parents = np.array([*links.items(), (3, 2)], np.uint64).T
    selected = np.arange(len(prints)) >= len(prints) - 2  # 12, and the second copy of 3
    assert sound(prints, parents, selected).tolist() == [1, 2, 5]
