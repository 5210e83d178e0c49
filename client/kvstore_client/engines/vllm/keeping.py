"""Requests that ask for their prompt to be kept in the store. docs/warm.md is their manual.

`kvstore_keys` asks only for the prompt's keys, with which `kvstore warm` keeps the blocks itself.
`kvstore_keep` has the engine keep them, with the engine's own access to the store. So that one is
refused unless the engine's operator has allowed it. A reply cannot wait for the store, so it says
"pending", and the reply to the next request of that name tells how it ended.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any

from vllm.v1.request import Request

from kvstore.protocol import check_keep
from kvstore_client import Client, Keep
from kvstore_client.engines.vllm.handover import transfer_parameter
from kvstore_client.engines.vllm.metrics import logger
from kvstore_client.engines.warming import KEYS_PARAMETER, Prefix, keep_once_saved

_KEEP_PARAMETER = "kvstore_keep"
_THREADS = 4
_MOST_PENDING = 256
_MOST_NAMES = 1024  # whose last outcome is remembered
_PATIENCE_TIMEOUTS = 5  # a save may queue behind others, each of which has a whole timeout


class RefusalError(Exception):
    """Why a request gets no keys or no keep. It goes into the reply."""


class KeepRequests:
    def __init__(self, client: Client, *, allowed: bool) -> None:
        self._client, self._allowed = client, allowed
        self._patience_s = _PATIENCE_TIMEOUTS * client.deadline().remaining_s
        self._threads = ThreadPoolExecutor(_THREADS, "kvstore-keep")
        self._room = threading.Semaphore(_MOST_PENDING)
        self._closed = threading.Event()
        # By name, the oldest first: a hash of what was last asked for, and the work on it.
        self._last: dict[str, tuple[int, Future[Keep]]] = {}

    def wanted_by(self, request: Request) -> bool:
        """Whether someone will wait for all of this request's prompt to be in the store."""
        keeps = self._allowed and transfer_parameter(request, _KEEP_PARAMETER)
        return bool(keeps or transfer_parameter(request, KEYS_PARAMETER))

    def answer(self, request: Request, prefix_of: Callable[[Request], Prefix]) -> dict[str, Any]:
        """The reply's `kv_transfer_params`, for a request that has ended."""
        answers: dict[str, Callable[[], dict[str, Any]]] = {
            KEYS_PARAMETER: lambda: prefix_of(request).as_json(),
            _KEEP_PARAMETER: lambda: self._start_keep(request, prefix_of),
        }
        reply = {}
        for parameter, answer in answers.items():
            if transfer_parameter(request, parameter):
                try:
                    reply[parameter] = answer()
                except RefusalError as refusal:
                    reply[parameter] = {"error": str(refusal)}
        return reply

    def close(self) -> None:
        self._closed.set()
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _start_keep(
        self, request: Request, prefix_of: Callable[[Request], Prefix]
    ) -> dict[str, Any]:
        if not self._allowed:
            raise RefusalError('the engine\'s operator has not set "allow_keep"')
        asked = transfer_parameter(request, _KEEP_PARAMETER)
        if not isinstance(asked, dict) or asked.keys() != {"name", "seconds"}:
            raise RefusalError('it must be like {"name": "manual", "seconds": 3600}')
        try:
            check_keep(name := asked["name"], seconds := asked["seconds"])
        except ValueError as error:
            raise RefusalError(str(error)) from None
        prefix = prefix_of(request)
        reply: dict[str, Any] = {"state": "pending", "tokens": prefix.tokens}
        wanted = hash((bytes(prefix.keys), seconds))
        last_wanted, previous = self._last.get(name, (0, None))
        if previous:
            reply["previous"] = _outcome(previous)
            # More work would hide this work's outcome from a caller that keeps asking.
            if reply["previous"] == {"state": "pending"} and wanted == last_wanted:
                return reply
        if not self._room.acquire(blocking=False):
            raise RefusalError(f"{_MOST_PENDING} keeps are waiting for the store already")
        work = self._threads.submit(self._keep, prefix, seconds, name, previous)
        work.add_done_callback(partial(self._log, name))
        self._last.pop(name, None)
        self._last[name] = wanted, work
        if len(self._last) > _MOST_NAMES:
            del self._last[next(iter(self._last))]
        return reply

    def _keep(
        self, prefix: Prefix, seconds: float, name: str, previous: Future[Keep] | None
    ) -> Keep:
        if previous:  # if that one ended last, it would replace this one
            wait([previous])
        return keep_once_saved(self._client, prefix, seconds, name, self._patience_s, self._closed)

    def _log(self, name: str, ended: Future[Keep]) -> None:
        self._room.release()
        if error := (outcome := _outcome(ended)).get("error"):
            logger.warning("kvstore: %r was not kept: %s", name, error)
        else:
            until = time.ctime(outcome["until"])
            logger.info("kvstore: %r is kept until %s: %d tokens", name, until, outcome["tokens"])


def _outcome(work: Future[Keep]) -> dict[str, Any]:
    if not work.done():
        return {"state": "pending"}
    if error := "the engine stopped" if work.cancelled() else work.exception():
        return {"error": str(error)}
    keep = work.result()
    return {"state": "kept", "tokens": keep.tokens, "until": keep.until}
