"""A node's usual number of shards, and their memory. `kvstore plan` uses it, on any system."""

from collections.abc import Iterable

# What a shard gets at least, unless --shards says otherwise:
SHARD_CORES = 4  # its loop, and threads that move and encrypt bytes
SHARD_DRIVES = 2  # so that one can note the erasures that the other misses
SHARD_RAM_BYTES = 1 << 30  # of each tenant's, so that the largest blocks fit as well as ever

_STORE_BYTES = 20 << 20  # mostly for its eviction policy
_PROCESS_BYTES = 100 << 20


def usual_count(drives_by_numa_node: Iterable[int], cores: int, least_ram_bytes: int) -> int:
    """The RAM is that of the tenant with the least."""
    by_drives = sum(drives // SHARD_DRIVES for drives in drives_by_numa_node)
    return max(min(by_drives, cores // SHARD_CORES, least_ram_bytes // SHARD_RAM_BYTES), 1)


def further_bytes(shards: int, tenants: int) -> int:
    """The memory that a node takes beyond what it would with one shard and one tenant."""
    return _STORE_BYTES * (tenants * shards - 1) + _PROCESS_BYTES * (shards - 1)
