import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from kvstore import Namespace
from kvstore_cli.traffic.content import Content

KEYS = Namespace("model", "uint8", 1).keys(range(4))
ALL = np.ones(4, bool)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.integers(1, 5000), st.data())
def test_any_flipped_bit_is_found_unless_the_block_was_a_miss(size, data):
    blocks, reader = Content(size).make(KEYS), Content(size)
    assert blocks.shape == (4, size)
    assert reader.count_wrong(KEYS, blocks, ALL) == 0
    blocks[2, data.draw(st.integers(0, size - 1))] ^= 1 << data.draw(st.integers(0, 7))
    assert reader.count_wrong(KEYS, blocks, ALL) == 1
    assert reader.count_wrong(KEYS, blocks, np.arange(4) != 2) == 0


def test_blocks_that_are_swapped_or_shifted_are_wrong():
    content = Content(4096)
    blocks = content.make(KEYS)
    assert content.count_wrong(KEYS, blocks[::-1], ALL) == 4
    assert content.count_wrong(KEYS, np.roll(blocks, 512, axis=1), ALL) == 4
