import os
import resource
import shutil
import socket
from types import SimpleNamespace

import psutil
import pytest

from kvstore import system
from kvstore_server.doctor import drives, host, network, placement
from kvstore_server.doctor.__main__ import examine
from kvstore_server.doctor.drives import Folder
from kvstore_server.host import numa, room
from kvstore_server.settings import Settings
from kvstore_server.sharding import layout
from tests.server.hosts import TwoSockets, write

MIB = 1 << 20
ONE_PROCESS = [layout.Slice([], 1.0)]


@pytest.fixture
def sockets(tmp_path, monkeypatch):
    return TwoSockets(tmp_path / "sys", monkeypatch)


def troubles(*folders):
    return [(f.status, f"{f.found}; {f.change}") for f in drives.examine(list(folders), False)]


@pytest.mark.parametrize(
    ("free_mib", "running", "status"),
    [(1600, False, "ok"), (1300, False, "warn"), (1100, False, "fail"), (1100, True, "warn")],
)
def test_memory_counts_the_process_and_its_index(monkeypatch, free_mib, running, status):
    monkeypatch.setattr(room, "tightest", lambda _: room.FreeMemory(free_mib * MIB, "here"))
    assert host.memory(Settings(ram="1GiB"), 1, 1, running).status == status


def test_the_kernels_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "PROC", tmp_path)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1024, 4096))
    assert host.open_files().status == "warn"

    write(tmp_path / "sys/fs/aio-nr", 64_000)
    write(tmp_path / "sys/fs/aio-max-nr", 65_536)
    assert host.kernel_aio([1]).status == "ok"
    assert "fs.aio-max-nr=" in host.kernel_aio([3]).change
    assert "need 16,384 events" in host.kernel_aio([100]).found
    assert "need 32,768 events" in host.kernel_aio([50, 50]).found

    write(tmp_path / "self/smaps_rollup", "ShmemPmdMapped:        0 kB")
    assert "shmem_enabled" in host.huge_pages().change
    write(tmp_path / "self/smaps_rollup", "ShmemPmdMapped:     4096 kB")
    write(tmp_path / "meminfo", "HugePages_Free:      512\nHugepagesize:       2048 kB")
    assert "1.0 GiB is reserved" in host.huge_pages().found


def test_drives_on_one_file_system_share_its_space_and_speed(tmp_path):
    size = shutil.disk_usage(tmp_path).free * 3 // 4
    assert troubles(Folder(tmp_path / "a", size)) == []
    full, shared = troubles(Folder(tmp_path / "a", size), Folder(tmp_path / "b", size))
    assert full[0] == "fail" and "free some space" in full[1]
    assert shared[0] == "warn" and "shares a device" in shared[1]


def test_folders_that_the_node_would_refuse(tmp_path):
    write(tmp_path / "foreign/kvstore.data", "someone's notes")
    (tmp_path / "link").symlink_to("a")
    for names, cause in [
        (["foreign"], "not in a format we know"),
        (["foreign/kvstore.data/x"], "Not a directory"),
        (["a", "link"], "listed twice"),
    ]:
        ((status, text),) = troubles(*(Folder(tmp_path / name, MIB) for name in names))
        assert status == "fail" and cause in text


def test_an_unfit_file_system_and_a_narrow_slot(tmp_path, monkeypatch, sockets):
    mounts = [
        SimpleNamespace(mountpoint=p, fstype=t) for p, t in [(tmp_path, "tmpfs"), ("/", "xfs")]
    ]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    folder = sockets.mount(sockets.drive("nvme0", 0, width=2), Folder(tmp_path / "a", MIB))
    memory, slot = troubles(folder)
    assert "tmpfs" in memory[1]
    assert "runs at 32.0 GT/s PCIe x2, and it can do 32.0 GT/s PCIe x4" in slot[1]


def test_the_link_is_weighed_against_the_drives():
    settings = Settings(link_speed="25Gbit/s")
    assert network.link(settings, [], 3e9).status == "ok"
    assert "the link is the limit" in network.link(settings, [], 4.589e9).change
    assert "over no link" in network.link(Settings(), [], 4.589e9).found
    assert network.link(Settings(listen="192.0.2.77:7400"), [], 0).status == "fail"


def test_a_virtual_interfaces_speed_is_not_believed(monkeypatch, sockets):
    address = SimpleNamespace(address="127.0.0.1", family=socket.AF_INET)
    stats = SimpleNamespace(speed=10_000, isup=True)
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: {"eth0": [address]})
    monkeypatch.setattr(psutil, "net_if_stats", lambda: {"eth0": stats})
    sockets.link("eth0", 0)
    assert "--link-speed" in network.link(Settings(), ["eth0"], 0).change
    (sockets.root / "class/net/eth0/device").mkdir()
    assert network.link(Settings(), ["eth0"], 0).found == "it carries 10.0 Gbit/s"


def test_each_socket_gets_its_own_drives(tmp_path, sockets):
    devices = [sockets.drive("nvme0", 0), sockets.drive("nvme1", 1)]
    folders = [Folder(tmp_path / name, MIB) for name in "abc"]
    for number, device in enumerate([*devices, sockets.array(*devices)]):
        folders[number].device = os.makedev(259, number)
        sockets.mount(device, folders[number])
    near, far, both = folders

    assert placement.examine(0, ONE_PROCESS, [near], []).status == "ok"
    assert "set --numa-node 1" in placement.examine(0, ONE_PROCESS, [far], []).change
    assert "set --numa-node 1" in placement.examine(None, ONE_PROCESS, [far], []).change
    split = placement.examine(None, ONE_PROCESS, [near, far], []).change
    assert f"--numa-node 0 {near.path}; --numa-node 1 {far.path}" in split
    assert "spans sockets" in placement.examine(0, ONE_PROCESS, [both], []).change
    assert placement.examine(5, ONE_PROCESS, [], []).status == "fail"
    sockets.link("eth0", 1)
    far_link = placement.examine(0, ONE_PROCESS, [near], ["eth0"])
    assert "eth0 is on 1" in far_link.found and "set --listen" in far_link.change


@pytest.fixture
def findings(tmp_path, monkeypatch):
    """By check, for a node with so many drives, on a host with 20 cores."""
    monkeypatch.setattr(system, "usable_cores", lambda: 20)
    monkeypatch.setattr(drives, "examine", lambda *_, **__: ())  # which would time them

    def run(count, **flags):
        specs = [f"{tmp_path}/d{n}:8MiB" for n in range(count)]
        return {finding.check: finding for finding in examine({"drive": specs} | flags, None)}

    return run


def test_it_counts_the_shards_that_the_node_will_have(findings):
    five, one = findings(10, ram="8GiB"), findings(10, ram="8GiB", shards=1)
    assert (five["shards"].status, five["shards"].figures["shards"]) == ("ok", 5)
    assert "one process" in one["shards"].found
    more = five["memory"].figures["least_bytes"] - one["memory"].figures["least_bytes"]
    assert more == 4 * 120 * MIB
    assert "add drives" in findings(3, shards=2)["shards"].change
    assert "add cores" in findings(12, shards=6)["shards"].change


def test_it_refuses_the_shards_that_the_node_would(findings):
    for found in findings(2, shards=3), findings(0, shards=8, ram="4MiB"):
        (finding,) = found.values()
        assert finding.status == "fail" and "lower --shards" in finding.change


def test_shards_that_bind_themselves_need_no_advice(tmp_path, monkeypatch, findings, sockets):
    devices = {f"d{n}": sockets.drive(f"nvme{n}", n % 2) for n in range(4)}
    monkeypatch.setattr(layout, "_device_of", lambda folder: devices[folder.name])
    monkeypatch.setattr(Folder, "sysfs_path", property(lambda self: devices[self.path.name]))
    monkeypatch.setattr(numa, "available_bytes", lambda _: 4 << 30)

    bound = findings(4, ram="8GiB")["NUMA"]
    assert bound.status == "ok" and "beside their drives, on 0 and 1" in bound.found
    for flags in {"shards": 1}, {"numa_node": 0}:
        assert "--shards 2 or more" in findings(4, ram="8GiB", **flags)["NUMA"].change
    assert "lacks the free RAM" in findings(4, ram="9GiB")["NUMA"].change
    assert "one process for each" in findings(3, ram="8GiB")["NUMA"].change
    devices["d4"] = sockets.drive("nvme4", -1)
    assert "d4, on no known socket" in findings(5, ram="8GiB")["NUMA"].change


def test_a_bad_setting_is_the_one_finding():
    (finding,) = examine({"ram": "lots"}, None)
    assert finding.status == "fail" and "--ram" in finding.found


def test_secrets_that_the_node_would_refuse_are_named(tmp_path):
    (finding,) = examine({"tls_cert": tmp_path / "absent", "tls_key": tmp_path / "key"}, None)
    assert finding.status == "fail" and "cannot read --tls-cert" in finding.found
    assert "kvstore secrets" in next(examine({"listen": "0.0.0.0:7400"}, None)).change
