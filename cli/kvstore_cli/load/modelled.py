"""The two sides of a ramp on modelled GPUs. Each step begins with the queues that the last left."""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, pairwise
from time import monotonic, sleep
from typing import NamedTuple

from kvstore import Keys, Namespace
from kvstore_cli import store
from kvstore_cli.load.counters import POLL_S, CounterReader
from kvstore_cli.load.gpu import Gpu, GpuModel
from kvstore_cli.load.gpu_sender import GpuSender
from kvstore_cli.load.ramp import Progress
from kvstore_cli.load.records import Log, StepRecord
from kvstore_cli.load.sender import gather, send_requests
from kvstore_cli.load.users import Request, Workload
from kvstore_cli.signals import guarded
from kvstore_cli.traffic.workers import Worker, call_all, start_workers
from kvstore_client.client import Client

_LEAD_S = 0.5  # for the first requests to reach the workers


class _PlannedStep(NamedTuple):
    users: int
    start: float  # of its measured part
    end: float
    requests: list[Request]


def _timetable(workload: Workload, gpus: int, levels: Iterable[int]) -> Iterator[_PlannedStep]:
    """Each step's requests. New users' histories are stored in the step before they first ask."""
    crowd, settle_s = workload.users(gpus), workload.settle_s
    begin = 0.0
    for users, coming in pairwise(chain(levels, [0])):
        openings = []
        if not begin:
            # Spread the first histories over an interval, or storing them would be a burst.
            begin = workload.interval_s
            openings = crowd.join(users, 0, begin)
        end = begin + settle_s + workload.step_s
        requests = crowd.requests(begin, end)
        if coming:
            openings += crowd.join(coming, begin, workload.step_s)
        yield _PlannedStep(users, begin + settle_s, end, openings + requests)
        begin = end


class _ModelledSide:
    """Runs a timetable one step ahead, so that arrivals go on while a step's answers come in."""

    def __init__(self, workload: Workload, gpus: int) -> None:
        self._workload, self._count = workload, gpus
        self._log = Log()

    def steps(self, levels: Iterable[int]) -> Iterator[StepRecord]:
        origin = self._origin()
        timetable = (_shifted(s, origin) for s in _timetable(self._workload, self._count, levels))
        started = False
        for step, following in pairwise(chain(timetable, [None])):
            assert step
            if not started:
                self._submit(step.requests)
                started = True
            if following:
                self._submit(following.requests)
            count = sum(not each.opening and each.due >= step.start for each in step.requests)
            self._wait(step, count)
            log = self._log.between(step.start, step.end)
            log.wrong_blocks = self._log.wrong_blocks
            self._log = self._log.between(step.end, math.inf)
            tokens_per_s = sum(tokens for _, tokens in log.output) / (step.end - step.start)
            yield StepRecord(step.users, step.start, step.end, log, tokens_per_s)

    def _origin(self) -> float:
        raise NotImplementedError

    def _submit(self, requests: list[Request]) -> None:
        raise NotImplementedError

    def _wait(self, step: _PlannedStep, count: int) -> None:
        """Until the step is over, and its `count` requests have their samples."""
        raise NotImplementedError

    def _answered(self, step: _PlannedStep) -> int:
        return sum(step.start <= sample.due < step.end for sample in self._log.samples)


def _shifted(step: _PlannedStep, origin: float) -> _PlannedStep:
    requests = [each._replace(due=each.due + origin) for each in step.requests]
    return _PlannedStep(step.users, step.start + origin, step.end + origin, requests)


class WithoutStore(_ModelledSide):
    """This side is all model, so it runs in simulated time, as fast as it can be computed."""

    def __init__(self, workload: Workload, model: GpuModel, gpus: int) -> None:
        super().__init__(workload, gpus)
        self._gpus = [
            Gpu(
                model,
                workload,
                lambda job: self._log.samples.append(job.sample()),
                lambda entry: self._log.output.append(entry),
            )
            for _ in range(gpus)
        ]

    def _origin(self) -> float:
        return 0.0

    def _submit(self, requests: list[Request]) -> None:
        for request in requests:
            if not request.opening:
                self._gpus[request.engine].submit(request, request.due)

    def _wait(self, step: _PlannedStep, count: int) -> None:
        now = step.end
        while True:
            for gpu in self._gpus:
                gpu.advance(now)
            if self._answered(step) == count:
                return
            now += POLL_S


class WithStore(_ModelledSide):
    def __init__(
        self, workload: Workload, workers: list[Worker], client: Client, progress: Progress
    ) -> None:
        super().__init__(workload, len(workers))
        self._workers, self._progress = workers, progress
        self._counters = CounterReader(client)
        self.longest: dict[tuple[int, int], Request] = {}  # by user and conversation

    def steps(self, levels: Iterable[int]) -> Iterator[StepRecord]:
        for record in super().steps(levels):
            record.snapshots = self._counters.take(record.start, record.end)
            yield record

    def problems(self) -> Counter[str]:
        return sum(call_all(self._workers, GpuSender.problems), Counter[str]())

    def _origin(self) -> float:
        return monotonic() + _LEAD_S

    def _submit(self, requests: list[Request]) -> None:
        for each in sorted(requests, key=lambda each: each.turn):
            self.longest[each.user, each.conversation] = each
        send_requests(self._workers, requests)

    def _wait(self, step: _PlannedStep, count: int) -> None:
        while True:
            over = monotonic() > step.end
            self._counters.read()
            gather(self._workers, self._log)
            answered = self._answered(step)
            self._progress(f"{step.users:,} users on modelled GPUs", answered, count)
            if over and answered == count:
                return
            sleep(POLL_S)


@contextlib.contextmanager
def with_store(
    target: str,
    workload: Workload,
    model: GpuModel,
    gpus: int,
    scale: int,
    progress: Progress,
    on_left_behind: Callable[[str], None],
) -> Iterator[WithStore]:
    """On the way out it stops the workers, and then deletes every block that they may have put.

    If a node misses those deletes, `on_left_behind` gets the blocks' salt.
    """
    space = store.fresh_namespace("load", model.block_tokens)
    arguments = target, space, block_bytes(model, scale), model, workload
    cleanup = contextlib.ExitStack()
    with store.connect(target) as client:
        store.live_stats(client)
        with guarded(cleanup), start_workers(gpus, GpuSender, *arguments) as workers:
            side = WithStore(workload, workers, client, progress)
            cleanup.callback(_delete, client, space, workload, side.longest, on_left_behind)
            yield side


def block_bytes(model: GpuModel, scale: int) -> int:
    return model.token_bytes * model.block_tokens // scale


def _delete(
    client: Client,
    space: Namespace,
    workload: Workload,
    longest: dict[tuple[int, int], Request],
    on_left_behind: Callable[[str], None],
) -> None:
    before = store.client_problems(client.stats())
    document = workload.document_tokens // space.block_tokens
    client.delete(
        Keys.join(
            space.keys(workload.prompt(request))[document if request.conversation else 0 :]
            for request in longest.values()
        )
    )
    if store.client_problems(client.stats()) - before:
        on_left_behind(str(space.salt))
