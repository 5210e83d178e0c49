"""Takes a call's blocks through the codec, in whatever kind of buffer they lie.

A block in one piece of host memory is coded in place. Any other passes through a stage.
"""

import io
from collections.abc import Iterator
from itertools import accumulate, pairwise

import numpy as np

from kvstore.arrays import Positions, Sizes, batches, total
from kvstore.views import Cursor, Views
from kvstore_client.buffers import codec
from kvstore_client.buffers.checks import as_scattered
from kvstore_client.buffers.host import Blocks, Scattered
from kvstore_client.buffers.staging import Batch
from kvstore_client.buffers.transfer import Move, copy_from, hash_all, in_whole
from kvstore_client.deadline import Deadline

_STAGE_BYTES = 2 << 20


def encode_blocks(source: Batch, which: Positions, deadline: Deadline) -> Scattered:
    encoded: list[codec.Stored] = []
    for run in batches(source.sizes.take(which), _STAGE_BYTES):
        deadline.check()  # pages are copied to their stage before a move looks at it
        if (blocks := _in_place(source, which[run])) is None:
            blocks = _new_stage(source.sizes.take(which[run]))
            hash_all(source, which[run], _copy_to(blocks, deadline))
        encoded += (codec.encode(block, deadline) for block in blocks)
    return as_scattered(encoded)


def decode_into(
    stored: list[bytes], out: Batch, which: Positions, deadline: Deadline
) -> Iterator[bool]:
    """Yields whether each block could be decoded."""
    for run in batches(out.sizes.take(which), _STAGE_BYTES):
        in_place = _in_place(out, which[run])
        blocks = in_place or _new_stage(out.sizes.take(which[run]))
        good = [codec.decode(*each, deadline) for each in zip(stored[run], blocks, strict=True)]
        if not in_place:
            hash_all(out, which[run], copy_from(blocks, deadline))
        yield from good


def decoded(stored: bytes, deadline: Deadline) -> bytes | None:
    """None if it cannot be decoded."""
    if not codec.is_encoded(stored):
        return stored
    # A BytesIO lets us fill a `bytes`, and then gives it up without a copy.
    buffer = io.BytesIO(bytes(codec.decoded_size(stored)))
    return buffer.getvalue() if codec.decode(stored, buffer.getbuffer(), deadline) else None


def _in_place(batch: Batch, which: Positions) -> Views | None:
    """One view for each block, if there is such."""
    batch, which = in_whole(batch, which)
    if not isinstance(batch, Blocks):
        return None
    cursor = Cursor(batch.views(which))
    blocks = [cursor.take(size) for size in batch.sizes.take(which).tolist()]
    return [views[0] for views in blocks] if max(map(len, blocks)) == 1 else None


def _new_stage(sizes: Sizes) -> Views:
    stage = np.empty(total(sizes), np.uint8).data
    return [stage[start:stop] for start, stop in pairwise([0, *accumulate(sizes.tolist())])]


def _copy_to(memory: Views, deadline: Deadline) -> Move:
    target = Cursor(memory)

    def move(views: Views) -> None:
        deadline.check()
        Cursor(views).read_into(target.take(sum(map(len, views))))

    return move
