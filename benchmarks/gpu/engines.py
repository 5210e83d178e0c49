"""vLLM alone, with the store, and with its own CPU offloading.

They run one after another, since by default an engine takes all of a GPU's memory.
"""

import contextlib
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from prometheus_client.multiprocess import MultiProcessCollector

from benchmarks.gpu.traffic import Gaps, Restore, Traffic
from benchmarks.gpu.workload import Workload
from kvstore_client import Client
from kvstore_client.local import LocalNode
from tests.engines.vllm_engine import Engine, EngineError, connector

_LOADED_BYTES = "vllm:kvstore_loaded_bytes"
_LOAD_SECONDS = "vllm:kvstore_load_seconds"
_OFFLOADING_LOADED_BYTES = "vllm:kv_offload_load_bytes"


class Alone(NamedTuple):
    computed_s: float
    from_own_cache_s: float
    gaps: Gaps
    gaps_again: Gaps  # which shows how much a repeat differs


class WithStore(NamedTuple):
    answers: list[list[int]]
    restores: list[Restore]  # with the bytes that the node counted
    load_rate: float  # in bytes a second, by the engine's own counters
    gaps: Gaps
    saved_bytes: int  # as the node counted them while the gaps were timed


def alone(workload: Workload, logs: Path) -> Alone:
    with _start(workload, logs / "alone.log") as (engine, _):
        traffic = Traffic(engine, workload)
        traffic.compute()
        return Alone(
            median(answer.first_token_s for answer in traffic.computed),
            median(answer.first_token_s for answer in traffic.from_own_cache),
            traffic.decode_beside_arrivals(),
            traffic.decode_beside_arrivals(),
        )


def with_store(workload: Workload, logs: Path) -> WithStore:
    with (
        LocalNode("--ram", str(workload.room_bytes)) as node,
        Client(node.address, timeout=60) as client,
        _start(workload, logs / "kvstore.log", connector(node.address)) as (engine, counter),
    ):

        def at_node(name: str) -> int:
            return client.stats()[node.address][name]

        traffic = Traffic(engine, workload)
        traffic.compute()
        traffic.restore(1, lambda: 0)  # to warm up
        bytes_before, seconds_before = counter(_LOADED_BYTES), counter(_LOAD_SECONDS)
        restores = traffic.restore(workload.turns, lambda: at_node("read_bytes"))
        loaded_bytes = counter(_LOADED_BYTES) - bytes_before
        seconds = counter(_LOAD_SECONDS) - seconds_before
        stored_before = at_node("stored_bytes")
        gaps = traffic.decode_beside_arrivals()
        return WithStore(
            [answer.tokens for answer in traffic.from_own_cache],
            restores,
            loaded_bytes / seconds if seconds else 0,
            gaps,
            at_node("stored_bytes") - stored_before,
        )


def offloading_configs(workload: Workload) -> dict[str, dict[str, Any]]:
    """Which of these is quicker depends on the GPU, so both are timed."""
    settings = {
        "defaults": {},
        # Fewer chunks to look up, and a load within the step that needs it, not a step before.
        "tuned": {"block_size": 256, "sync_load_budget_bytes": workload.room_bytes},
    }
    return {
        name: {
            "kv_connector": "OffloadingConnector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {"cpu_bytes_to_use": workload.room_bytes, **extra},
        }
        for name, extra in settings.items()
    }


def with_offloading(workload: Workload, config: dict[str, Any], log: Path) -> list[Restore] | str:
    """The restores, or else why there are none."""
    if workload.device == "cpu":
        return "not run: its worker needs a GPU"
    try:
        with _start(workload, log, config) as (engine, counter):
            traffic = Traffic(engine, workload)
            traffic.compute()
            traffic.restore(1, lambda: 0)  # to warm up
            return traffic.restore(workload.turns, lambda: counter(_OFFLOADING_LOADED_BYTES))
    except EngineError as error:  # such as too little room in /dev/shm
        print(error, file=sys.stderr)
        return f"failed: see {log}"


@contextlib.contextmanager
def _start(
    workload: Workload, log: Path, config: dict[str, Any] | None = None
) -> Iterator[tuple[Engine, Callable[[str], float]]]:
    """Gives the engine, and a function that reads one of its counters."""
    print(f"Starting vLLM, with its log in {log}", file=sys.stderr)
    options: dict[str, Any] = {
        "dtype": workload.dtype,
        "max_model_len": workload.prompt_tokens + 256,
        "kv_transfer_config": config,
    }
    env = {}
    # On a GPU the cache's size is left to vLLM: giving one would change the cache's layout.
    if workload.device == "cpu":
        options |= {"kv_cache_memory_bytes": 2 * workload.room_bytes, "enforce_eager": True}
        env["OMP_NUM_THREADS"] = "1"  # more would spin, and take the node's processor
    with tempfile.TemporaryDirectory() as folder:
        # The counters are read from files, since `LLM.get_metrics` cuts them to whole seconds.
        env["PROMETHEUS_MULTIPROC_DIR"] = folder
        with Engine(workload.model, log, env=env, quick=workload.quick, **options) as engine:
            yield engine, partial(_counter, folder)


def _counter(folder: str, name: str) -> float:
    families = MultiProcessCollector(None, folder).collect()
    return sum(s.value for family in families if family.name == name for s in family.samples)
