"""Whether to load a stored prompt, or to leave it where it is.

Loading pays once for the link, and then the device attends. Leaving it pays at every token, for a
round trip and a scan in each layer. The rest of the model's work is the same either way.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from statistics import median
from time import monotonic
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

import psutil
import torch
from transformers import DynamicLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from kvstore import cgroups
from kvstore_client.engines.transformers.document import Part
from kvstore_client.engines.transformers.layer_blocks import LayerBlocks, keys_and_values

_SAMPLE_BYTES = 32 << 20  # the most that is scanned or read, of one layer
_SAMPLE_TOKENS = 32
_ENOUGH_S = 0.01  # a read that lasts this long shows the link's rate
_TRIES = 3  # each on another layer, so that none finds its blocks in a CPU's cache
_NUMBERS_FOR_ALL_THREADS = 1 << 20
_FRESH_S = 60.0
_MEMORY_SHARE = 0.5  # of what is free; the rest is for the model's own work


class PassCost(NamedTuple):
    """Seconds for the attention of one forward pass over one block."""

    one_token_s: float
    further_token_s: float

    @classmethod
    def measure(cls, seconds: Callable[[int], float], length: int) -> Self:
        one, many = seconds(1) / length, seconds(_SAMPLE_TOKENS) / length
        return cls(one, max(many - one, 0) / (_SAMPLE_TOKENS - 1))

    def of(self, tokens: int) -> float:
        return self.one_token_s + (tokens - 1) * self.further_token_s


@dataclass(frozen=True)
class Rates:
    """As this engine finds them. A length is a count of one layer's blocks."""

    trip_s: float  # of a call to the store
    read_s: float  # for a block
    on_nodes: PassCost
    on_device: PassCost
    length: int  # of the prompt that they were measured on
    measured_at: float = field(default_factory=monotonic)

    @classmethod
    def measure(cls, blocks: LayerBlocks, length: int, heads: int) -> Self:
        """Tries both ways on a layer of this stored prompt. Raises MissError if the store fails."""
        trials = _Trials(blocks, heads)
        sample = min(length, max(_SAMPLE_BYTES // blocks.shape.block_bytes, 1))
        trip_s = trials.on_nodes(1, 1)
        on_nodes = PassCost.measure(lambda n: max(trials.on_nodes(sample, n) - trip_s, 0), sample)
        count = min(4, sample)
        while (seconds := trials.read(count)) < _ENOUGH_S and count < sample:
            count = min(4 * count, sample)
        on_device = PassCost.measure(lambda n: trials.on_device(sample, n), sample)
        return cls(trip_s, max(seconds - trip_s, 0) / count, on_nodes, on_device, length)

    def hold_for(self, length: int) -> bool:
        return monotonic() - self.measured_at < _FRESH_S and 1 / 2 <= length / self.length <= 2

    def streams(self, tokens: int) -> bool:
        """Whether a pass of so many tokens is quicker if it reads the blocks for itself."""
        return self._streaming_s(tokens) < self.on_nodes.of(tokens)

    def loading_s(self, length: int, passes: Mapping[int, int]) -> float:
        """For one layer. `passes` has how many forward passes there are of each count of tokens."""
        attending_s = sum(count * self.on_device.of(tokens) for tokens, count in passes.items())
        return self.trip_s + length * (self.read_s + attending_s)

    def leaving_s(self, length: int, passes: Mapping[int, int]) -> float:
        return sum(
            count * (self.trip_s + length * min(self.on_nodes.of(n), self._streaming_s(n)))
            for n, count in passes.items()
        )

    def _streaming_s(self, tokens: int) -> float:
        return self.read_s + self.on_device.of(tokens)


class _Trials:
    """Each gives the seconds for one layer."""

    def __init__(self, blocks: LayerBlocks, heads: int) -> None:
        self._blocks, self._heads, self._layer = blocks, heads, 0
        self._group = heads // blocks.shape.kv_heads

    def on_nodes(self, length: int, tokens: int) -> float:
        shape = self._blocks.shape
        size = shape.kv_heads, self._group * tokens, shape.head_dim
        queries = self._blocks.samples[0].new_zeros(size, dtype=torch.float32)
        question = queries.new_zeros(shape.kv_heads, _SAMPLE_TOKENS, shape.head_dim)

        def attend() -> Any:
            output, sums = self._blocks.attend(self._layer, length, queries)
            own = Part.over(queries, question, question)
            return own.merge(Part(output, sums.unsqueeze(-1))).output

        return self._seconds(attend)

    def read(self, length: int) -> float:
        def load() -> Any:
            read = self._blocks.read(self._layer, 0, length)
            return DynamicLayer().update(*keys_and_values(read))[0]

        return self._seconds(load, tries=1)

    def on_device(self, length: int, tokens: int) -> float:
        shape, zeros = self._blocks.shape, self._blocks.samples[0].new_zeros
        module, cache = SimpleNamespace(num_key_value_groups=self._group), DynamicLayer()
        cache.update(*zeros(2, 1, shape.kv_heads, length * shape.block_tokens, shape.head_dim))
        queries, new = zeros(1, self._heads, tokens, shape.head_dim), cache.keys[:, :, :tokens]

        def attend() -> Any:
            keys, values = cache.update(new, new)
            mask = keys.new_ones(1, 1, tokens, keys.shape[2], dtype=bool) if tokens > 1 else None
            return sdpa_attention_forward(module, queries, keys, values, mask)[0]

        return self._seconds(attend)

    def _seconds(self, work: Callable[[], Any], tries: int = _TRIES) -> float:
        times = []
        for _ in range(tries):
            # In a real pass, torch's threads have just worked and still spin. That slows a node on
            # the same host, so the trial must have it too.
            self._blocks.samples[0].new_zeros(_NUMBERS_FOR_ALL_THREADS)
            self._layer, began = (self._layer + 1) % self._blocks.layers, monotonic()
            work().flatten()[0].item()  # which waits for the device
            times.append(monotonic() - began)
        return median(times)


def fits(samples: list[Any], tokens: int, most_bytes: int | None) -> bool:
    """Whether the engine has room for the cache of so many tokens. Takes each layer's keys."""
    needed: Counter[Any] = Counter()
    for sample in samples:
        needed[sample.device] += 2 * sample[0, :, 0].nbytes * tokens
    if most_bytes is not None:
        return needed.total() <= most_bytes
    return all(count <= _MEMORY_SHARE * _free_bytes(device) for device, count in needed.items())


def _free_bytes(device: Any) -> int:
    if device.type != "cuda":
        limited = [limit.free_bytes for limit in cgroups.memory_limits()]
        return min([psutil.virtual_memory().available, *limited])
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(torch.cuda.mem_get_info(device)[0] + unused)
