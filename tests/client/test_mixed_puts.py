"""A put that adds to several prompts counts as one put for each."""

import numpy as np
import pytest

from kvstore import Keys, Namespace
from kvstore.keys import prompts_in
from kvstore_client.engines.common import unlinked
from tests.blocks import KIB, chain, contents


def test_another_prompt_begins_wherever_the_depth_does_not_rise():
    long, short = chain(9, "long"), chain(5, "short")
    keys = long[6:8] + short[4:] + long[4:5]
    assert prompts_in(keys.lineage) == [slice(0, 2), slice(2, 3), slice(3, 4)]
    for whole in long, long[1::2], long[3:] + short, chain(100)[:0:-1], long[:0]:
        assert prompts_in(whole.lineage) == [slice(0, len(whole))]


@pytest.mark.parametrize("size", [8 * KIB, 16 * KIB], ids=["not offered", "offered"])
def test_eviction_takes_the_same_blocks_as_after_separate_puts(start_node, connect, size):
    prompts = [chain(length, length) for length in (24, 20, 16, 12)]
    every, filler = Keys.join(prompts), chain(96, "filler")

    def survivors(*, mixed):
        client = connect(start_node(f"--ram={128 * size}", "--eviction=lru"), timeout=20)

        def put(keys):
            assert client.put(keys, contents(len(keys), size)).all()

        for prompt in prompts:
            put(prompt[:-4])
        for place in range(-4, 0):
            steps = [prompt[[place]] for prompt in prompts]
            for keys in [Keys.join(steps)] if mixed else steps:
                put(keys)
        put(filler)
        return client.contains(every)

    held = survivors(mixed=True)
    assert 0 < held.sum() < len(every) and np.array_equal(held, survivors(mixed=False))


def test_an_engines_named_keys_are_one_prompt():
    keys = unlinked(Namespace("m", "d", 1).named(["a", "b", "c"]))
    assert prompts_in(keys.lineage) == [slice(0, 3)]
