"""Times the tier of vLLM's own offloading, beside the plain client and vLLM's `fs` tier.

vLLM's real engine core, offloading connector and tiering manager drive each tier. The GPU is a
stand-in, whose forward pass checks every loaded byte outside the timing. See docs/offloading.md.
"""

import contextlib
import logging
import tempfile
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch

from benchmarks.report import print_table
from kvstore import Namespace
from kvstore.units import show_size
from kvstore_cli.erasure import erase
from kvstore_client.engines.intercept import before
from tests.engines.vllm_offloading import offloading, start_with_tiers, tier, tiering_manager
from tests.engines.vllm_stand_in import BLOCK_TOKENS, stand_in_engines
from tests.engines.vllm_store import Store

ROUNDS = 5  # after one to warm up
# A model's layers, the values of its keys for one token and layer, the blocks in a chunk, and
# whether the buffer gives out its slots in a random order. A new buffer gives them out in a row.
CACHES = [
    ("Llama-3.1-8B", 32, 1024, 1, False),
    ("SmolLM2-135M", 30, 192, 1, False),
    ("SmolLM2-135M", 30, 192, 1, True),
    ("SmolLM2-135M", 30, 192, 16, False),
]
TOKENS = 4096  # of every prompt
REQUESTS, AT_ONCE = 48, 4  # for the scheduler's time
_SCHEDULER_CALLS = (
    *("on_new_request", "lookup", "submit_load", "submit_store"),
    *("get_finished_jobs", "on_schedule_end", "on_request_finished", "_is_waiting"),
)

Start = Callable[..., Any]
_random = np.random.default_rng(0)


class Seconds(NamedTuple):
    transfer: float  # from when vLLM's manager submits a load, until it has heard of its end
    request: float  # from a request's arrival, until vLLM starts the copy to the GPU


def main() -> None:
    torch.set_num_threads(1)  # its spinning threads would take the cores from the node
    logging.disable(logging.WARNING)
    with Store("--ram", "1536MiB") as store:
        print_table(
            [
                "GB/s, transfer / request",
                "chunks",
                "tier",
                "`Client`",
                "`fs` in RAM",
                "`fs` on the drive",
            ],
            [load_row(store, *cache) for cache in CACHES],
        )
        print_table(
            ["ms a step", "in the tier: median", "99%", "longest", "whole scheduler: 99%", "hits"],
            [*scheduler_rows(store)],
        )


@contextlib.contextmanager
def engines() -> Iterator[Start]:
    """Gives a function that starts an engine, with room for a number of tokens."""
    with pytest.MonkeyPatch.context() as patch, stand_in_engines() as stand_in:

        def start(
            settings: dict[str, Any], tokens: int, layers: int, width: int, per_chunk: int = 1
        ) -> Any:
            blocks = tokens // BLOCK_TOKENS + 16
            host_bytes = blocks * block_bytes(layers, width)
            config = offloading(settings, host_bytes=host_bytes, blocks_per_chunk=per_chunk)
            options = {"max_model_len": TOKENS + BLOCK_TOKENS}
            shape = {"blocks": blocks, "layers": layers, "head_size": width // 2}
            return start_with_tiers(stand_in, patch, config, options, **shape)

        yield start


@contextlib.contextmanager
def files(parent: str | None) -> Iterator[dict[str, Any]]:
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        yield {"type": "fs", "root_dir": folder}


def block_bytes(layers: int, width: int) -> int:
    return BLOCK_TOKENS * layers * 2 * width * torch.bfloat16.itemsize


def new_prompt() -> list[int]:
    """With one token more, which the engine must compute."""
    return _random.integers(0, 1000, TOKENS + 1).tolist()


def forget(engine: Any) -> None:
    """Leaves the engine with only what its secondary tier has."""
    engine.settle()
    assert engine.scheduler.reset_prefix_cache(reset_connector=True)
    np.asarray(tiering_manager(engine).primary_tier.get_kv_memoryview())[:] = 0
    engine.generate([1])  # the workers hear of the reset in a step
    engine.settle()


def shuffle_slots(engine: Any) -> None:
    """Of an empty buffer. This is the worst that evictions could do."""
    buffer = tiering_manager(engine).primary_tier
    buffer._free_list[:] = _random.permutation(buffer._num_chunks).tolist()
    buffer._num_allocated_chunks = buffer._num_chunks


def load_row(
    store: Store, name: str, layers: int, width: int, per_chunk: int, shuffled: bool
) -> list[str]:
    prompt, size = new_prompt(), per_chunk * block_bytes(layers, width)
    keys = Namespace("benchmark", "bfloat16", per_chunk * BLOCK_TOKENS).keys(prompt)
    array = _random.integers(0, 256, (len(keys), size), np.uint8)

    def plain_load() -> Seconds:
        array[:] = 0
        began = perf_counter()
        assert client.match(keys) == len(keys)
        matched = perf_counter()
        assert client.get_into(keys, array).all()
        return Seconds(perf_counter() - matched, perf_counter() - began)

    with (
        files("/dev/shm") as in_ram,
        files(None) as on_drive,
        engines() as start,
        store.client() as client,
    ):
        assert client.put(keys, array).all()
        tiers = tier(store.address), in_ram, on_drive
        loads = [
            timed_load(start(each, TOKENS, layers, width, per_chunk), prompt, shuffled)
            for each in tiers
        ]
        loads.insert(1, plain_load)
        seconds = np.array([[load() for load in loads] for _ in range(1 + ROUNDS)])
    erase(store.address, everything=True)
    rates = array.nbytes / np.median(seconds[1:], axis=0) / 1e9
    cells = (f"{transfer:.1f} / {request:.1f}" for transfer, request in rates)
    return [name, f"{len(keys)} x {show_size(size)}" + ", shuffled" * shuffled, *cells]


def timed_load(engine: Any, prompt: list[int], shuffled: bool) -> Callable[[], Seconds]:
    """Stores the prompt. Each call then times a request that loads it."""
    engine.generate(prompt)
    engine.settle()
    manager, times = tiering_manager(engine), {}

    def note(event: str) -> Callable[..., None]:
        return lambda *_: times.update({event: perf_counter()})

    before(engine.scheduler, "add_request", note("arrived"))
    before(manager.secondary_tiers[0], "submit_load", note("submitted"))
    before(manager.primary_tier, "complete_write", note("landed"))
    before(manager, "prepare_load", note("ready"))

    def load() -> Seconds:
        forget(engine)
        if shuffled:
            shuffle_slots(engine)
        answer = engine.generate(prompt)
        engine.settle()
        assert answer.computed_tokens == 1, "the tier has not loaded the whole prompt"
        return Seconds(times["landed"] - times["submitted"], times["ready"] - times["arrived"])

    return load


def scheduler_rows(store: Store) -> Iterator[list[str]]:
    """The chunks are tiny, since the scheduler's time depends only on their number."""
    shape = 2 * AT_ONCE * TOKENS, 4, 16
    prompts = [new_prompt() for _ in range(REQUESTS)]
    with files("/dev/shm") as in_ram, engines() as start:
        ours, stock = Steps(start(tier(store.address), *shape)), Steps(start(in_ram, *shape))
        for case in "new prompts", "stored prompts":
            yield [f"tier, {case}", *ours.serve(prompts)]
            yield [f"`fs`, {case}", *stock.serve(prompts)]
        with store.frozen():
            yield ["tier, frozen node", *ours.serve(prompts)]
        store.kill()
        yield ["tier, dead node", *ours.serve(prompts)]


class Steps:
    """Times what each of an engine's steps spends in its tier, and in its whole scheduler."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self._step_s = {"tier": 0.0, "scheduler": 0.0}
        secondary = tiering_manager(engine).secondary_tiers[0]
        for method in set(dir(secondary)).intersection(_SCHEDULER_CALLS):
            self._time("tier", secondary, method)
        for method in "add_request", "schedule", "update_from_output":
            self._time("scheduler", engine.scheduler, method)

    def serve(self, prompts: list[list[int]]) -> list[str]:
        """One more request decodes all the while, so the engine has work in every step."""
        forget(self._engine)
        decoding = self._engine.add([1], TOKENS)
        answers, waiting, steps = [], prompts[::-1], []
        while waiting or not all(answer.finished for answer in answers):
            self._step_s = dict.fromkeys(self._step_s, 0.0)
            if waiting and sum(not answer.finished for answer in answers) < AT_ONCE:
                answers.append(self._engine.add(waiting.pop()))
            self._engine.step()
            steps.append([*self._step_s.values()])
        assert not decoding.finished
        self._engine.abort(decoding)
        self._engine.settle()
        in_tier, in_scheduler = np.array(steps).T * 1e3
        figures = *np.percentile(in_tier, [50, 99, 100]), np.percentile(in_scheduler, 99)
        hits = sum(answer.computed_tokens == 1 for answer in answers)
        return [*(f"{ms:.2f}" for ms in figures), f"{hits} of {len(answers)}"]

    def _time(self, part: str, owner: Any, name: str) -> None:
        method = getattr(owner, name)

        def timed(*args: Any) -> Any:
            began = perf_counter()
            result = method(*args)
            self._step_s[part] += perf_counter() - began
            return result

        setattr(owner, name, timed)


if __name__ == "__main__":
    main()
