"""One modelled GPU in real time, loading and saving real blocks as an engine's connector does."""

import asyncio
import math
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from time import monotonic

from kvstore import Keys, Namespace
from kvstore_cli.load.gpu import Gpu, GpuJob, GpuModel
from kvstore_cli.load.records import TimedTransfer
from kvstore_cli.load.sender import RequestSender
from kvstore_cli.load.users import Request, Workload
from kvstore_cli.traffic.engine import PromptOutcome, StandInEngine

_MAX_THREADS = 64  # more than the loads that a GPU has memory for, at the usual sizes
_BUFFER_BYTES = 512 << 20  # for all of a worker's threads


class GpuSender(RequestSender):
    def __init__(
        self, target: str, space: Namespace, block_bytes: int, model: GpuModel, workload: Workload
    ) -> None:
        super().__init__()
        self._engine = StandInEngine(target, block_bytes)
        self._space, self._block_bytes = space, block_bytes
        self._model, self._workload = model, workload
        self._gpu = Gpu(
            model,
            workload,
            self._answered,
            lambda entry: self.log.output.append(entry),
            lambda job: self.spawn(self._load(job)),
        )
        blocks = min(workload.longest_tokens // model.block_tokens + 1, self._engine.window_blocks)
        threads = _BUFFER_BYTES // (blocks * block_bytes)
        self._threads = ThreadPoolExecutor(min(threads, _MAX_THREADS))
        self._unsaved: dict[GpuJob, Keys] = {}
        self._link_free = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def problems(self) -> Counter[str]:
        return self._engine.problems()

    async def serve(self, request: Request) -> None:
        if request.opening:
            keys = self._keys(request)
            await self.loop.run_in_executor(
                self._threads, self._engine.write, keys, PromptOutcome(0)
            )
        else:
            self._gpu.submit(request, monotonic())
            self._run_gpu()

    def _run_gpu(self) -> None:
        self._gpu.advance(monotonic())
        if self._timer:
            self._timer.cancel()
        if self._gpu.pass_ends < math.inf:
            self._timer = self.loop.call_later(self._gpu.pass_ends - monotonic(), self._run_gpu)

    async def _load(self, job: GpuJob) -> None:
        model, keys = self._model, self._keys(job.request)
        on_gpu, outcome = job.gpu_hit_tokens // model.block_tokens, PromptOutcome(len(keys))
        start = monotonic()
        stored = await self.loop.run_in_executor(
            self._threads, self._engine.read, keys, outcome, on_gpu
        )
        end = monotonic()
        asked = max(stored - on_gpu, 0)
        self.log.wrong_blocks += outcome.wrong
        self.log.transfers.append(
            TimedTransfer(start, end, outcome.hits * self._block_bytes, 0, asked)
        )
        self._unsaved[job] = keys[stored if outcome.hits == asked else on_gpu + outcome.hits :]

        # Blocks cross to the GPU as they come, one request's at a time.
        tokens = outcome.hits * model.block_tokens
        copy_s = tokens * model.token_bytes / model.link_bytes_per_s
        self._link_free = copied = max(self._link_free, job.admitted) + copy_s
        await asyncio.sleep(copied - monotonic())
        now = monotonic()
        job.delay_s += now - max(copied, job.admitted + sum(outcome.times_s.values()))
        self._gpu.resume(job, tokens, now)
        self._run_gpu()

    def _answered(self, job: GpuJob) -> None:
        self.log.samples.append(job.sample())
        if keys := self._unsaved.pop(job, None):
            self.spawn(self._save(keys))

    async def _save(self, keys: Keys) -> None:
        start, outcome = monotonic(), PromptOutcome(len(keys))
        await self.loop.run_in_executor(self._threads, self._engine.write, keys, outcome)
        written = (len(keys) - outcome.refused) * self._block_bytes
        self.log.transfers.append(TimedTransfer(start, monotonic(), 0, written, len(keys)))

    def _keys(self, request: Request) -> Keys:
        return self._space.keys(self._workload.prompt(request))
