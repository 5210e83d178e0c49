"""The /sys of a two-socket host, as the kernel lays it out."""

import os

from kvstore_server.host import numa


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{text}\n")


class TwoSockets:
    def __init__(self, root, monkeypatch):
        self.root = root
        monkeypatch.setattr(numa, "SYS", root)
        write(root / "devices/system/node/has_cpu", "0-1")
        for node in 0, 1:
            folder = root / f"devices/system/node/node{node}"
            write(folder / "cpulist", f"{min(os.sched_getaffinity(0))},9000-9003")
            amounts = {"MemTotal": 900, "MemFree": 1, "Active(file)": 2, "Inactive(file)": 4}
            lines = (f"Node {node} {name}:   {mib << 10} kB" for name, mib in amounts.items())
            write(folder / "meminfo", "\n".join(lines))

    def drive(self, name, node, width=4):
        port = self.root / f"devices/pci0000:00/{name}-port"
        write(port / "numa_node", node)
        for when, lanes in ("current", width), ("max", 4):
            write(port / f"{when}_link_speed", "32.0 GT/s PCIe")
            write(port / f"{when}_link_width", lanes)
        write(port / f"nvme/{name}/{name}n1/{name}n1p1/partition", 1)
        return port / f"nvme/{name}/{name}n1"

    def link(self, name, node):
        port = self.root / f"devices/pci0000:00/{name}-port"
        write(port / "numa_node", node)
        (port / "net" / name).mkdir(parents=True)
        (self.root / "class/net").mkdir(parents=True)
        (self.root / "class/net" / name).symlink_to(port / "net" / name)

    def array(self, *members):
        folder = self.root / "devices/virtual/block/md0"
        (folder / "slaves").mkdir(parents=True)
        for member in members:
            (folder / "slaves" / member.name).symlink_to(member)
        return folder

    def mount(self, device, folder):
        folder.sysfs_path.parent.mkdir(parents=True, exist_ok=True)
        folder.sysfs_path.symlink_to(device)
        return folder
