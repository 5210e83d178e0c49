import subprocess
import sys

import pytest

from kvstore import cgroups
from kvstore_server.errors import SetupError
from kvstore_server.host import numa, room
from tests.server.hosts import TwoSockets, write

MIB = 1 << 20

BOUND = """
import os, sys, threading
from pathlib import Path
from kvstore import memory
from kvstore_server.host import numa

threading.Thread(target=threading.Event().wait, daemon=True).start()
numa.SYS = Path(sys.argv[1])
numa.bind(0)
arena = memory.attach_for_writing(memory.create("arena", 1 << 20))
print({len(os.sched_getaffinity(int(thread))) for thread in os.listdir("/proc/self/task")})
print(*(line for line in open("/proc/self/numa_maps") if "memfd:arena" in line))
"""


@pytest.fixture
def host(tmp_path, monkeypatch):
    return TwoSockets(tmp_path / "sys", monkeypatch)


@pytest.mark.skipif(0 not in numa.nodes(), reason="the kernel has no NUMA")
def test_binding_covers_earlier_threads_and_the_arena(host):
    result = subprocess.run(
        [sys.executable, "-c", BOUND, host.root], capture_output=True, text=True
    )
    cores, arena = result.stdout.splitlines()[:2]
    assert cores == "{1}"
    assert "bind:0" in arena or "CAP_SYS_NICE" in result.stderr  # as in a container


def test_a_node_that_cannot_be_used_is_refused(host):
    with pytest.raises(SetupError, match=r"no NUMA node 2 with cores, only \[0, 1\]"):
        numa.bind(2)
    write(host.root / "devices/system/node/node1/cpulist", "9000-9003")
    with pytest.raises(SetupError, match="cpuset"):
        numa.bind(1)


def test_where_devices_are(host):
    near, far = host.drive("nvme0", 0), host.drive("nvme1", 1)
    assert numa.nodes_of(far) == numa.nodes_of(far / "nvme1n1p1") == {1}
    assert numa.nodes_of(host.array(near, far / "nvme1n1p1")) == {0, 1}
    assert numa.nodes_of(host.drive("nvme2", -1)) == numa.nodes_of(host.root / "absent") == set()


def test_a_bound_node_has_only_its_sockets_memory(host):
    room.require(7 * MIB, 1)
    with pytest.raises(SetupError, match=r"only 7\.0 MiB is free on NUMA node 1"):
        room.require(8 * MIB, 1)


V2 = "memory.current", "active_file {0}\ninactive_file {0}"
V1 = "memory.usage_in_bytes", "total_active_file {0}\ntotal_inactive_file {0}"


@pytest.mark.parametrize(
    ("membership", "limit_file", "version"),
    [
        ("0::/", "memory.max", V2),
        ("0::/pods/a:b", "pods/memory.max", V2),
        ("0::/a.service", "a.service/memory.high", V2),
        ("4:memory:/docker/1f\n1:cpu:/\n0::/", "memory/memory.limit_in_bytes", V1),
    ],
)
def test_a_cgroups_limit_counts(tmp_path, monkeypatch, membership, limit_file, version):
    monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(cgroups, "CGROUPS", tmp_path)
    write(cgroups.MEMBERSHIP, membership)
    limit = tmp_path / limit_file
    write(limit, 100 * MIB)
    write(limit.with_name(version[0]), 50 * MIB)
    write(limit.with_name("memory.stat"), version[1].format(10 * MIB))
    room.require(70 * MIB)
    with pytest.raises(SetupError, match=r"70\.0 MiB is free under .* limit of 100\.0 MiB; raise"):
        room.require(71 * MIB)
    write(limit, "max" if version is V2 else 2**63 - 4096)
    assert room.tightest().place == "on this host"
