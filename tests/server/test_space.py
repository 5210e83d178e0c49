import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from kvstore_server.space import PAGE, Space

SIZE = 16 * PAGE
takes = st.tuples(
    st.lists(st.integers(1, 3 * PAGE), min_size=1, max_size=5), st.sampled_from([1, PAGE])
)


@given(st.lists(takes | st.integers(0, 50), max_size=40))
def test_extents_never_overlap_and_all_space_comes_back(steps):
    space, used, extents = Space(SIZE), np.zeros(SIZE, bool), []
    for step in steps:
        if isinstance(step, tuple):
            lengths, align = np.array(step[0]), step[1]
            offsets = space.take(lengths, align)
            assert not len(offsets) or offsets[0] % align == 0
            for offset, length in zip(offsets, lengths, strict=False):
                assert offset + length <= SIZE and not used[offset : offset + length].any()
                used[offset : offset + length] = True
                extents.append((offset, length))
        elif extents:
            offset, length = extents.pop(step % len(extents))
            space.give(np.array([offset]), np.array([length]))
            used[offset : offset + length] = False
        assert space.used == used.sum()
    space.give(*np.array(extents, np.int64).reshape(-1, 2).T)
    assert space.take(np.array([SIZE]), PAGE).tolist() == [0]


def test_the_emptiest_window_avoids_what_is_fixed():
    space = Space(SIZE)
    space.take(np.array([SIZE]))
    space.give(np.array([2, 4, 10]) * PAGE, np.array([PAGE, PAGE, PAGE]))
    nothing = np.empty(0, np.int64)
    assert space.emptiest_window(3 * PAGE, nothing, nothing, 0, SIZE) == 2 * PAGE
    assert space.emptiest_window(SIZE, np.array([5]), np.array([6]), 0, SIZE) is None
    start = space.emptiest_window(3 * PAGE, np.array([3 * PAGE]), np.array([4 * PAGE]), 0, SIZE)
    assert start // PAGE in (0, 4, 8, 10)
