"""What the `lossless` codec gains and costs, on a real model's KV. docs/compression.md has more.

`python -m benchmarks.compression [TABLE...]`, with torch and Transformers. It downloads a model of
270 MB. The table `first-token` limits the loopback device, so it needs a network of its own, which
`make bench-compression` gives it.
"""

import contextlib
import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from time import perf_counter, process_time
from typing import Annotated, Any

import numpy as np
import torch
import transformers
import typer

from benchmarks.links import limited_loopback
from benchmarks.report import print_table
from benchmarks.traffic import generate
from kvstore import Namespace
from kvstore.arrays import Bytes
from kvstore.units import show_size
from kvstore_cli.traffic.trace import read_trace
from kvstore_client import Client, Paged
from kvstore_client.buffers import codec
from kvstore_client.deadline import Deadline
from kvstore_client.engines.transformers import StoredModel
from kvstore_client.local import LocalNode

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TOKENS = 4096
_CODECS = None, "lossless"
_ROUNDS = 5
_CALL_BYTES = 256 << 20
_PLAIN = Namespace("benchmark", "bfloat16", 1)


@cache
def _model(dtype: Any = torch.bfloat16) -> Any:
    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(_MODEL, dtype=dtype)


@cache
def _prompt() -> Any:
    """Our own manual is the prose."""
    text = "\n".join(page.read_text() for page in sorted(Path("docs").glob("*.md")))
    tokenizer = transformers.AutoTokenizer.from_pretrained(_MODEL)
    return tokenizer(text, return_tensors="pt", truncation=True, max_length=_TOKENS + 1).input_ids


@cache
def _kv(dtype: Any) -> Any:
    """Its axes are layers, K and V, heads, tokens and channels."""
    with torch.no_grad():
        layers = _model(dtype)(_prompt()[:, :_TOKENS], logits_to_keep=1).past_key_values.layers
    return torch.stack([torch.cat((layer.keys, layer.values)) for layer in layers])


def _blocks(tokens: int, dtype: Any = torch.bfloat16, heads: Any = slice(None)) -> Bytes:
    kv = _kv(dtype if dtype == torch.bfloat16 else torch.float32)
    blocks = kv[:, :, heads].to(dtype).unflatten(3, (-1, tokens)).movedim(3, 0)
    rows: Bytes = blocks.contiguous().view(torch.uint8).flatten(1).numpy()
    return rows


def _timed(*steps: Callable[[], object], clock: Callable[[], float] = perf_counter) -> list[float]:
    """The median seconds of each step. They take turns, after a round to warm up."""
    rounds = [[_seconds(step, clock) for step in steps] for _ in range(_ROUNDS + 1)]
    return list(map(statistics.median, zip(*rounds[1:], strict=True)))


def _seconds(step: Callable[[], object], clock: Callable[[], float]) -> float:
    began = clock()
    step()
    return clock() - began


def codec_table() -> None:
    """One thread, and no store. float16 and fp8 are rounded from a run in float32."""
    noise = np.random.default_rng(0).integers(0, 256, _blocks(16).shape, np.uint8)
    cases = {
        "bfloat16, one head of 1 token": lambda: _blocks(1, heads=slice(1)),
        "bfloat16, 16 tokens": lambda: _blocks(16),
        "bfloat16, 1,024 tokens": lambda: _blocks(1024),
        "float16, 16 tokens": lambda: _blocks(16, torch.float16),
        "float32, 16 tokens": lambda: _blocks(16, torch.float32),
        "fp8 e4m3, 16 tokens": lambda: _blocks(16, torch.float8_e4m3fn),
        "random bytes": lambda: noise,
    }
    rows = [[name, *_codec_row(make())] for name, make in cases.items()]
    print_table(["KV", "block", "ratio", "encode, GB a CPU second", "decode"], rows)


def _codec_row(blocks: Bytes) -> list[str]:
    deadline, out = Deadline(600), np.ones_like(blocks)
    stored = [bytes(codec.encode(block.data, deadline)) for block in blocks]

    def encode() -> None:
        for block in blocks:
            codec.encode(block.data, deadline)

    def decode() -> None:
        for block, place in zip(stored, out, strict=True):
            assert codec.decode(block, place.data, deadline)

    rates = [f"{blocks.size / s / 1e9:.2f}" for s in _timed(encode, decode, clock=process_time)]
    assert np.array_equal(out, blocks)
    return [show_size(blocks.shape[1]), f"{blocks.size / sum(map(len, stored)):.3f}", *rates]


def calls_table() -> None:
    """Calls of 256 MiB over an unlimited loopback, without the codec / with it."""
    rows = []
    with LocalNode("--ram=2GiB") as node:
        for lane, tokens, paged in (
            ("shm", 16, False),
            ("tcp", 16, False),
            ("tcp", 16, True),
            ("tcp", 1024, False),
        ):
            with Client(node.address, lane=lane, timeout=60) as client:
                blocks = _blocks(tokens)
                blocks = np.resize(blocks, (_CALL_BYTES // blocks.shape[1], blocks.shape[1]))
                both = [_calls(client, name, blocks, paged) for name in _CODECS]
            pairs = (f"{a:.2f} / {b:.2f}" for a, b in zip(*both, strict=True))
            rows.append([lane, show_size(blocks.shape[1]), "`Paged`" if paged else "array", *pairs])
    figures = "KV over bytes held", "put, GB/s", "get, GB/s", "put, GB a client CPU second", "get"
    print_table(["lane", "block", "buffer", *figures], rows)


def _calls(client: Client, name: str | None, blocks: Bytes, paged: bool) -> list[float]:
    def buffers(rows: Bytes) -> Any:
        layers = np.split(rows, _model().config.num_hidden_layers, axis=1)
        return Paged([layer.copy() for layer in layers], range(len(rows))) if paged else rows

    keys = replace(_PLAIN, codec=name).keys(range(len(blocks)))
    source, out = buffers(blocks), buffers(np.ones_like(blocks))

    def put() -> None:
        client.delete(keys)
        assert client.put(keys, source).all()

    def get() -> None:
        assert client.get_into(keys, out).all()

    seconds = [*_timed(put, get), *_timed(put, get, clock=process_time)]
    [figures] = client.stats().values()
    assert client.get(keys) == list(map(bytes, blocks))
    client.delete(keys)
    return [blocks.size / figures["ram_used_bytes"], *(blocks.size / s / 1e9 for s in seconds)]


def hits_table(trace: Path | None) -> None:
    """A node of a set size. To keep it small, each id of the traffic is one token's KV."""
    requests = [r.blocks for r in read_trace(trace).requests] if trace else generate("turns")
    blocks, rows = _blocks(1), []
    distinct = len(np.unique(np.concatenate(requests)))
    for percent in 2, 5, 10:
        ram_bytes = distinct * blocks.shape[1] * percent // 100
        plain, coded = (_hit_rate(requests, blocks, ram_bytes, name) for name in _CODECS)
        rows.append([f"{percent}%", f"{plain:.1%}", f"{coded:.1%}", f"{coded / plain:.2f}"])
    print_table(["RAM, of the traffic's KV", "hits", "with the codec", "ratio"], rows)


def _hit_rate(requests: list[Any], kv: Bytes, ram_bytes: int, name: str | None) -> float:
    space, hits = replace(_PLAIN, codec=name), 0
    with LocalNode(f"--ram={ram_bytes}") as node, Client(node.address, timeout=60) as client:
        for ids in requests:
            keys, blocks = space.keys(ids), kv[ids % len(kv)]
            out = np.empty_like(blocks[: (held := client.match(keys))])
            assert client.get_into(keys[:held], out).all() and np.array_equal(out, blocks[:held])
            client.put(keys[held:], blocks[held:])
            hits += held
    return hits / sum(map(len, requests))


def first_token_table() -> None:
    """The Transformers adapter on the CPU, with all of a prompt but its last token in the store."""
    rows = []
    with LocalNode("--ram=1GiB") as node, _stored_models(node.address) as models:
        steps = [partial(_first_token, model) for model in models]
        for gigabits in 1, 2.5, 5, 10, None:
            with limited_loopback(gigabits * 1e9) if gigabits else contextlib.nullcontext():
                plain_s, coded_s = _timed(*steps)
            times = f"{plain_s * 1e3:.0f}", f"{coded_s * 1e3:.0f}", f"{plain_s / coded_s:.2f}"
            rows.append([f"{gigabits} Gbit/s" if gigabits else "loopback", *times])
    print_table(["link", "first token, ms", "with the codec", "speed-up"], rows)


@contextlib.contextmanager
def _stored_models(address: str) -> Iterator[list[StoredModel]]:
    with Client(address, lane="tcp", timeout=60) as client:
        models = [StoredModel(_model(), client, codec=name) for name in _CODECS]
        plain, coded = (m.generate(_prompt(), max_new_tokens=1, do_sample=False) for m in models)
        assert plain.equal(coded)
        yield models


def _first_token(model: StoredModel) -> None:
    model.generate(_prompt(), max_new_tokens=1, do_sample=False)
    assert model.last.restored_tokens == _TOKENS


def main(
    tables: Annotated[list[str] | None, typer.Argument()] = None,
    trace: Annotated[Path | None, typer.Option(help="For hits. Default: generated chat.")] = None,
) -> None:
    known = {
        "codec": codec_table,
        "calls": calls_table,
        "hits": partial(hits_table, trace),
        "first-token": first_token_table,
    }
    for name in tables or known:
        known[name]()


if __name__ == "__main__":
    typer.run(main)
