"""Reads the nodes' counters and the host's CPU time as a run goes."""

from collections import Counter
from time import monotonic

import psutil

from kvstore_cli.load.records import Reading
from kvstore_client.client import Client

POLL_S = 0.25
_STATS_PATIENCE_S = 1.0
_COUNTERS = "ram_hits", "flash_hits", "read_bytes", "stored_bytes", "refused_blocks"


class Watch:
    def __init__(self, client: Client | None) -> None:
        self._client = client
        self._readings: list[Reading] = []
        self._last: dict[str, Counter[str]] = {}
        self._totals = Counter[str]()

    def read(self) -> None:
        """Sums each node's gains, so that one that restarts or goes quiet takes nothing back."""
        nodes = self._client.stats(timeout=_STATS_PATIENCE_S) if self._client else {}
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
        self._readings.append(Reading(monotonic(), self._totals + host, queued))

    def take(self, start: float, end: float) -> list[Reading]:
        """The readings that cover this time. Earlier ones are dropped."""
        first = max(sum(reading.time <= start for reading in self._readings) - 1, 0)
        del self._readings[:first]
        return self._readings[: sum(reading.time < end for reading in self._readings) + 1]
