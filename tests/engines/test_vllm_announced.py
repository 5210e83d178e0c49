"""The record of what an engine has announced, against a host and a router that are plain sets."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvstore import Namespace
from kvstore_client.engines.vllm import announced
from kvstore_client.engines.vllm.announced import Announced, Prompt, Removed

PARTS = 3
LEAVES = [1, 2]


def prompt_of(tokens, files="old"):
    """Each token is a block. `files` changes the keys but not the hashes, as a LoRA's do."""
    hashes = [hash(tuple(tokens[:end])) % 2**64 for end in range(1, len(tokens) + 1)]
    keys = Namespace(files, "uint8", 1).keys(np.repeat(tokens, PARTS))
    return Prompt(np.array(hashes, "u8"), np.array(tokens)[:, None], keys, LEAVES)


class World:
    def __init__(self):
        self.held, self.up, self.now, self.asked = set(), True, 0.0, 0
        self.routed = {}  # by hash: all tokens up to the block's end
        self.record = Announced(self._holds, lambda: self.now)

    def serve(self, tokens, files="old"):
        prompt = prompt_of(tokens, files)
        self.held.update(prompt.keys)
        self.route(self.record.add(prompt))
        return list(prompt.keys)

    def round(self):
        self.asked = 0
        self.route(self.record.round())

    def route(self, steps):
        for change in filter(None, steps):
            assert change.hashes
            if isinstance(change, Removed):
                for name in change.hashes:
                    del self.routed[name]
                continue
            before = () if change.parent_hash is None else self.routed[change.parent_hash]
            for count, name in enumerate(change.hashes, 1):
                assert name not in self.routed
                self.routed[name] = (*before, *change.tokens[:count])

    def believed(self):
        return set(self.routed.values())

    def loadable(self, prompts):
        prefixes = {tuple(tokens[:end]) for tokens in prompts for end in range(1, len(tokens) + 1)}
        return {each for each in prefixes if self.up and self.held.issuperset(prompt_of(each).keys)}

    def _holds(self, keys):
        self.asked += len(keys)
        return np.array([key in self.held for key in keys]) if self.up else None


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.data())
def test_after_a_round_the_router_knows_what_can_be_loaded(data):
    world, prompts, keys = World(), [], []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(announced, "_SEGMENT_TOKENS", 3)
        patch.setattr(announced, "_CALL_KEYS", data.draw(st.sampled_from([1, 10, 1000])))
        for step in data.draw(st.lists(st.sampled_from("sssssllrrruw"), min_size=8, max_size=30)):
            if step == "s":
                prompts.append(data.draw(st.lists(st.integers(1, 2), min_size=1, max_size=8)))
                keys += world.serve(prompts[-1])
            elif step == "l" and keys:
                world.held.discard(data.draw(st.sampled_from(keys)))
            elif step == "u":
                world.up = not world.up
            elif step == "w":
                world.routed.clear()
                world.record.note_wipe()
            elif step == "r":
                world.round()
                world.round()  # the first may only have ended an earlier audit
                assert world.believed() == world.loadable(prompts)
    world.route(world.record.forget_all())
    assert not world.routed and not world.record.size_bytes


@pytest.mark.parametrize(("lost", "left"), [(slice(-7, None), 97), (slice(3), 0), (slice(None), 0)])
def test_eviction_expiry_and_clears_show_without_an_audit(monkeypatch, lost, left):
    monkeypatch.setattr(announced, "_AUDIT_KEYS", 0)
    world = World()
    keys = world.serve(range(100))
    world.round()
    world.round()
    assert (len(world.routed), world.asked) == (100, 1 + len(LEAVES))
    world.held.difference_update(keys[lost])
    world.round()
    assert len(world.routed) == left


@pytest.mark.parametrize("limit", ["MOST_BYTES", "MOST_SEGMENTS", "_MOST_SENTINELS"])
def test_past_a_limit_the_prompt_served_longest_ago_is_removed(monkeypatch, limit):
    world = World()
    for tokens in [1, 1], [1, 2], [1, 3], [1, 2]:
        world.serve(tokens)
    world.round()
    now = {
        "MOST_BYTES": world.record.size_bytes,
        "MOST_SEGMENTS": 3,
        "_MOST_SENTINELS": 3 * len(LEAVES),
    }
    monkeypatch.setattr(announced, limit, now[limit])
    world.serve([1, 4])
    world.round()
    assert world.believed() == {(1,), (1, 1), (1, 2), (1, 4)}


def test_a_prompt_that_the_host_lacks_is_forgotten_unless_its_node_is_down():
    world = World()
    world.serve([1, 2])
    world.serve([1, 3])
    for world.up in False, False, True:
        world.now += 100
        world.round()
    assert len(world.routed) == 3
    world.held.clear()
    for _ in range(2):
        assert world.record.size_bytes
        world.now += 100
        world.round()
    assert not world.record.size_bytes


def test_new_keys_for_the_same_hashes_replace_the_old():
    world = World()
    world.serve([1, 2, 3])
    world.serve([1, 4])
    world.round()
    world.serve([1, 2], files="new")
    world.round()
    assert world.believed() == {(1,), (1, 2)}
