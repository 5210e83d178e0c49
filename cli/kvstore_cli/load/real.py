"""One side of a ramp, on real engines.

Each step starts and ends on idle engines, so the two sides can take turns on the same ones.
"""

import asyncio
import contextlib
import secrets
from collections.abc import Iterable, Iterator
from itertools import pairwise
from time import monotonic, sleep
from typing import Any

from kvstore_cli.endpoints import list_models
from kvstore_cli.errors import CommandError
from kvstore_cli.load.counters import POLL_S, CounterReader
from kvstore_cli.load.http_sender import HttpSender, RequestTemplate
from kvstore_cli.load.ramp import Progress
from kvstore_cli.load.records import Log, Snapshot, StepRecord, TimedTransfer
from kvstore_cli.load.sender import gather, send_requests
from kvstore_cli.load.users import Request, Workload
from kvstore_cli.traffic.workers import Worker, start_workers
from kvstore_client.client import Client

_LEAD_S = 0.2  # for requests to reach the workers
_OPENING_POLL_S = 0.02


def choose_model(urls: list[str], wanted: str | None, workload: Workload) -> str:
    """Checks that every engine serves it, and has room for the longest request."""
    for url in urls:
        models = {model.id: model for model in asyncio.run(list_models(url))}
        wanted = wanted or next(iter(models), "")
        if wanted not in models:
            raise CommandError(f"{url} serves {', '.join(models) or 'nothing'}, not {wanted!r}")
        if (most := models[wanted].max_model_len) and most < workload.longest_tokens:
            raise CommandError(
                f"{url} takes {most:,} tokens, and the longest request has "
                f"{workload.longest_tokens:,}; lower --context"
            )
    return wanted or ""


class RealSide:
    def __init__(
        self, workload: Workload, workers: list[Worker], client: Client | None, progress: Progress
    ) -> None:
        self._workload, self._workers, self._progress = workload, workers, progress
        self._counters = CounterReader(client)
        self._has_store = client is not None

    def steps(self, levels: Iterable[int]) -> Iterator[StepRecord]:
        seconds = self._workload.settle_s + self._workload.step_s
        crowd = self._workload.users(len(self._workers))
        for number, users in enumerate(levels):
            self._send_openings(crowd.join(users, 0), f"{users:,} users' first prompts")
            requests = crowd.requests(number * seconds, (number + 1) * seconds)
            yield self._measure(users, requests, number * seconds)

    def _send_openings(self, openings: list[Request], doing: str) -> None:
        """Sends each new user's history to every engine, so that their own caches start warm."""
        count = len(self._workers)
        for first in range(0, len(openings), count):
            self._progress(doing, first, len(openings))
            for hop in range(1, count + 1):
                requests = [
                    each._replace(due=monotonic(), engine=(each.engine + hop) % count)
                    for each in openings[first : first + count]
                ]
                send_requests(self._workers, requests)
                log = Log()
                while len(log.samples) < len(requests):
                    sleep(_OPENING_POLL_S)
                    gather(self._workers, log)
                if failure := max(sample.failure for sample in log.samples):
                    raise CommandError(f"an engine failed a user's first prompt: {failure}")

    def _measure(self, users: int, requests: list[Request], origin: float) -> StepRecord:
        self._counters.read()
        begin, log = monotonic() + _LEAD_S, Log()
        start = begin + self._workload.settle_s
        end = start + self._workload.step_s
        send_requests(
            self._workers, [each._replace(due=each.due - origin + begin) for each in requests]
        )
        while monotonic() < end or len(log.samples) < len(requests):
            sleep(POLL_S)
            gather(self._workers, log)
            self._counters.read()
            self._progress(f"{users:,} users", len(log.samples), len(requests))
        snapshots = self._counters.take(start, end)
        if self._has_store:
            log.transfers = [_transfer(*pair) for pair in pairwise(snapshots)]
        return StepRecord(
            users, start, end, log.between(start, end), _tokens_per_s(log, start, end), snapshots
        )


def _tokens_per_s(log: Log, start: float, end: float) -> float:
    """The tokens of the step's replies, over its length or the time that their ends spanned."""
    replies = [each for each in log.between(start, end).samples if not each.failure]
    ends = [each.due + each.total_s for each in replies] or [end]
    return sum(each.reply_tokens for each in replies) / max(end - start, max(ends) - min(ends))


def _transfer(before: Snapshot, after: Snapshot) -> TimedTransfer:
    gained = after.counters - before.counters
    return TimedTransfer(before.time, after.time, gained["read_bytes"], gained["stored_bytes"])


@contextlib.contextmanager
def open_side(
    urls: list[str],
    fields: dict[str, Any],
    workload: Workload,
    client: Client | None,
    progress: Progress,
) -> Iterator[RealSide]:
    template = RequestTemplate(workload, secrets.randbits(64), fields)
    with start_workers(len(urls), HttpSender, template) as workers:
        for worker, url in zip(workers, urls, strict=True):
            worker.send(HttpSender.set_url, url)
            worker.receive()
        yield RealSide(workload, workers, client, progress)
