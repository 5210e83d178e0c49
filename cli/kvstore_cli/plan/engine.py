"""A model of one inference engine: prefill is bound by compute, and decoding by memory."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import Self

from kvstore_cli.errors import PlanError
from kvstore_cli.plan.cache import Cache
from kvstore_cli.plan.inputs import GPUS_PER_HOST, Demand, GpuSpec, count_up
from kvstore_cli.plan.weights import Weights

OVERHEAD_BYTES = 4e9  # on each GPU
BANDWIDTH_SHARE = 0.7
COMPUTE_SHARE = 0.5
_MIN_STREAMS = 4
_MAX_STREAMS = 1024
_TENSOR_PARALLEL = 1, 2, 4, 8, 16, 32


@dataclass(frozen=True)
class EngineModel:
    cache: Cache
    weights: Weights
    workload: Demand
    gpu: GpuSpec
    tensor_parallel: int  # how many GPUs it spans

    @classmethod
    def fitted(
        cls,
        cache: Cache,
        weights: Weights,
        workload: Demand,
        gpu: GpuSpec,
        tensor_parallel: int | None,
    ) -> Self:
        """By default, on the fewest GPUs with room for a few conversations, or else for one."""
        if tensor_parallel and not cache.splits_over(tensor_parallel):
            raise PlanError(
                f"{cache.heads} heads and {cache.kv_heads} KV heads do not split over "
                f"{tensor_parallel} GPUs; change --tensor-parallel"
            )
        choices = (
            [tensor_parallel] if tensor_parallel else filter(cache.splits_over, _TENSOR_PARALLEL)
        )
        engines = [cls(cache, weights, workload, gpu, n) for n in choices]
        best = max(engines, key=lambda engine: min(engine.conversations, _MIN_STREAMS))
        return best if best.conversations else engines[-1]

    @property
    def weight_bytes_per_gpu(self) -> int:
        return self.weights.size_bytes // self.tensor_parallel

    @property
    def conversation_bytes_per_gpu(self) -> int:
        gpus = self.tensor_parallel
        return max(self.cache.bytes_to_resume(self.workload.context_tokens, gpus) // gpus, 1)

    @property
    def readers(self) -> int:
        """How many of its GPUs load each stored byte."""
        return self.cache.readers(self.tensor_parallel)

    def stored_bytes(self, tokens: int) -> int:
        """Of a conversation of this length."""
        return self.cache.bytes_to_resume(tokens, self.tensor_parallel) // self.readers

    @property
    def saved_bytes(self) -> int:
        """In each turn."""
        return (
            self.cache.bytes_saved(self.workload.new_tokens, self.tensor_parallel) // self.readers
        )

    @property
    def room_bytes(self) -> int:
        """For a conversation in a cache. The windows and states that a turn supersedes stay for an
        interval, as until then they look as recent as what other users still need."""
        work = self.workload
        history = self.stored_bytes(work.context_tokens - work.new_tokens)
        return max(history + self.saved_bytes, self.stored_bytes(work.context_tokens))

    @property
    def host_copies(self) -> int:
        """How many of its hosts need each stored byte."""
        return count_up(self.readers / GPUS_PER_HOST)

    @property
    def conversations(self) -> int:
        """How many its memory holds at once."""
        left = self.gpu.memory_bytes - OVERHEAD_BYTES - self.weight_bytes_per_gpu
        return max(int(left // self.conversation_bytes_per_gpu), 0)

    @property
    def decode_tokens_per_s(self) -> float:
        """Of one stream with a short context."""
        return (
            self.gpu.bytes_per_s
            * BANDWIDTH_SHARE
            * self.tensor_parallel
            / self.weights.step_bytes(1)
        )

    def step_s(self, streams: int) -> float:
        """The time to decode one token for each of so many streams."""
        attended = self.cache.bytes_attended(self.workload.context_tokens, self.tensor_parallel)
        read = (self.weights.step_bytes(streams) + streams * attended) / self.tensor_parallel
        compute_s = streams * 2 * self.weights.active_parameters / self._flops
        return max(read / (self.gpu.bytes_per_s * BANDWIDTH_SHARE), compute_s)

    def prefill_s(self, cached: bool) -> float:
        end = self.workload.context_tokens
        start = end - self.workload.new_tokens if cached else 0
        attention = self.cache.attention_flops(end) - self.cache.attention_flops(start)
        return ((end - start) * self.weights.flops_per_token + attention) / self._flops

    def round_s(self, streams: int, hit_rate: float) -> float:
        """To serve one turn of each of so many streams together."""
        prefill_s = hit_rate * self.prefill_s(True) + (1 - hit_rate) * self.prefill_s(False)
        return streams * prefill_s + self.workload.output_tokens * self.step_s(streams)

    def most_users(self, hit_rate: float) -> float:
        """At the largest batch that fits in memory, and ends each turn before the next is due."""
        interval_s = self.workload.interval_s
        batches = range(1, min(self.conversations, _MAX_STREAMS) + 1)
        streams = bisect_right(batches, interval_s, key=lambda n: self.round_s(n, hit_rate)) or 1
        return interval_s * streams / self.round_s(streams, hit_rate)

    @property
    def _flops(self) -> float:
        return self.gpu.flops * COMPUTE_SHARE * self.tensor_parallel
