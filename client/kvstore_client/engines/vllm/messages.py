"""What the scheduler and the workers tell each other at each step of the engine."""

from concurrent.futures import Future
from dataclasses import dataclass, field
from operator import add
from typing import Any, NamedTuple, Self

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from kvstore import Keys
from kvstore_client.engines.vllm.parts import Parts

# How long an engine with nothing to compute waits for the store before its next empty step.
# Spinning instead would keep the GIL from the threads that it is waiting for.
IDLE_WAIT_S = 0.005


class WorkerLayout(NamedTuple):
    """How one worker's cache is laid out, which the scheduler cannot see."""

    stage: int
    parts: list[Parts]  # for each cache group that has layers in this worker
    fields: dict[str, Any]  # for the keys, by the names that an operator sees


class Adapter(NamedTuple):
    """A LoRA adapter, with the fingerprint that its files had when a request was looked up."""

    id: int
    name: str
    fingerprint: str


class GroupBlocks(NamedTuple):
    """Blocks of one cache group: their spans' keys, and their places in the engine's cache."""

    group: int
    keys: Keys
    ids: list[int]


@dataclass
class Transfer:
    """One request's blocks, to be loaded or saved by every worker."""

    number: int
    request_id: str
    blocks: list[GroupBlocks]
    adapter: Adapter | None = None
    on_cached_prefix: bool = False  # the request started from the engine's own prefix cache
    promised: bool = False  # a decoder or a keep will be waiting for this save
    continues: bool = False  # the request has saved before, and no save of it has failed
    # Set by the worker. The scheduler sees it only if both are in one process.
    running: Future[None] | None = None


@dataclass
class StepPlan(KVConnectorMetadata):
    number: int
    loads: list[Transfer]
    saves: list[Transfer]
    weights_check: int  # each time that this grows, the workers name their weights
    computes: bool  # the model runs in this step
    may_wait: bool  # nothing else needs the worker, so it may wait for its transfers
    resumable: bool  # the engine can keep the part of a load that came before a failure
    cache_tag: int  # what the workers' puts count for in `kvstore status`


class Loaded(NamedTuple):
    """How a load ended on one worker."""

    request_id: str
    whole: bool
    blocks: int  # that arrived
    seconds: float  # 0 if it never started


class Saved(NamedTuple):
    """How a save ended on one worker."""

    number: int
    whole: bool


class WeightsName(NamedTuple):
    """One worker's weights, as it found them at the start of a step."""

    rank: int
    name: str  # empty for those that the engine started with
    step: int
    check: int  # the last that the worker was asked for


@dataclass
class WorkerReport(KVConnectorWorkerMetadata):
    layouts: list[WorkerLayout] = field(default_factory=list)
    loaded: list[Loaded] = field(default_factory=list)
    saved: list[Saved] = field(default_factory=list)
    weights: list[WeightsName] = field(default_factory=list)
    # Checks of the weights that a later pause or update has made worthless. See epoch.py.
    outdated_checks: list[int] = field(default_factory=list)
    # A rank, and whether its saves for decoders are now falling behind.
    behind: list[tuple[int, bool]] = field(default_factory=list)
    self_test_errors: list[str] = field(default_factory=list)

    def aggregate(self, other: Self) -> "WorkerReport":
        return WorkerReport(*map(add, vars(self).values(), vars(other).values()))
