"""Refuses a start whose lower limits would drop stored blocks. It changes nothing on the drives.

Each drive notes the limits that it last ran with, and only a limit that has changed since can
refuse. With the same ones a node must always start, though a crash or a drive's return may leave
more records than the index has room for.
"""

import contextlib
from dataclasses import dataclass

from kvstore.arrays import total
from kvstore.units import show_size
from kvstore_server.errors import SetupError
from kvstore_server.flash.device.drive import Drive
from kvstore_server.flash.format.layout import Limits
from kvstore_server.flash.recovery import readable, record_limit
from kvstore_server.settings import Settings
from kvstore_server.space import PAGE, footprints

_NOT_NOTED = Limits(size=0, max_blocks=2**63, ram=2**63)  # which differ from any, and are higher


@dataclass
class _Contents:
    blocks: int = 0
    block_bytes: int = 0
    largest_bytes: int = 0
    fit: bool = True  # within the drive's new size


def check_start(
    drives: list[Drive], settings: Settings, tenant: str, *, shard: bool = False
) -> None:
    """Raises SetupError if one tenant's drives cannot be claimed, or would lose blocks.

    A drive that gives an OSError is passed over, for the start to fail it or to explain.
    """
    before = {drive: limits for drive in drives if (limits := _last_limits(drive))}
    if settings.allow_shrink:
        return
    max_blocks, ram = settings.block_limit, settings.ram - settings.ram % PAGE
    fewer_blocks = any(max_blocks < limits.max_blocks for limits in before.values())
    causes, blocks = [], 0
    for drive, limits in before.items():
        if not (fewer_blocks or ram < limits.ram or drive.size != limits.size):
            continue
        contents, name = _survey(drive), repr(str(drive.files.folder))
        blocks += contents.blocks
        if drive.size != limits.size and not contents.fit:
            earlier = f"; it had {show_size(limits.size)}" if limits.size else ""
            causes.append(
                f"drive {name} holds {show_size(contents.block_bytes)} of blocks, not all of "
                f"which lie within a size of {show_size(drive.size)}{earlier}"
            )
        elif contents.largest_bytes > ram:
            causes.append(
                f"drive {name} holds a block of {show_size(contents.largest_bytes)}, which does "
                f"not fit in {show_size(ram)} of --ram{', which --shards leaves it' * shard}"
            )
    if fewer_blocks and blocks > max_blocks:
        causes.append(
            f"the drives hold {blocks:,} blocks, and the index has room for {max_blocks:,}, by "
            "--max-blocks or else --ram"
        )
    if causes:
        whose = f" of tenant {tenant}, given its share" if tenant else ""
        raise SetupError(
            f"this start would drop stored blocks{whose}: {causes[0]}. Nothing has been changed. "
            "Correct the setting, or start once with --allow-shrink to drop them"
        )


def room_for_stored_blocks(drives: list[Drive], max_blocks: int) -> int:
    """That limit, or the count of the blocks on these drives if it is higher."""
    records = 0
    for drive in drives:
        with contextlib.suppress(OSError), drive.files.inspected() as files:
            records += files.record_limit
    if records <= max_blocks:
        return max_blocks
    return max(max_blocks, sum(_survey(drive).blocks for drive in drives))


def _last_limits(drive: Drive) -> Limits | None:
    """None for a drive that is new or cannot be read."""
    with contextlib.suppress(OSError), drive.files.inspected() as files:
        if files.id:
            return files.read_limits() or _NOT_NOTED
    return None


def _survey(drive: Drive) -> _Contents:
    contents, end = _Contents(), 0
    with contextlib.suppress(OSError), drive.files.inspected() as files:
        for _, records, intact in files.read_records():
            records = records[intact & readable(records, files.data_bytes)]
            sizes, ends = records["size"], records["offset"] + footprints(records["size"])
            contents.blocks += len(records)
            contents.block_bytes += total(sizes)
            contents.largest_bytes = max(contents.largest_bytes, int(sizes.max(initial=0)))
            end = max(end, int(ends.max(initial=0)))
        limit = record_limit(drive, contents.blocks, contents.block_bytes)
        contents.fit = contents.blocks <= limit and end <= drive.data_bytes(limit)
    return contents
