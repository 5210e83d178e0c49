"""The events for routers: how well Dynamo's indexer follows the store, and what they cost.

A real vLLM engine with a tiny Llama runs in this process. Its first token is as quick as a GPU's,
and its Python shares the GIL with the announcing thread. Arguments choose among the tables.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.report import print_table
from kvstore import Keys, Namespace
from tests.blocks import eventually
from tests.chance import dice
from tests.engines.dynamo import Indexer, events_config
from tests.engines.programs import free_ports
from tests.engines.vllm_engine import BLOCK_TOKENS, ENVIRONMENT, QUICK, Driver, connector, transfer
from tests.engines.vllm_store import Store

os.environ.update(ENVIRONMENT | QUICK | {"VLLM_LOGGING_LEVEL": "WARNING"})  # read at import

from kvstore_client.engines.vllm import announced
from tests.engines.vllm_models import LLAMA_BLOCK_BYTES, OPTIONS, new_prompt, save_model

REQUESTS = 1000
OWN_BLOCKS = 256  # in the engine's cache
COST_S = 60
_UNSAVED = transfer(kvstore_save=False)


class Rig:
    """A node, an engine that publishes events, and on demand an indexer that follows them."""

    def __init__(self, stack: contextlib.ExitStack, *flags: str) -> None:
        self._stack, self._folder = stack, Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.store = stack.enter_context(Store(*(flag.format(self._folder) for flag in flags)))
        self.client = stack.enter_context(self.store.client())
        (self._port,) = free_ports(1)
        self.engine = Driver(
            model=str(save_model(self._folder / "model")),
            served_model_name="m",
            enforce_eager=True,
            kv_transfer_config=connector(self.store.address, always_load=True),
            kv_events_config=events_config(self._port),
            **OPTIONS | {"kv_cache_memory_bytes": OWN_BLOCKS * LLAMA_BLOCK_BYTES},
        )
        core = self.engine.llm.llm_engine.engine_core
        stack.callback(core.shutdown)
        self.scheduler = core.engine_core.scheduler
        self.announcer = self.scheduler.connector._announcer
        self.announcer._closed = self.switch = Switch()
        self.engine.generate(new_prompt(BLOCK_TOKENS + 1), 1)

    def start_indexer(self) -> Any:
        indexer = Indexer(self._port, BLOCK_TOKENS, self._folder / "indexer.log")
        return self._stack.enter_context(indexer).wait()

    def not_computed(self, prompt: list[int], **options: Any) -> int:
        """Serves the prompt. Returns how many tokens came from the engine's cache or the store."""
        before = self.engine.metrics()["vllm:prompt_tokens_cached"]
        self.engine.generate(prompt, 1, **options)
        return int(self.engine.metrics()["vllm:prompt_tokens_cached"] - before)

    def fill_the_record(self) -> list[tuple[list[int], Keys]]:
        """As if it had served as many prompts as it remembers. Gives some, with their keys.

        Serving them would take long, so they are made up, and the node gets 16 bytes for each key.
        """
        record, count = self.announcer._announced, announced.MOST_SEGMENTS
        eventually(lambda: record.size_bytes)
        parts, random = record._parts, np.random.default_rng(dice.getrandbits(32))
        keys = Namespace("filler", "uint8", 1, salt=str(dice.random())).keys(range(count * parts))
        keys.lineage["depth"] %= parts
        keys.lineage["parent"][::parts] = 0
        hashes = random.integers(1 << 63, size=(count, 1), dtype=np.uint64)
        tokens = random.integers(1 << 16, size=(count, 1, BLOCK_TOKENS), dtype=np.uint32)
        assert self.client.put(keys, np.zeros((len(keys), 16), np.uint8), timeout=60).all()
        prompts = [
            announced.Prompt(
                hashes[n], tokens[n], keys[n * parts : (n + 1) * parts], record._leaves
            )
            for n in range(count)
        ]
        with self.switch.off():
            changes = [change for each in prompts for change in record.add(each) if change]
            self.announcer._stream.send(changes)
        eventually(lambda: len(record._sentinels.segments) == count, 60)
        return [(each.tokens[0].tolist(), each.keys) for each in prompts[:: count // 16]]


class Switch(threading.Event):
    """What the announcing thread waits on. While it is off, that thread's time stands still."""

    def __init__(self) -> None:
        super().__init__()
        self._on, self._resting, self.off_s = threading.Event(), threading.Event(), 0.0
        self._on.set()

    def wait(self, timeout: Any = None) -> bool:
        self._resting.set()
        self._on.wait()
        end = time.monotonic() - self.off_s + timeout
        while (left_s := end - time.monotonic() + self.off_s) > 0 and not super().wait(left_s):
            self._on.wait()
        self._resting.clear()
        return self.is_set()

    @contextlib.contextmanager
    def off(self) -> Iterator[None]:
        self._on.clear()
        self._resting.wait()
        began = time.monotonic()
        yield
        self.off_s += time.monotonic() - began
        self._on.set()


def conversations() -> Iterator[list[int]]:
    """Each starts from one of four system prompts. Half of the requests extend an earlier one."""
    systems, past = [new_prompt(BLOCK_TOKENS) for _ in range(4)], []
    for _ in range(REQUESTS):
        start = dice.choice(past) if past and dice.random() < 0.5 else []
        if not 0 < len(start) <= 10 * BLOCK_TOKENS:
            start = dice.choice(systems)
        past.append(start + new_prompt(dice.randint(1, 3) * BLOCK_TOKENS))
        yield [*past[-1], 0]


def agreement(stack: contextlib.ExitStack) -> None:
    # It would go through this small a store in each round, but takes minutes over a real one.
    announced._AUDIT_KEYS = 0
    rig = Rig(stack, "--ram=64MiB", "--drive={}/a:128MiB", "--drive={}/b:128MiB")
    indexer, prompts, began = rig.start_indexer(), list(conversations()), time.monotonic()
    serving = [indexer.tokens(prompt)[1] == rig.not_computed(prompt) for prompt in prompts]
    ended, evicted = time.monotonic(), rig.store.figure("evicted_blocks")
    share = evicted / (evicted + rig.store.figure("blocks"))
    # A reset of the engine's own cache would make it announce everything anew. So displace it.
    for _ in range(OWN_BLOCKS // 8 + 1):
        rig.engine.generate(new_prompt(8 * BLOCK_TOKENS + 1), 1, params=_UNSAVED)
    time.sleep(max(ended + 3 - time.monotonic(), 0))
    believed = [indexer.tokens(prompt) for prompt in prompts]
    assert not any(own for own, _ in believed)
    loaded = []
    for prompt in prompts:
        rig.engine.forget()
        loaded.append(rig.not_computed(prompt, params=_UNSAVED))
    afterwards = [tokens == its for (_, tokens), its in zip(believed, loaded, strict=True)]
    whole = sum(its == len(prompt) - 1 for its, prompt in zip(loaded, prompts, strict=True))
    print(f"{REQUESTS} prompts in {ended - began:.0f} s; {share:.0%} of their blocks were evicted,")
    print(f"and {whole} of them are still whole.\n")
    print_table(
        ["the indexer's count of tokens is the engine's", "prompts"],
        [
            ["for each request as it arrives", f"{np.mean(serving):.1%}"],
            ["for every prompt served, once the traffic has ended", f"{np.mean(afterwards):.1%}"],
        ],
    )


def removals(stack: contextlib.ExitStack) -> None:
    rig = Rig(stack, "--ram=128MiB")
    indexer, rows = rig.start_indexer(), []

    def measure(name: str, cause: Callable[[], object], *, gradual: bool = False) -> None:
        """A `gradual` cause is repeated, and a prompt's time runs from before its fatal turn."""
        samples = rig.fill_the_record()
        eventually(lambda: all(indexer.tokens(tokens)[1] for tokens, _ in samples))
        held_at, delays = dict.fromkeys(range(len(samples)), time.monotonic()), []
        cause()
        while held_at:
            for number in list(held_at):
                (tokens, keys), now = samples[number], time.monotonic()
                if gradual and rig.client.contains(keys).all():
                    held_at[number] = now
                elif not indexer.tokens(tokens)[1]:
                    delays.append(time.monotonic() - held_at.pop(number))
            time.sleep(0.02)
            if gradual:
                cause()
        rows.append([name, f"{max(delays):.1f} s"])

    def crowd() -> None:
        keys = Namespace("crowd", "uint8", 1, salt=str(dice.random())).keys(range(32))
        rig.client.put(keys, np.zeros((len(keys), 64 << 10), np.uint8))

    clear = Path(sys.executable).with_name("kvstore"), "clear", "--model=filler"
    target = f"--target={rig.store.address}"
    measure("eviction", crowd, gradual=True)
    measure("a clear", lambda: subprocess.run([*clear, target], check=True, capture_output=True))
    measure("a restart", rig.store.restart)
    measure("a frozen node", rig.store.freeze)
    rig.store.thaw()
    print_table(["loss", "the last of 16 prompts leaves the indexer after"], rows)


def cost(stack: contextlib.ExitStack, *, full: bool) -> None:
    """Requests take turns with no events, with vLLM's own, and with the store's as well."""
    rig = Rig(stack, "--ram=2GiB")
    connector, pool = rig.scheduler.connector, rig.scheduler.kv_cache_manager.block_pool
    if full:
        rig.fill_the_record()
    rig.switch.off_s = 0.0
    thread_clock = time.pthread_getcpuclockid(rig.announcer._thread.ident)

    def first_token_s(events: str) -> float:
        pool.enable_kv_cache_events = events != "none"
        connector._announcer = rig.announcer if events == "all" else None
        with contextlib.nullcontext() if events == "all" else rig.switch.off():
            return float(rig.engine.generate(new_prompt(2 * BLOCK_TOKENS + 1), 1).first_token_s)

    arms = "none", "vLLM's", "all"
    turns, began, thread_s = [], time.monotonic(), time.clock_gettime(thread_clock)
    while time.monotonic() < began + COST_S:
        times = {arm: first_token_s(arm) for arm in dice.sample(arms, len(arms))}
        turns.append([times[arm] for arm in arms])
    on_s = time.monotonic() - began - rig.switch.off_s
    thread_s, connector._announcer = time.clock_gettime(thread_clock) - thread_s, rig.announcer
    node = psutil.Process(rig.store.process.pid)
    time.sleep(2)  # until the last requests are announced
    node.cpu_percent()
    time.sleep(5)
    # Means, since a median would hide the few requests that meet a round.
    none, own, both = np.array(turns).T

    def added(after: Any, before: Any) -> str:
        shares = (after - before) / before.mean()
        return f"{shares.mean():+.1%} ± {shares.std() / np.sqrt(len(shares)):.1%}"

    cells = {
        "prompts remembered": f"{len(rig.announcer._announced._segments):,}",
        "first token, no events": f"{none.mean() * 1e3:.1f} ms",
        "vLLM's own add": added(own, none),
        "the store's add to that": added(both, own),
        "the thread's share of a core": f"{thread_s / on_s:.1%}",
        "the idle node's": f"{node.cpu_percent():.1f}%",
    }
    print_table(list(cells), [list(cells.values())])


TABLES: dict[str, Callable[[contextlib.ExitStack], None]] = {
    "agreement": agreement,
    "removals": removals,
    "cost": lambda stack: cost(stack, full=False),
    "cost-when-full": lambda stack: cost(stack, full=True),
}


def main() -> None:
    if len(names := sys.argv[1:] or list(TABLES)) > 1:
        for name in names:  # a process has room for one engine
            subprocess.run([sys.executable, "-m", "benchmarks.routers", name], check=True)
        return
    dice.seed(0)
    with contextlib.ExitStack() as stack:
        TABLES[names[0]](stack)


if __name__ == "__main__":
    main()
