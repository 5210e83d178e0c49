"""A node's figures as Prometheus metrics. They are read at each scrape, so no call pays for them.

Each row of a table is a metric's name, the field that it shows, and its meaning. A name that ends
in _total is a counter. docs/monitoring.md lists them all.
"""

import asyncio
import itertools
import os
from collections.abc import AsyncIterator, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from itertools import accumulate
from pathlib import PurePath
from typing import Any, Protocol

from prometheus_client import Metric, ProcessCollector, generate_latest

from kvstore.latency import BOUNDS_S
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_server.monitoring.health import Health, NodeState
from kvstore_server.monitoring.lane_stats import LaneStats

Labels = dict[str, str]
# Where there is a field for each tier, the metric has a `tier` label.
Row = tuple[str, str | dict[str, str], str]

_TRAFFIC: list[Row] = [
    ("hits_total", {"ram": "ram_hits", "flash": "flash_hits"}, "Blocks read."),
    ("misses_total", "misses", "Blocks that a read asked for and did not get."),
    ("read_bytes_total", "read_bytes", "Bytes read by clients."),
    ("stored_blocks_total", "stored_blocks", "Blocks stored."),
    ("stored_bytes_total", "stored_bytes", "Bytes stored."),
    ("matched_blocks_total", "matched_blocks", "Leading blocks that a match found."),
    ("unmatched_blocks_total", "unmatched_blocks", "The other blocks that a match asked for."),
]
_TENANT: list[Row] = [
    *_TRAFFIC,
    ("blocks", "blocks", "Blocks held."),
    ("max_blocks", "max_blocks", "Blocks that the index has room for."),
    ("size_bytes", {"ram": "ram_bytes", "flash": "flash_bytes"}, "Capacity, less failed drives."),
    ("used_bytes", {"ram": "ram_used_bytes", "flash": "flash_used_bytes"}, "Capacity in use."),
    ("unwritten_bytes", "unwritten_bytes", "Bytes in RAM that are on their way to flash."),
    ("pinned_bytes", "pinned_bytes", "Bytes that clients have pinned."),
    ("kept_bytes", "kept_bytes", "Bytes in keeps, such as those of kvstore warm."),
    ("keep_quota_bytes", "keep_quota_bytes", "The most that keeps may take."),
    ("lent_bytes", "lent_bytes", "Bytes in open views."),
    ("evicted_blocks_total", "evicted_blocks", "Blocks that left the node for lack of room."),
    ("cleared_blocks_total", "cleared_blocks", "Blocks dropped by kvstore clear."),
    ("expired_blocks_total", "expired_blocks", "Blocks dropped for passing --max-age."),
    ("corrupt_blocks_total", "corrupt_blocks", "Blocks dropped for failing their checksums."),
    ("shards", "shards", "The node's shards; 0 if it is one process."),
    ("shards_away", "shards_away", "Those that have died, and are not back yet."),
    ("shard_restarts_total", "shard_restarts", "Times that a shard has died."),
    ("orphaned_ratio", "orphaned_share", "Share of the bytes held that follow a missing block."),
]
_CLUSTER: list[Row] = [
    ("replicas", "replicas", "The copies that the cluster keeps of each block; 0 outside one."),
    ("unconfirmed_blocks", "unconfirmed_blocks", "Blocks hidden since a restart."),
]
_SURVEY: list[Row] = [
    ("cluster_blocks", "blocks", "The whole cluster's blocks, each once, from the last survey."),
    ("cluster_short_blocks", "short_blocks", "Those of them that are short of copies."),
    ("survey_age_seconds", "age_s", "The time since that survey, or else since the start."),
]
_ADMISSION: list[Row] = [
    ("headroom", "headroom", "The --headroom setting."),
    ("budget_left_ratio", "budget_left", "Share of capacity / headroom that is not in use."),
    ("queued_reads", "queued_reads", "Reads waiting for a drive."),
]
_RESOURCE: list[Row] = [
    ("capacity_bytes_per_second", "capacity_bytes_per_s", "What a resource can deliver."),
    ("demand_bytes_per_second", "average_bytes_per_s", "Its use, over about 10 s."),
    ("peak_bytes_per_second", "peak_bytes_per_s", "Its busiest second of the last minute."),
]
_DRIVE: list[Row] = [
    ("drive_size_bytes", "size_bytes", "A drive's capacity."),
    ("drive_used_bytes", "used_bytes", "A drive's capacity in use."),
    ("drive_read_bytes_total", "read_bytes", "Bytes read from a drive."),
    ("drive_written_bytes_total", "written_bytes", "Bytes written to a drive, its index included."),
    ("drive_written_today_bytes", "written_today_bytes", "Bytes written since midnight UTC."),
    (
        "drive_write_budget_bytes",
        "write_budget_bytes",
        "The most to write in a day; 0 for no limit.",
    ),
    ("drive_errors_total", "errors", "Reads, writes and syncs that failed."),
    ("drive_failures_total", "failures", "Times that a drive has been taken out."),
    ("drive_speed_bytes_per_second", "bytes_per_s", "What a drive delivers, as measured."),
]
_ADMISSION_STATES = "open", "paced", "closed", "off"
_DRIVE_STATES = "ok", "stalled", "failed", "returning"
_MODES = "on", "read-only", "off"
_REFUSALS = "no_headroom", "no_room", "deadline", "mode", "erased"
_BOUNDS = [*map(str, BOUNDS_S), "+Inf"]
_ADDED_UP = {"process_cpu_seconds", "process_resident_memory_bytes", "process_virtual_memory_bytes"}
_VERSION = version("llm-kvstore")


class Source(Protocol):
    """A node."""

    health: Health

    def pids(self) -> list[int]: ...

    async def lanes(self) -> Mapping[str, LaneStats]: ...

    def tenants(self) -> AsyncIterator[pb.StatsReply]:
        """None while it recovers its drives, and as it stops."""


async def scrape(node: Source, *, named: bool) -> bytes:
    """In Prometheus's text format. It works in short steps, so that calls are served between."""
    page = _MetricsPage()
    page.add("build_info", "Always 1.", {"version": _VERSION}, 1)
    page.add_states("state", "1 for the node's state.", {}, NodeState, node.health.state)
    for name, lane in (await node.lanes()).items():
        _add_lane(page, {"lane": name}, lane)
    aliases = (f"#{number}" for number in itertools.count(1))
    async for stats in node.tenants():
        label = stats.tenant if named else _remove_names(stats, next(aliases))
        _add_tenant(page, {"tenant": label}, stats)
        await asyncio.sleep(0)
    texts = [generate_latest(_OneMetric(metric)) for metric in _of_processes(node.pids())]
    for metric in page.metrics.values():
        await asyncio.sleep(0)
        texts.append(generate_latest(_OneMetric(metric)))
    return b"".join(texts)


def _of_processes(pids: list[int]) -> Iterable[Metric]:
    """Prometheus's usual figures: the first process's, with the others' CPU and memory added."""
    first, *others = (
        {
            metric.name: metric
            for metric in ProcessCollector(pid=partial(str, pid), registry=None).collect()
        }
        for pid in pids
    )
    times = os.times()  # of shards that have ended, so that the counter never falls
    ended = {"process_cpu_seconds": times.children_user + times.children_system}
    for name in _ADDED_UP & first.keys():
        values = (each[name].samples[0].value for each in (first, *others) if name in each)
        total = sum(values, ended.get(name, 0.0))
        first[name].samples[0] = first[name].samples[0]._replace(value=total)
    return first.values()


def _remove_names(stats: pb.StatsReply, alias: str) -> str:
    """Leaves out the models, and returns what to call the tenant."""
    del stats.models[:], stats.caches[:]
    if stats.tenant in ("", "default"):  # nobody chose these names
        return stats.tenant
    for drive in stats.drives:
        drive.path = str(PurePath(drive.path).with_name(alias))
    return alias


@dataclass
class _OneMetric:
    """A collector, so that each metric can be formatted in a step of its own."""

    metric: Metric

    def collect(self) -> Iterable[Metric]:
        return [self.metric]


class _MetricsPage:
    """Gathers samples by metric, as the format wants each metric's together."""

    def __init__(self) -> None:
        self.metrics: dict[str, Metric] = {}

    def metric(self, name: str, meaning: str, kind: str) -> Metric:
        if name not in self.metrics:
            self.metrics[name] = Metric(f"kvstore_{name.removesuffix('_total')}", meaning, kind)
        return self.metrics[name]

    def add(self, name: str, meaning: str, labels: Labels, value: float) -> None:
        kind = "counter" if name.endswith("_total") else "gauge"
        self.metric(name, meaning, kind).add_sample(f"kvstore_{name}", labels, value)

    def add_rows(self, rows: list[Row], labels: Labels, stats: Any, prefix: str = "") -> None:
        for name, fields, meaning in rows:
            if isinstance(fields, str):
                self.add(prefix + name, meaning, labels, getattr(stats, fields))
                continue
            for tier, field in fields.items():
                self.add(prefix + name, meaning, labels | {"tier": tier}, getattr(stats, field))

    def add_states(
        self, name: str, meaning: str, labels: Labels, states: Iterable[str], now: str
    ) -> None:
        for state in states:
            self.add(name, meaning, labels | {"state": str(state)}, state == now)


def _add_lane(page: _MetricsPage, labels: Labels, lane: LaneStats) -> None:
    page.add(
        "connections", "Open connections; on gRPC, attached clients.", labels, lane.connections
    )
    for reason, count in lane.turned_away.items():
        meaning = "Connections and calls that a lane refused or dropped."
        page.add("turned_away_total", meaning, labels | {"reason": reason}, count)
    calls = page.metric("call_seconds", "From a request's arrival to its last reply.", "histogram")
    for method, latency in lane.calls.items():
        series = labels | {"method": method.name}
        for bound, count in zip(_BOUNDS, accumulate(latency.counts), strict=True):
            calls.add_sample(f"{calls.name}_bucket", series | {"le": bound}, count)
        calls.add_sample(f"{calls.name}_count", series, sum(latency.counts))
        calls.add_sample(f"{calls.name}_sum", series, latency.total_s)


def _add_tenant(page: _MetricsPage, labels: Labels, stats: pb.StatsReply) -> None:
    page.add_rows(_TENANT, labels, stats)
    _add_cluster(page, labels, stats)
    admission = stats.admission
    page.add_rows(_ADMISSION, labels, admission)
    meaning = "1 for the state of admission."
    page.add_states("admission_state", meaning, labels, _ADMISSION_STATES, admission.state)
    for reason, count in (dict.fromkeys(_REFUSALS, 0) | dict(admission.refused_blocks)).items():
        meaning = "Blocks that were not stored, or were cut from a read."
        page.add("refused_blocks_total", meaning, labels | {"reason": reason}, count)
    for resource in admission.resources:
        page.add_rows(_RESOURCE, labels | {"resource": resource.name}, resource)
    for model in stats.models:
        named = labels | {"model": model.name}
        page.add_rows(_TRAFFIC, named, model, prefix="model_")
        page.add("model_held_bytes", "Bytes held, in RAM or on flash.", named, model.held_bytes)
        page.add_states("model_state", "1 for a model's mode.", named, _MODES, model.mode)
    for drive in stats.drives:
        place = labels | {"drive": drive.path}
        page.add_rows(_DRIVE, place, drive)
        page.add_states("drive_state", "1 for a drive's state.", place, _DRIVE_STATES, drive.state)


def _add_cluster(page: _MetricsPage, labels: Labels, stats: pb.StatsReply) -> None:
    """A node cannot see whether the others are up. An alert compares these two lists for that."""
    page.add_rows(_CLUSTER, labels, stats.cluster)
    page.add_rows(_SURVEY, labels, stats.cluster.survey)
    own = {"node_id": stats.node_id, "host_id": stats.host_id}
    page.add("node_info", "Always 1. Who this node is to its cluster.", labels | own, 1)
    for member in stats.cluster.members:
        named = labels | {"node_id": member.node_id, "address": member.address}
        if not member.near:
            page.add("member_info", "1 for each member that this node has on record.", named, 1)
        meaning = "Deletes and clears that this node keeps for a member or a near cache."
        page.add("member_missed_erasures", meaning, named, member.missed_erasures)
