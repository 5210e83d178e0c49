"""Whether the node would run on the NUMA node that its drives and links are attached to."""

import shlex

from kvstore_server.doctor.drives import Folder
from kvstore_server.doctor.finding import Finding
from kvstore_server.errors import SetupError
from kvstore_server.host import numa


def examine(bound: int | None, folders: list[Folder], interfaces: list[str]) -> Finding:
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
    far = {name: nodes for name, nodes in devices.items() if nodes - {bound}}
    if bound is not None and not far:
        return Finding("NUMA", "ok", f"no drive or link is off node {bound}", figures=figures)

    places = [f"{name} is on {' and '.join(map(str, sorted(on)))}" for name, on in far.items()]
    state = "the node is not bound" if bound is None else f"the node is bound to {bound}"
    return Finding("NUMA", "warn", ", ".join([state, *places]), _cure(drives, far), figures)


def _cure(drives: dict[str, set[int]], far: dict[str, set[int]]) -> str:
    if spanning := [path for path, nodes in drives.items() if len(nodes) > 1]:
        return f"give the drives of {', '.join(spanning)} one by one, since it spans sockets"
    homes = sorted(set().union(*drives.values()) or set().union(*far.values()))
    if not homes:
        return "set --numa-node to that of the GPUs or the link that it serves"
    if len(homes) == 1:
        return f"set --numa-node {homes[0]}, and --listen on a link of that node"
    processes = (
        " ".join([f"--numa-node {home}", *(shlex.quote(p) for p in drives if home in drives[p])])
        for home in homes
    )
    return f"run one process for each socket, with its own drives and link: {'; '.join(processes)}"
