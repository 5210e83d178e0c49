"""Reads the nodes' counters and the host's CPU time as a run goes."""

from collections import Counter
from time import monotonic

import psutil

from kvstore_cli.load.records import Snapshot
from kvstore_client.client import Client

POLL_S = 0.25
_STATS_TIMEOUT_S = 1.0
_COUNTERS = "ram_hits", "flash_hits", "read_bytes", "stored_bytes", "refused_blocks"


class CounterReader:
    def __init__(self, client: Client | None) -> None:
        self._client = client
        self._snapshots: list[Snapshot] = []
        self._last: dict[str, Counter[str]] = {}
        self._totals = Counter[str]()

    def read(self) -> None:
        """Takes a snapshot. It adds up each node's increases, so a restart lowers no total."""
        nodes = self._client.stats(timeout=_STATS_TIMEOUT_S) if self._client else {}
        queued = 0
        for address, node in nodes.items():
            if not node["up"]:
                self._totals["node_silences"] += 1
                continue
            now = Counter({name: node[name] for name in _COUNTERS})
            now["cut_blocks"] = node["admission"]["refused_blocks"].get("deadline", 0)
            now["drive_read_bytes"] = sum(drive["read_bytes"] for drive in node["drives"])
            self._totals += now - self._last.get(address, now)
            self._last[address] = now
            queued += node["admission"]["queued_reads"]
        cpu = psutil.cpu_times()
        idle = cpu.idle + cpu.iowait
        busy = cpu.user + cpu.nice + cpu.system + cpu.irq + cpu.softirq + cpu.steal
        host = Counter(cpu_busy_ms=round(1e3 * busy), cpu_idle_ms=round(1e3 * idle))
        self._snapshots.append(Snapshot(monotonic(), self._totals + host, queued))

    def take(self, start: float, end: float) -> list[Snapshot]:
        """The snapshots that cover this time. Earlier ones are dropped."""
        first = max(sum(snapshot.time <= start for snapshot in self._snapshots) - 1, 0)
        del self._snapshots[:first]
        return self._snapshots[: sum(snapshot.time < end for snapshot in self._snapshots) + 1]
