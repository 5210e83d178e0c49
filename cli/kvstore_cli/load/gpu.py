"""A model of one GPU under an engine that batches continuously. It does no I/O and has no clock.

Requests are admitted in order, as memory allows. Each pass of the model reads the weights, decodes
one token of every running reply, and computes a chunk of the waiting prompts. Memory that no
request is using keeps earlier prompts, as an engine's own prefix cache does.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from kvstore_cli.load.prefix_cache import prefix_cache
from kvstore_cli.load.records import GAVE_UP, Output, Sample
from kvstore_cli.load.users import Request, Workload

_CHUNK_TOKENS = 8192  # vLLM's default when it serves on an H100


@dataclass(frozen=True)
class GpuModel:
    """Llama-3.1-8B on an H100 NVL. `python -m benchmarks.load_fit` fits the prefill rate."""

    prefill_tokens_per_s: float = 50_400  # at the start of a prompt
    decode_bytes_per_s: float = 0.7 * 3.9e12  # of the card's memory bandwidth
    memory_bytes: float = 64e9  # for KV: 0.9 of 94 GB, less 16 of weights and 4 of workspace
    weights_bytes: float = 16e9
    attention_tokens: float = 26_600  # the position at which attention doubles a token's FLOPs
    link_bytes_per_s: float = 50e9  # from the host, over PCIe 5 x16
    token_bytes: int = 131_072
    block_tokens: int = 256

    def prefill_s(self, start: int, end: int) -> float:
        weight = 1 + (start + end) / 2 / self.attention_tokens
        return (end - start) * weight / self.prefill_tokens_per_s

    def decode_s(self, context_tokens: int) -> float:
        """A pass reads the weights once, and the whole context of each reply."""
        return (self.weights_bytes + context_tokens * self.token_bytes) / self.decode_bytes_per_s


@dataclass(eq=False)
class GpuJob:
    request: Request
    prompt_tokens: int
    gpu_hit_tokens: int = 0  # found in this GPU's memory
    loaded_tokens: int = 0
    ready_tokens: int = 0  # those two, and what has been computed
    admitted: float = math.inf
    load_s: float = 0.0
    delay_s: float = 0.0  # added by the load generator itself
    first_token: float = math.inf
    last_pass: int = 0  # the number of the pass that ends its reply

    def sample(self) -> Sample:
        return Sample(
            self.request.due,
            self.first_token - self.request.due,
            self.prompt_tokens,
            gpu_hit_tokens=self.gpu_hit_tokens,
            reused_tokens=self.gpu_hit_tokens + self.loaded_tokens,
            load_s=self.load_s,
            delay_s=self.delay_s,
            failure="" if self.first_token < math.inf else GAVE_UP,
        )


class Gpu:
    """Calls `answered` at each job's first token, or when its user gives up.

    `produced` gets the end of each pass, and its count of output tokens.
    If there is a `load`, it gets each job that is admitted, and `resume` must follow later.
    """

    def __init__(
        self,
        model: GpuModel,
        workload: Workload,
        answered: Callable[[GpuJob], None],
        produced: Callable[[Output], None],
        load: Callable[[GpuJob], None] | None = None,
    ) -> None:
        self.pass_ends = math.inf
        self._produced = produced
        self._model, self._workload, self._answered = model, workload, answered
        self._waiting: deque[GpuJob] = deque()
        self._prefilling: deque[GpuJob] = deque()
        self._decoding: deque[GpuJob] = deque()
        self._load = load or self._prefilling.append
        self._passes = self._context_tokens = 0
        self._free_tokens = int(model.memory_bytes // model.token_bytes)
        self._kept = prefix_cache(workload)

    def submit(self, request: Request, now: float) -> None:
        self.advance(now)
        job = GpuJob(request, self._workload.prompt_tokens(request.turn), delay_s=now - request.due)
        self._waiting.append(job)
        self._schedule(now)

    def resume(self, job: GpuJob, loaded_tokens: int, now: float) -> None:
        self.advance(now)
        job.loaded_tokens, job.load_s = loaded_tokens, now - job.admitted
        job.ready_tokens += loaded_tokens
        self._prefilling.append(job)
        self._schedule(now)

    def advance(self, now: float) -> None:
        """Passes follow each other exactly, however late this is called."""
        while self.pass_ends <= now:
            ended, self.pass_ends = self.pass_ends, math.inf
            self._finish_pass(ended)
            self._schedule(ended)

    def _schedule(self, now: float) -> None:
        while self._waiting:
            job = self._waiting[0]
            if now - job.request.due > self._workload.give_up_s:
                self._answered(self._waiting.popleft())
            elif self._size(job) <= self._free_tokens:
                self._admit(self._waiting.popleft(), now)
            else:
                break
        if self.pass_ends == math.inf and (self._prefilling or self._decoding):
            self.pass_ends = now + self._start_pass()

    def _admit(self, job: GpuJob, now: float) -> None:
        tokens = self._kept.take(job.request)
        job.gpu_hit_tokens = job.ready_tokens = tokens - tokens % self._model.block_tokens
        job.admitted = now
        self._free_tokens -= self._size(job)
        self._kept.shrink_to(self._free_tokens)
        self._load(job)

    def _start_pass(self) -> float:
        seconds = self._model.decode_s(self._context_tokens)
        room = _CHUNK_TOKENS
        for job in self._prefilling:
            count = min(job.prompt_tokens - job.ready_tokens, room)
            seconds += self._model.prefill_s(job.ready_tokens, job.ready_tokens + count)
            job.ready_tokens += count
            room -= count
        return seconds

    def _finish_pass(self, now: float) -> None:
        self._passes += 1
        while self._prefilling and (job := self._prefilling[0]).ready_tokens >= job.prompt_tokens:
            job.first_token = now
            self._answered(self._prefilling.popleft())
            job.last_pass = self._passes + self._workload.reply_tokens - 1
            self._decoding.append(job)
            self._context_tokens += job.prompt_tokens
        self._produced(Output(now, len(self._decoding)))
        while self._decoding and self._decoding[0].last_pass == self._passes:
            job = self._decoding.popleft()
            self._context_tokens -= job.prompt_tokens
            self._free_tokens += self._size(job)
            self._kept.keep(job.request)

    def _size(self, job: GpuJob) -> int:
        return job.prompt_tokens + self._workload.reply_tokens
