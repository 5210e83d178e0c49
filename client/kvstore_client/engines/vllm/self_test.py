"""At start-up, a worker proves that the client copies the right bytes to and from its cache.

Checksums cannot show that. One is made after a block has been gathered from the cache's layers, and
checked before the block is scattered to them, so a fault in either copy would go unseen.
"""

from typing import Any

import numpy as np
import torch

from kvstore.arrays import Bytes
from kvstore.views import Cursor
from kvstore_client import Paged
from kvstore_client.buffers import channel
from kvstore_client.buffers.staging import as_batch
from kvstore_client.buffers.transfer import Move, hash_all
from kvstore_client.deadline import Deadline
from kvstore_client.engines.vllm.pages import WorkerCache

_TIMEOUT_S = 60.0


@torch.inference_mode()
def self_test(pages: WorkerCache) -> None:
    """Raises if a copy is wrong. It overwrites some blocks, so the cache must still be unused."""
    for group, cache in pages.paged.items():
        # Enough to fill two stages, from both ends of the cache. vLLM reserves block 0.
        reach = 2 * channel.STAGE_BYTES // cache.block_bytes + 2
        usable = np.arange(1, len(cache))
        ids = np.random.default_rng(0).permutation(np.union1d(usable[:reach], usable[-reach:]))
        try:
            _round_trip(pages.layers[group], cache[ids])
        finally:
            pages.clear(group, ids)


def _round_trip(layers: list[Any], blocks: Paged) -> None:
    """Moves every second block each way. The rest show whether a copy strays."""
    ids, moved = torch.from_numpy(blocks.ids).to(layers[0].device), blocks[::2]
    expected = _pattern(len(blocks), blocks.block_bytes, seed=1)
    columns = torch.from_numpy(expected).split([layer[0].numel() for layer in layers], dim=1)
    for layer, column in zip(layers, columns, strict=True):
        layer[ids] = column.to(layer.device).reshape(-1, *layer.shape[1:])

    gathered = bytearray()
    _move(moved, lambda views: gathered.extend(b"".join(views)), writable=False)
    if gathered != expected[::2].tobytes():
        raise RuntimeError("a save would have stored other bytes than the cache holds")

    expected[::2] = arriving = _pattern(len(moved), blocks.block_bytes, seed=2)
    _move(moved, Cursor([arriving.reshape(-1).data]).read_into, writable=True)
    for layer, column in zip(layers, columns, strict=True):
        if not torch.equal(layer[ids].cpu().flatten(1), column):
            raise RuntimeError("a load would have left other bytes in the cache than were stored")


def _move(blocks: Paged, move: Move, *, writable: bool) -> None:
    """As a put or a get does, with `move` in place of the node."""
    batch = as_batch(blocks, len(blocks), Deadline(_TIMEOUT_S), writable=writable)
    try:
        hash_all(batch, np.arange(len(blocks)), move)
    finally:
        batch.finish()


def _pattern(count: int, block_bytes: int, seed: int) -> Bytes:
    return np.random.default_rng(seed).integers(256, size=(count, block_bytes), dtype=np.uint8)
