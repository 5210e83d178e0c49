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
        reach = 2 * channel.STAGE_BYTES // pages.block_bytes(group) + 2
        usable = np.arange(1, cache.map.shape[0])
        ids, random = np.union1d(usable[:reach], usable[-reach:]), np.random.default_rng(0)
        try:
            parts = pages.parts_of(group, ids)
            _round_trip(pages.layers[group], parts[random.permutation(len(parts))])
        finally:
            pages.clear(group, ids)


def _round_trip(layers: list[Any], blocks: Paged) -> None:
    """Moves every second part each way. The rest show whether a copy strays."""
    places = np.unravel_index(blocks.ids, blocks.map.shape)
    ids, moved = tuple(torch.tensor(axis).to(layers[0].device) for axis in places), blocks[::2]
    shapes = [layer.shape[len(ids) :] for layer in layers]
    expected = _pattern(len(blocks), blocks.block_bytes, seed=1)
    columns = torch.from_numpy(expected).split([shape.numel() for shape in shapes], dim=1)
    for layer, column, shape in zip(layers, columns, shapes, strict=True):
        layer[ids] = column.to(layer.device).reshape(-1, *shape)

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
