"""The node's shards, and whether each would run on the NUMA node of its drives and links."""

import shlex
from collections import Counter

from kvstore import system
from kvstore_server.doctor.drives import Folder
from kvstore_server.doctor.finding import Finding
from kvstore_server.errors import SetupError
from kvstore_server.host import numa
from kvstore_server.sharding.layout import Slice
from kvstore_server.sharding.sizing import SHARD_CORES, SHARD_DRIVES

Homes = dict[str, set[int]]  # the NUMA nodes of some devices, by name


def shards(slices: list[Slice]) -> Finding:
    count, cores = len(slices), system.usable_cores()
    figures = {"shards": count, "cores": cores}
    if count == 1:
        return Finding("shards", "ok", "the node will be one process", figures=figures)
    found = f"the node will have {count} shards, on {cores} cores"
    if any(0 < len(each.drives) < SHARD_DRIVES for each in slices):
        found += "; a shard with one drive fails every flush while that drive is out"
        change = f"lower --shards, or add drives, so that each has {SHARD_DRIVES}"
        return Finding("shards", "warn", found, change, figures)
    if cores < count * SHARD_CORES:
        change = f"lower --shards, or add cores, so that each has {SHARD_CORES}"
        return Finding("shards", "warn", found, change, figures)
    return Finding("shards", "ok", found, figures=figures)


def examine(
    bound: int | None, slices: list[Slice], folders: list[Folder], interfaces: list[str]
) -> Finding:
    """`bound` is --numa-node."""
    if bound is not None:
        try:
            numa.usable_cores(bound)
        except SetupError as error:
            return Finding.refusal("NUMA", error)
    if len(numa.nodes()) < 2:
        return Finding("NUMA", "ok", "this host has one node, so there is nothing to bind")

    drives = {str(folder.path): numa.nodes_of(folder.sysfs_path) for folder in folders}
    devices = drives | {name: numa.nodes_of(numa.SYS / "class/net" / name) for name in interfaces}
    figures = {"devices": {name: sorted(nodes) for name, nodes in devices.items()}}
    if bound is not None:
        used, state = {bound}, f"the node is bound to {bound}"
    elif len(slices) > 1 and (used := {s.numa_node for s in slices if s.numa_node is not None}):
        state = f"shards bind themselves beside their drives, on {_listed(used)}"
    else:
        used, state = set(), "the node is not bound"
    far = {name: nodes for name, nodes in devices.items() if nodes - used}
    far |= {path: nodes for path, nodes in drives.items() if len(nodes) > 1}
    if used and not far:
        return Finding("NUMA", "ok", f"{state}, and no drive or link is elsewhere", figures=figures)

    found = ", ".join([state, *(f"{name} is on {_listed(nodes)}" for name, nodes in far.items())])
    free_shards = len(slices) if bound is None else 0
    return Finding("NUMA", "warn", found, _cure(drives, far, free_shards), figures)


def _cure(drives: Homes, far: Homes, free_shards: int) -> str:
    """`free_shards` is how many shards --numa-node leaves free to bind themselves."""
    if spanning := [path for path, nodes in drives.items() if len(nodes) > 1]:
        return f"give the drives of {', '.join(spanning)} one by one, since it spans sockets"
    counts = Counter(home for nodes in drives.values() for home in nodes)
    if counts and not far.keys() & drives.keys():
        return "set --listen to a link beside the drives"
    homes = sorted(counts or set().union(*far.values()))
    if not homes:
        return "set --numa-node to that of the GPUs or the link that it serves"
    if len(homes) == 1:
        return f"set --numa-node {homes[0]}, and --listen on a link of that node"
    if not counts:
        return "set --numa-node, and --listen on a link of that node"
    if unplaced := [path for path, nodes in drives.items() if not nodes]:
        return f"leave out {', '.join(unplaced)}, on no known socket, so that shards can be bound"
    if min(counts.values()) < SHARD_DRIVES:
        processes = (
            " ".join([f"--numa-node {n}", *(shlex.quote(p) for p in drives if n in drives[p])])
            for n in homes
        )
        return (
            f"give each socket {SHARD_DRIVES} drives, so that it gets a shard, or run one process "
            f"for each, with its own drives and link: {'; '.join(processes)}"
        )
    if free_shards < len(homes):
        return f"set --shards {len(homes)} or more, and no --numa-node, so that shards can be bound"
    return (
        "a socket lacks the free RAM or the cores for its shards: lower --ram, widen the cpuset, "
        "or stop a node that is running"
    )


def _listed(nodes: set[int]) -> str:
    return " and ".join(map(str, sorted(nodes)))
