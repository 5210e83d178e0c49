"""Paged caches of every shape, for property tests."""

import math
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

PAGES = 6


class Allocation(NamedTuple):
    """Layers that share memory. Its logical axes are the layers, the pages, and a page's own."""

    shape: tuple[int, ...]
    order: list[int]  # of the axes in memory
    padding: list[int]  # unused entries at the end of each axis
    steps: list[int]
    itemsize: int
    offset: int  # in items

    def make(self, random):
        """All of its memory, and its layers."""
        room = [
            n * abs(s) + pad for n, s, pad in zip(self.shape, self.steps, self.padding, strict=True)
        ]
        size = (self.offset + math.prod(room)) * self.itemsize
        memory = np.frombuffer(bytearray(random.bytes(size)), f"i{self.itemsize}")
        padded = memory[self.offset :].reshape([room[axis] for axis in self.order])
        stepped = padded.transpose(np.argsort(self.order))[*(np.s_[::s] for s in self.steps)]
        return memory, list(stepped[*map(slice, self.shape)])


class Plan(NamedTuple):
    allocations: list[Allocation]
    order: list[int]  # of the layers in a block

    def make(self, seed):
        """The memory of each allocation, and the layers."""
        random = np.random.default_rng(seed)
        memory, groups = zip(*(each.make(random) for each in self.allocations), strict=True)
        layers = [layer for group in groups for layer in group]
        return memory, [layers[n] for n in self.order]


@st.composite
def _allocations(draw, reversible):
    page = draw(st.lists(st.sampled_from([1, 2, 3, 8]), max_size=3))
    shape = draw(st.integers(1, 3)), PAGES, *page

    def mostly(usual, *others):
        choices = st.sampled_from([usual] * 5 + [*others])
        return [draw(choices) for _ in shape]

    axes = list(range(len(shape)))
    return Allocation(
        shape,
        draw(st.just(axes) | st.just([1, 0, *axes[2:]]) | st.permutations(axes)),
        mostly(0, 1),
        mostly(1, 2, -1 if reversible else 1),
        draw(st.sampled_from([1, 2, 4, 8])),
        draw(st.sampled_from([0, 0, 1])),
    )


@st.composite
def cache_plans(draw, reversible=False):
    """Some kinds of allocation come several times, as when each layer has its own."""
    kinds = draw(st.lists(_allocations(reversible), min_size=1, max_size=3))
    allocations = draw(st.lists(st.sampled_from(kinds), min_size=1, max_size=5))
    order = list(range(sum(each.shape[0] for each in allocations)))
    return Plan(allocations, draw(st.just(order) | st.permutations(order)))


def page_ids():
    return st.lists(st.integers(0, PAGES - 1), min_size=1, max_size=PAGES)
