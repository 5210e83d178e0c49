"""How many shards a node has, and each one's drives, NUMA node and share of the RAM."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kvstore import system
from kvstore.units import show_size
from kvstore_server.errors import SetupError
from kvstore_server.host import numa
from kvstore_server.host.folders import nearest_existing
from kvstore_server.security.tenants import Share
from kvstore_server.settings import MAX_SHARDS, MIN_TIER_BYTES, Settings
from kvstore_server.sharding.sizing import SHARD_DRIVES, SHARD_RAM_BYTES, usual_count
from kvstore_server.siblings import Siblings

log = logging.getLogger(__name__)


class Slice(NamedTuple):
    """One shard's part of the node."""

    drives: list[int]  # their numbers, in the order of --drive
    share: float  # of the RAM, the index, the link and the quotas
    numa_node: int | None = None

    def of(
        self, tenant: Share, shards: int = 1, other_drives: frozenset[str] = frozenset()
    ) -> Share:
        """This part of a tenant's share, on a node of so many shards."""
        whole = tenant.settings
        own = {
            "ram": int(whole.ram * self.share),
            "drive": [whole.drive[number] for number in self.drives if whole.drive],
            "max_blocks": max(int(whole.block_limit * self.share), 1),
            "keep_quota": int(whole.keep_limit * self.share),
        }
        return Share(
            whole.model_copy(update=own),
            tenant.pin_bytes and int(tenant.pin_bytes * self.share),
            tenant.bytes_per_s * self.share,
            Siblings(shards - 1, other_drives, whole.block_limit),
        )


def divide(settings: Settings, tenants: Mapping[str, Share]) -> list[Slice]:
    least_ram = min(tenant.settings.ram for tenant in tenants.values())
    by_home = _drives_by_numa_node(settings)
    usual = usual_count(map(len, by_home.values()), system.usable_cores(), least_ram)
    slices = _slices(settings, by_home, settings.shards or min(usual, MAX_SHARDS))
    # The RAM goes by the drives' sizes, so with unequal ones the usual count may be too high.
    while not settings.shards and len(slices) > 1 and _least(least_ram, slices) < SHARD_RAM_BYTES:
        slices = _slices(settings, by_home, len(slices) - 1)
    if (ram := _least(least_ram, slices)) < MIN_TIER_BYTES:
        raise SetupError(
            f"with --shards {len(slices)}, a shard would have {show_size(ram)} of a tenant's RAM, "
            "but needs 1MiB; lower --shards, or raise --ram"
        )
    return _bound_where_ram_allows(slices, settings.ram)


def _slices(settings: Settings, by_home: Mapping[int | None, list[int]], count: int) -> list[Slice]:
    if not settings.drive:
        return [Slice([], 1 / count)] * count
    if count > len(settings.drive):
        raise SetupError(
            f"--shards is {count}, but each shard needs a drive of its own, and there are "
            f"{len(settings.drive)}; lower --shards"
        )
    sizes = np.array([drive.size for drive in settings.drive], float)
    return [
        Slice(drives, float(sizes[drives].sum() / sizes.sum()), home)
        for home, drives in _groups(by_home, count)
    ]


def _least(ram_bytes: int, slices: list[Slice]) -> int:
    """The smallest shard's part of this RAM."""
    return int(ram_bytes * min(each.share for each in slices))


def _drives_by_numa_node(settings: Settings) -> dict[int | None, list[int]]:
    """Under None are those with no one node, and all if there is nothing to choose."""
    choose = settings.numa_node is None and len(numa.nodes()) > 1
    by_home = defaultdict(list)
    for number, drive in enumerate(settings.drive):
        homes = numa.nodes_of(_device_of(drive.folder)) if choose else set()
        by_home[homes.pop() if len(homes) == 1 else None].append(number)
    return by_home


def _device_of(folder: Path) -> Path:
    return numa.block_device(nearest_existing(folder).stat().st_dev)


def _groups(
    by_home: Mapping[int | None, list[int]], count: int
) -> list[tuple[int | None, list[int]]]:
    """So many groups of drives, each with its NUMA node."""
    enough = all(len(drives) >= SHARD_DRIVES for drives in by_home.values())
    if count < len(by_home) or not (
        enough or count > sum(map(len, by_home.values())) // SHARD_DRIVES
    ):
        by_home = {None: [number for drives in by_home.values() for number in drives]}
    counts = dict.fromkeys(by_home, 1)
    for _ in range(count - len(by_home)):
        counts[max(counts, key=lambda home: len(by_home[home]) / (counts[home] + 1))] += 1
    return [
        (home, group.tolist())
        for home, drives in by_home.items()
        for group in np.array_split(drives, counts[home])
    ]


def _bound_where_ram_allows(slices: list[Slice], ram_bytes: int) -> list[Slice]:
    def has_room(home: int) -> bool:
        try:
            numa.usable_cores(home)
        except SetupError:
            return False
        needed = ram_bytes * sum(each.share for each in slices if each.numa_node == home)
        return needed <= numa.available_bytes(home)

    homes = {each.numa_node for each in slices if each.numa_node is not None}
    for home in (unfit := {home for home in homes if not has_room(home)}):
        log.warning(
            "NUMA node %d lacks the cores or the RAM for its shards, which go unbound", home
        )
    return [each._replace(numa_node=None) if each.numa_node in unfit else each for each in slices]
