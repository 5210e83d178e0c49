"""Looks at all of a node's drives together, before they are divided among its shards.

A shard reads only its own drives. But what one drive has missed is listed on others, which may now
be in other shards. So if any drive is behind, or new, the drives are first *settled*: one process
opens them all, as a node without shards would, and closes them again.
"""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from kvstore.protocol import MAX_BLOCK_BYTES
from kvstore_server.flash.device.drive import Drive
from kvstore_server.flash.format.roster import Roster
from kvstore_server.flash.shrinking import check_start
from kvstore_server.keeping.keep_file import has_outdated_copy
from kvstore_server.security.tenants import Share
from kvstore_server.sharding.layout import Slice
from kvstore_server.siblings import Siblings


class Findings(NamedTuple):
    """Of one tenant's drives."""

    names: list[str]  # as in `Siblings.drives`
    settled: bool


def inspect(
    tenant: str, share: Share, drives: list[Drive], slices: list[Slice], key: bytes | None
) -> Findings:
    """It changes nothing, and raises SetupError if a start would lose blocks."""
    check_start(drives, share.settings, tenant)
    for each in slices if drives else ():
        settings = share.settings.model_copy(
            update={"ram": each.of(share).settings.ram, "max_blocks": share.settings.block_limit}
        )
        check_start([drives[number] for number in each.drives], settings, tenant, shard=True)
    rosters = list(map(_read_roster, drives))
    ids = [drive.files.id for drive in drives]
    agree = all(each in r.names() and not r.owed(each) for r in rosters for each in ids)
    names = [drive.files.id.hex() or str(drive.folder) for drive in drives]
    return Findings(names, agree and not has_outdated_copy(drives, key))


def shares_to_settle(shares: Mapping[str, Share]) -> dict[str, Share]:
    """The same drives and index, with no more RAM than the largest block needs."""

    def lean(share: Share) -> Share:
        whole = share.settings
        limits = {"ram": min(whole.ram, MAX_BLOCK_BYTES), "max_blocks": whole.block_limit}
        siblings = Siblings(block_limit=whole.block_limit)
        return replace(share, settings=whole.model_copy(update=limits), siblings=siblings)

    return {name: lean(share) for name, share in shares.items() if share.settings.drive}


def _read_roster(drive: Drive) -> Roster:
    """It is empty if the drive is new, or cannot be read."""
    roster = Roster(0)
    with contextlib.suppress(OSError), drive.files.inspected() as files:
        for copy in files.read_rosters(mend=False) if files.id else ():
            roster.merge(copy, files.id)
    return roster
