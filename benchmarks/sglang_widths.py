"""Times an SGLang rank as it loads pages that another width stored, beside whole pages of its own.

See docs/sglang.md.
"""

import contextlib
import itertools
from collections.abc import Iterator
from statistics import median
from time import perf_counter
from typing import Any
from unittest import mock

import numpy as np
import torch

from benchmarks.report import print_table
from kvstore_cli.erasure import erase
from kvstore_client.local import LocalNode
from tests.engines import sglang_pools as pools

ROUNDS = 15  # after one to warm up
LAYERS, HEADS, CHANNELS = 32, 8, 128  # of Llama-3.1-8B
PAGE_TOKENS, LOAD_BYTES = 64, 64 << 20
POOL_TOKENS = 1024  # SGLang cannot make a `page_head` pool with fewer pages than layers
HEAD_AXIS = {"page_first": -2, "layer_first": -2, "page_first_direct": -2, "page_head": 2}
WIDTHS = [(2, 1), (1, 2)]  # of the engine that stores, and of the one that loads


def main() -> None:
    torch.set_num_threads(1)  # its spinning threads would take the cores from the node
    with LocalNode("--ram", "512MiB") as node, pools.server_args(model_path="benchmark"):
        rows = [row(node.address, *case) for case in itertools.product(HEAD_AXIS, WIDTHS)]
    print_table(("layout", "widths", "by head, GB/s", "whole pages, GB/s", "ratio"), rows)


def row(target: str, layout: str, widths: tuple[int, int]) -> list[str]:
    stores, loads = widths
    tokens = LOAD_BYTES * loads // (LAYERS * HEADS * CHANNELS * 2 * torch.bfloat16.itemsize)
    names = [f"{page:064x}" for page in range(tokens // PAGE_TOKENS)]
    order = np.random.default_rng(0).permutation(len(names)).tolist()

    @contextlib.contextmanager
    def attached(pool: Any, width: int, rank: int = 0) -> Iterator[Any]:
        settings = pools.plugin_settings(target) | {"revision": "1"}
        with contextlib.closing(pools.attach(pool, settings, tp_size=width, tp_rank=rank)) as made:
            yield made

    def new_pool(width: int) -> Any:
        shape = LAYERS, POOL_TOKENS, HEADS // width, CHANNELS
        return pools.mha(layout, shape=shape, page=PAGE_TOKENS)

    def pages(pool: Any) -> Iterator[Any]:
        for page in order:
            yield pool.get_data_page(page * PAGE_TOKENS, flat=False).view(torch.int64)

    sources, pool = [new_pool(stores) for _ in range(stores)], new_pool(loads)
    slots, axis = pools.slots(pool, *order), HEAD_AXIS[layout]
    for rank, source in enumerate(sources):
        for page in pages(source):
            page.random_()
        with attached(source, stores, rank) as writer:
            assert all(writer.batch_set_v1(names, slots))
    expected = [
        torch.cat(shares, axis).narrow(axis, 0, pool.head_num)
        for shares in zip(*map(pages, sources), strict=True)
    ]

    def load(reader: Any) -> float:
        for page in pages(pool):
            page.zero_()
        start = perf_counter()
        reader.batch_get_v1(names, slots)
        seconds = perf_counter() - start
        assert all(map(torch.equal, pages(pool), expected)), "it loaded wrong bytes"
        return seconds

    with contextlib.ExitStack() as stack:
        by_head = stack.enter_context(attached(pool, loads))
        with mock.patch("kvstore_client.engines.sglang.heads.of_rank", return_value=None):
            whole = stack.enter_context(attached(pool, loads))
        load(by_head)
        assert all(whole.batch_set_v1(names, slots))
        rounds = [(load(by_head), load(whole)) for _ in range(1 + ROUNDS)][1:]
    erase(target, everything=True)
    rates = [LOAD_BYTES / median(seconds) / 1e9 for seconds in zip(*rounds, strict=True)]
    cells = [f"{rate:.1f}" for rate in rates]
    return [layout, f"{stores} to {loads}", *cells, f"{rates[0] / rates[1]:.2f}"]


if __name__ == "__main__":
    main()
