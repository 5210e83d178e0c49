"""Times vLLM with the store, with none, and with LMCache in front of Valkey, taking turns."""

import contextlib
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import redis
import torch

from benchmarks.report import print_table, verdict
from tests.blocks import eventually
from tests.engines.programs import LMCacheServer, valkey
from tests.engines.vllm_engine import (
    BLOCK_TOKENS,
    SMOL,
    SMOL_OPTIONS,
    SMOL_TOKEN_VALUES,
    Engine,
    connector,
)
from tests.engines.vllm_store import Store

# Models are served in bfloat16, but on a CPU that lacks it this would run for most of an hour.
DTYPE = "bfloat16" if torch.cpu._is_avx512_bf16_supported() else "float32"
TOKEN_BYTES = SMOL_TOKEN_VALUES * getattr(torch, DTYPE).itemsize
TOKENS = 4000
STORED_BYTES = TOKENS // BLOCK_TOKENS * BLOCK_TOKENS * TOKEN_BYTES
RESTORES = 7
MISSES = 12
DECODED = 8  # tokens, after each miss
SETTLE_S = 1.2  # an engine's processes spin for a second after their last request

# The same for every engine.
_TUNING = {
    "OMP_NUM_THREADS": str(os.cpu_count()),
    # Without these, spinning threads and fresh pages add up to 200 ms to a step at random.
    "OMP_WAIT_POLICY": "passive",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(4 << 30),
}
_random = np.random.default_rng(0)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, Store("--ram", "1GiB") as store:
        logs, configs = Path(folder), {"none": None, "kvstore": connector(store.address)}
        # In one process, a request ends only once its save has, so all of that is counted.
        with engines_for(configs, logs, processes=False) as engines:
            cold, ratios = time_misses(engines["none"], engines["kvstore"], store)
        with contextlib.ExitStack() as stack:
            lmcache = LMCache(stack, logs)
            configs["lmcache"] = lmcache.server.connector
            with engines_for(configs, logs, processes=True) as engines:
                first_token = time_restores(engines, store, lmcache)
    report(first_token, cold, ratios)


@contextlib.contextmanager
def engines_for(configs: dict[str, Any], logs: Path, processes: bool) -> Iterator[dict[str, Any]]:
    env = _TUNING | {"VLLM_ENABLE_V1_MULTIPROCESSING": str(int(processes))}
    options = SMOL_OPTIONS | {"dtype": DTYPE}
    with contextlib.ExitStack() as stack:
        engines = {
            name: stack.enter_context(
                Engine(SMOL, logs / name, env=env, kv_transfer_config=config, **options)
            )
            for name, config in configs.items()
        }
        yield {name: engine.wait() for name, engine in engines.items()}


def time_restores(engines: dict[str, Any], store: Store, lmcache: "LMCache") -> dict[str, float]:
    prompt = new_prompt()
    expected = {engine.generate(prompt, 1).tokens[0] for engine in engines.values()}
    eventually(lambda: lmcache.valkey.dbsize() == TOKENS // BLOCK_TOKENS, 60)
    seconds = defaultdict(list)
    for _ in range(1 + RESTORES):
        for name, engine in engines.items():
            if name != "none":  # which keeps its own cache, to time all but the restore
                engine.forget_and_warm_up()
            lmcache.server.empty_its_ram()
            time.sleep(SETTLE_S)
            sent = store.figure("read_bytes") + lmcache.bytes_sent()
            answer = engine.generate(prompt, 1)
            sent = store.figure("read_bytes") + lmcache.bytes_sent() - sent
            assert {*answer.tokens} == expected, f"{name} gave another token"
            assert sent // STORED_BYTES == (name != "none"), f"{name} read {sent} bytes"
            seconds[name].append(answer.first_token_s)
    return {name: median(times[1:]) for name, times in seconds.items()}


def time_misses(plain: Any, ours: Any, store: Store) -> tuple[float, list[float]]:
    cold, ratios = [], []
    for turn in range(1 + MISSES):
        prompt, answers = new_prompt(), {}
        with store.traffic() as traffic:
            for engine in (plain, ours) if turn % 2 else (ours, plain):
                answers[engine] = engine.generate(prompt, DECODED)
                engine.forget_and_warm_up()
        assert (traffic.read, traffic.stored) == (0, STORED_BYTES)
        cold.append(answers[plain].first_token_s)
        ratios.append(answers[ours].total_s / answers[plain].total_s)
    return median(cold[1:]), ratios[1:]


def report(first_token: dict[str, float], cold: float, ratios: list[float]) -> None:
    floor, ours, theirs = (first_token[name] for name in ("none", "kvstore", "lmcache"))
    print_table(
        [f"{TOKENS:,} tokens, {DTYPE}", "first token", "of which the restore"],
        [
            ["computed", f"{cold * 1e3:,.0f} ms", ""],
            ["in the engine's own cache", f"{floor * 1e3:.0f} ms", ""],
            ["from kvstore", f"{ours * 1e3:.0f} ms", f"{(ours - floor) * 1e3:.0f} ms"],
            [
                "from LMCache and Valkey",
                f"{theirs * 1e3:.0f} ms",
                f"{(theirs - floor) * 1e3:.0f} ms",
            ],
        ],
    )
    sooner, faster, overhead = cold / ours, (theirs - floor) / (ours - floor), median(ratios) - 1
    spread = f"rounds from {min(ratios) - 1:+.1%} to {max(ratios) - 1:+.1%}"
    print_table(
        ["figure", "measured", "target", "met"],
        [
            ["first token, against computing", f"{sooner:.0f}x", "20x", verdict(sooner >= 20)],
            ["restore, against LMCache", f"{faster:.1f}x", "2x", verdict(faster >= 2)],
            [
                "overhead of a miss",
                f"{overhead:+.1%} ({spread})",
                "under 3%",
                verdict(overhead < 0.03),
            ],
        ],
    )


class LMCache:
    """Its multi-process server, with Valkey behind it through its native RESP client."""

    def __init__(self, stack: contextlib.ExitStack, logs: Path) -> None:
        port = stack.enter_context(valkey(logs / "valkey"))
        self.valkey: Any = redis.Redis("127.0.0.1", port)
        adapter = {"type": "resp", "host": "127.0.0.1", "port": port}
        # Chunks as small as the engine's blocks, so that both stores restore the same tokens.
        flags = f"--chunk-size {BLOCK_TOKENS} --l1-size-gb 0.5"
        self.server = stack.enter_context(LMCacheServer(adapter, logs / "server", flags)).wait()

    def bytes_sent(self) -> int:
        return int(self.valkey.info("stats")["total_net_output_bytes"])


def new_prompt() -> Any:
    return _random.integers(100, 40_000, TOKENS).tolist()


if __name__ == "__main__":
    main()
