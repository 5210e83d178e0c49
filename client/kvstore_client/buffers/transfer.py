"""Moves blocks through any lane, in either direction, and hashes them on the way."""

from collections.abc import Callable, Generator, Iterator

import numpy as np

from kvstore.arrays import Hashes, Positions, batches
from kvstore.moves import PIECE_BYTES, move_large
from kvstore.moves import Move as Move
from kvstore.views import Cursor, Views
from kvstore_client.buffers import shared
from kvstore_client.buffers.host import Blocks, Staged
from kvstore_client.buffers.shared import Extent
from kvstore_client.buffers.staging import Batch, DeviceBlocks, PagesInPlace, Subset
from kvstore_client.deadline import Deadline


def copy_from(memory: Views, deadline: Deadline) -> Move:
    source = Cursor(memory)

    def copy(views: Views) -> None:
        deadline.check()
        source.read_into(views)

    return copy


def with_progress(move: Move, report: Callable[[], None]) -> Move:
    def move_and_report(views: Views) -> None:
        move(views)
        report()

    return move_and_report


def move_and_hash(blocks: Batch, which: Positions, move: Move) -> Iterator[tuple[slice, Hashes]]:
    """Yields each run of `which` that has been moved, with its hashes."""
    blocks, which = in_whole(blocks, which)
    if isinstance(blocks, Staged):
        yield from blocks.transfer(which, move)
        return
    sizes = blocks.sizes.take(which)
    if isinstance(blocks, PagesInPlace) and np.all(sizes > PIECE_BYTES // 2):
        yield from blocks.transfer(which, move)
        return
    for run in batches(sizes, PIECE_BYTES):
        views = blocks.views(which[run])
        if sizes.item(run.start) <= PIECE_BYTES:
            move(views)
            yield run, blocks.hashes(which[run])
            continue
        yield run, np.array([move_large(views, move)], "<u8")


def copy_blocks(
    blocks: list[bytes], out: Batch, which: Positions, deadline: Deadline
) -> Iterator[slice]:
    """Fills `which` of `out` with blocks of those sizes. Yields each run that has been filled."""
    out, which = in_whole(out, which)
    for run in batches(out.sizes.take(which), PIECE_BYTES):
        if isinstance(out, Blocks) and len(blocks[run.start]) <= PIECE_BYTES:
            deadline.check()
            out.fill(which[run], blocks[run])
        else:
            hash_all(out, which[run], copy_from([memoryview(b"".join(blocks[run]))], deadline))
        yield run


def hash_all(blocks: Batch, which: Positions, move: Move) -> Hashes:
    return np.concatenate([hashes for _, hashes in move_and_hash(blocks, which, move)])


def shared_extents(blocks: Batch, which: Positions) -> Generator[Extent, None, None] | None:
    """The blocks as a node on this host can read them in place, if it can. Close it after use."""
    blocks, which = in_whole(blocks, which)
    if isinstance(blocks, DeviceBlocks):
        return blocks.extents(which)
    if isinstance(blocks, Blocks) and shared.any_exist():
        extents = shared.extents_of(blocks.views(which))
        return (extent for extent in extents) if extents else None
    return None


def in_whole(blocks: Batch, which: Positions) -> tuple[Blocks | Staged, Positions]:
    """The same blocks, as part of a batch that is no subset."""
    while isinstance(blocks, Subset):
        which, blocks = blocks.positions.take(which), blocks.whole
    return blocks, which
