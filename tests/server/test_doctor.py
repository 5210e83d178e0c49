import os
import resource
import shutil
import socket
from types import SimpleNamespace

import psutil
import pytest

from kvstore_server.doctor import drives, host, network, placement
from kvstore_server.doctor.__main__ import examine
from kvstore_server.doctor.drives import Folder
from kvstore_server.host import room
from kvstore_server.settings import Settings
from tests.server.hosts import TwoSockets, write

MIB = 1 << 20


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
    assert host.memory(Settings(ram="1GiB"), running).status == status


def test_the_kernels_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "PROC", tmp_path)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1024, 4096))
    assert host.open_files().status == "warn"

    write(tmp_path / "sys/fs/aio-nr", 64_000)
    write(tmp_path / "sys/fs/aio-max-nr", 65_536)
    assert host.kernel_aio(1).status == "ok"
    assert "fs.aio-max-nr=" in host.kernel_aio(3).change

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

    assert placement.examine(0, [near], []).status == "ok"
    assert "set --numa-node 1" in placement.examine(0, [far], []).change
    assert "set --numa-node 1" in placement.examine(None, [far], []).change
    split = placement.examine(None, [near, far], []).change
    assert f"--numa-node 0 {near.path}; --numa-node 1 {far.path}" in split
    assert "spans sockets" in placement.examine(0, [both], []).change
    assert placement.examine(5, [], []).status == "fail"
    sockets.link("eth0", 1)
    assert "eth0 is on 1" in placement.examine(0, [near], ["eth0"]).found


def test_a_bad_setting_is_the_one_finding():
    (finding,) = examine({"ram": "lots"}, None)
    assert finding.status == "fail" and "--ram" in finding.found


def test_secrets_that_the_node_would_refuse_are_named(tmp_path):
    (finding,) = examine({"tls_cert": tmp_path / "absent", "tls_key": tmp_path / "key"}, None)
    assert finding.status == "fail" and "cannot read --tls-cert" in finding.found
    assert "kvstore secrets" in next(examine({"listen": "0.0.0.0:7400"}, None)).change
