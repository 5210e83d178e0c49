"""Attention on the node: `python -m benchmarks.attention [TABLE ...]`, with torch and Transformers.

It counts and limits the bytes on the loopback device, so it needs a network of its own, which `make
bench-attention` gives it. The engine and the node share this host's cores, and the link adds no
delay besides its queue.
"""

import contextlib
import functools
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Annotated, Any

import numpy as np
import psutil
import torch
import typer

from benchmarks.links import limited_loopback
from benchmarks.report import print_table
from examples import demo_llm
from kvstore import Namespace
from kvstore_client import BlockShape, Client
from kvstore_client.engines.transformers import AttendingModel
from kvstore_client.local import LocalNode

TOKENS = 8192  # of the longest prompt and its reply, which is all that the model was trained for
KV_BYTES = 46_080  # for each token, in float32
LONGEST_REPLY = 64
QUESTION_TOKENS = 32  # after the last full block, which is the mean for blocks of 64
SHORT_REPLY = 8

model_and_tokenizer = functools.cache(lambda: demo_llm.load(demo_llm.MODEL)[::-1])


def prompt(tokens: int) -> Any:
    """A document that fills whole blocks, and then the end of a question."""
    (tokenizer := model_and_tokenizer()[1]).model_max_length = 2 * TOKENS  # it is cut below
    ids = demo_llm.question(tokenizer, crates=700)["input_ids"]
    document = tokens - LONGEST_REPLY - 64
    return torch.cat([ids[:, :document], ids[:, -QUESTION_TOKENS:]], dim=1)


def answer(model: Any, ids: Any, tokens: int, **options: Any) -> Any:
    return model.generate(ids, min_new_tokens=tokens, max_new_tokens=tokens, **options)


def seconds(work: Callable[..., object], *arguments: Any) -> float:
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def link(gigabits: float) -> contextlib.AbstractContextManager[None]:
    return limited_loopback(gigabits * 1e9) if gigabits else contextlib.nullcontext()


@contextlib.contextmanager
def stored_prompt(folder: str) -> Iterator[Client]:
    """A client of a node that has the longest prompt in RAM."""
    with (
        LocalNode("--ram=1GiB", f"--drive={folder}:1GiB") as node,
        Client(node.address, lane="tcp", timeout=30) as store,
    ):
        model = AttendingModel(model_and_tokenizer()[0], store, kv="engine")
        answer(model, prompt(TOKENS), 1)
        assert store.flush()
        yield store


def scan() -> None:
    """GB of stored KV for each second of the node's CPU, with the layers of Llama-3.1-8B."""
    rows, layers, rng = [], 16, np.random.default_rng(0)
    for dtype in "bfloat16", "float16", "float32":
        shape = BlockShape(dtype, kv_heads=8, block_tokens=64, head_dim=128)
        with (
            LocalNode("--ram=768MiB") as node,
            Client(node.address, lane="tcp", timeout=30) as store,
        ):
            numbers = torch.randn((32 << 20) // shape.block_bytes, shape.numbers)
            blocks, process = numbers.to(getattr(torch, dtype)), psutil.Process(node.process.pid)
            keys = [
                Namespace("m", dtype, 1, part=n).keys(range(len(blocks))) for n in range(layers)
            ]
            assert all(store.put(each, blocks).all() for each in keys)
            rows.append([dtype])
            for count in 1, 4, 8:
                queries = rng.standard_normal((8 * count, 1, 128), np.float32)
                before = sum(process.cpu_times()[:2])
                assert all(store.attend(each, queries, shape) for each in 4 * keys)
                cpu_s = sum(process.cpu_times()[:2]) - before
                rows[-1].append(f"{4 * layers * blocks.nbytes / cpu_s / 1e9:.1f}")
    print_table(["GB a CPU second", "1 query a KV head", "4", "8"], rows)


def exactness(folder: str) -> None:
    """Against the model's own `generate` with no store; and what a token puts on the wire."""
    plain, ids = model_and_tokenizer()[0], prompt(TOKENS)
    options = {"output_logits": True, "return_dict_in_generate": True}
    with stored_prompt(folder) as store:
        model, sent = AttendingModel(plain, store, kv="store"), []
        for tokens in 1, 33:
            before = psutil.net_io_counters().bytes_sent
            ours = answer(model, ids, tokens, **options)
            sent.append(psutil.net_io_counters().bytes_sent - before)
    own = answer(plain, ids, 33, **options)
    apart = (torch.stack(ours.logits) - torch.stack(own.logits)).abs().max()
    each, kv_bytes = (sent[1] - sent[0]) / 32, model.last.remote_tokens * KV_BYTES
    print_table(
        ["tokens in the store", "logits differ by", "same 33 tokens", "on the wire for a token"],
        [
            [
                str(model.last.remote_tokens),
                f"{apart:.1e}",
                str(torch.equal(ours.sequences, own.sequences)),
                f"{each / 1e3:.0f} kB, {each / kv_bytes:.3%} of {kv_bytes / 1e6:.0f} MB",
            ]
        ],
    )


def slow_link(folder: str) -> None:
    """The median of three times until each token of a short answer, at 1 Gbit/s."""
    ids, rows = prompt(TOKENS), []
    with stored_prompt(folder) as store, link(1):
        model = AttendingModel(model_and_tokenizer()[0], store)
        times: dict[str, list[list[float]]] = {"engine": [], "store": []}
        for model.kv in 3 * [*times]:
            answer(model, ids, SHORT_REPLY, streamer=(stopwatch := demo_llm.Stopwatch()))
            times[model.kv].append(stopwatch.times_s)
    for token in 1, 4, SHORT_REPLY:
        loading, leaving = (statistics.median(t[token] for t in each) for each in times.values())
        rows.append(
            [str(token), f"{loading:.2f} s", f"{leaving:.2f} s", f"{loading / leaving:.2f}"]
        )
    print_table(["token", "by loading", "on the node", "times sooner"], rows)


def choice(folder: str, links: list[float]) -> None:
    """Times both ways, and sees which of them `auto` takes. It measures its rates each time."""
    rows = []
    with stored_prompt(folder) as store:
        model = AttendingModel(model_and_tokenizer()[0], store)
        for gigabits in links:
            with link(gigabits):
                for tokens, reply in ((t, r) for t in (2048, TOKENS) for r in (1, 8, 64)):
                    rows.append(
                        [f"{gigabits} Gbit/s" if gigabits else "loopback", str(tokens), str(reply)]
                    )
                    rows[-1] += _both_ways(model, prompt(tokens), reply)
    print_table(
        ["link", "tokens", "reply", "engine", "store", "chosen", "over the better", "measuring"],
        rows,
    )


def _both_ways(model: Any, ids: Any, reply: int) -> list[str]:
    times = {}
    for model.kv in "engine", "store":
        times[model.kv] = seconds(answer, model, ids, reply)
    model.kv, model._rates, began = "auto", None, time.monotonic()
    # The choice is made before the first token, so the rest of the reply is not needed.
    answer(model, ids, reply, max_time=0)
    chosen = "store" if model.last.remote_tokens else "engine"
    return [
        *(f"{each:.2f} s" for each in times.values()),
        chosen,
        f"{times[chosen] / min(times.values()) - 1:.0%}",
        f"{model._rates.measured_at - began:.2f} s",
    ]


def memory() -> None:
    """The most that a new process takes beyond its model, to store a prompt and answer from it."""
    rows, spawn = [], multiprocessing.get_context("spawn")
    for tokens in 2048, 4096, TOKENS:
        rows.append([str(tokens), f"{tokens * KV_BYTES / 1e6:.0f} MB"])
        with LocalNode("--ram=512MiB") as node:
            for kv in "store", "store", "engine":
                with ProcessPoolExecutor(1, spawn) as process:
                    peak = process.submit(_peak_bytes, node.address, kv, tokens).result()
                rows[-1].append(f"{peak / 1e6:.0f} MB")
    print_table(["tokens", "their KV", "storing it", "answering on the node", "by loading"], rows)


def _peak_bytes(address: str, kv: str, tokens: int) -> int:
    with Client(address, lane="tcp", timeout=30) as store:
        model, ids = AttendingModel(model_and_tokenizer()[0], store, kv=kv), prompt(tokens)
        with open("/proc/self/clear_refs", "w") as file:
            file.write("5")  # resets the peak
        before = _status_bytes("VmRSS")
        answer(model, ids, SHORT_REPLY)
        return _status_bytes("VmHWM") - before


def _status_bytes(field: str) -> int:
    with open("/proc/self/status") as file:
        return next(int(line.split()[1]) << 10 for line in file if line.startswith(field))


def main(
    tables: Annotated[list[str] | None, typer.Argument()] = None,
    drive: Annotated[str | None, typer.Option(help="Keeps the prompt between runs.")] = None,
    gigabits: Annotated[list[float] | None, typer.Option(help="For choice; 0: no limit.")] = None,
) -> None:
    with tempfile.TemporaryDirectory() as folder:
        known: dict[str, Callable[[], None]] = {
            "scan": scan,
            "exactness": functools.partial(exactness, drive or folder),
            "slow-link": functools.partial(slow_link, drive or folder),
            "choice": functools.partial(choice, drive or folder, gigabits or [1, 10]),
            "memory": memory,
        }
        for name in tables or known:
            known[name]()


if __name__ == "__main__":
    typer.run(main)
