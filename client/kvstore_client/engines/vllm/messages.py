"""What the scheduler and the workers tell each other at each step of the engine."""

from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from kvstore import Keys

# How long an engine with nothing to compute waits for the store before its next empty step.
# Spinning instead would keep the GIL from the threads that it is waiting for.
IDLE_WAIT_S = 0.005


class Shard(NamedTuple):
    """The slice of the model that a worker caches. Workers with identical caches share one."""

    stage: int
    rank: int


class Layout(NamedTuple):
    """How one worker's cache is laid out, which the scheduler cannot see."""

    shard: Shard
    groups: tuple[int, ...]  # the cache groups that have layers in this worker
    digest: str


class Adapter(NamedTuple):
    """A LoRA adapter, with the fingerprint that its files had when a request was looked up."""

    id: int
    name: str
    fingerprint: str


class Blocks(NamedTuple):
    """Blocks of one cache group: their keys, and their places in the engine's cache."""

    group: int
    keys: Keys
    ids: list[int]


@dataclass
class Transfer:
    """One request's blocks, to be loaded or saved by every worker."""

    number: int
    request_id: str
    blocks: list[Blocks]
    epoch: str
    adapter: Adapter | None
    on_cached_prefix: bool  # the request started from blocks in the engine's own prefix cache
    running: Future[None] | None = None  # set by the worker, on its own copy if it has one


@dataclass
class Step(KVConnectorMetadata):
    loads: list[Transfer]
    saves: list[Transfer]
    epoch: str  # changes whenever earlier blocks must no longer be found
    idle: bool  # nothing is running, so the worker may wait for its transfers
    resumable: bool  # the engine can keep the part of a load that came before a failure


@dataclass
class Report(KVConnectorWorkerMetadata):
    layouts: list[Layout] = field(default_factory=list)
    saved: list[int] = field(default_factory=list)  # each ended save's number, once a worker
    failed: set[str] = field(default_factory=set)  # requests whose load failed
    ended_epochs: set[str] = field(default_factory=set)  # the weights have changed since these

    def aggregate(self, other: Self) -> "Report":
        return Report(
            self.layouts + other.layouts,
            self.saved + other.saved,
            self.failed | other.failed,
            self.ended_epochs | other.ended_epochs,
        )
