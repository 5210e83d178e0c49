"""Prefill and decode on separate engines.

A prefiller answers before its save has ended. So its answer carries a promise of blocks, which the
proxy passes to the decoder, and the decoder waits for them.
"""

import threading
import time
from typing import Any, NamedTuple, Self

from vllm.v1.request import Request

from kvstore import Keys
from kvstore_client import Client
from kvstore_client.deadline import Deadline
from kvstore_client.engines.identity import digest
from kvstore_client.engines.vllm.chain import Chain

_PARAMETER = "kvstore_promise"
_POLL_S = 0.002  # between two questions to the store, however many requests are waiting
_SPARE = 0.05  # of the timeout: for the last poll, and again for looking up what did arrive


def transfer_parameter(request: Request, name: str, default: Any = None) -> Any:
    return (request.kv_transfer_params or {}).get(name, default)


class Promise(NamedTuple):
    """It comes through the client, who may forge it, so it only ever makes that request wait."""

    tokens: int
    seal: str  # differs between engines that would not find each other's blocks

    @classmethod
    def of(cls, chain: Chain, tokens: int, block_tokens: int) -> Self:
        count = tokens // block_tokens
        return cls(tokens, digest(chain.keys(block_tokens, count - 1, count)[0].hex())[:16])

    @classmethod
    def given_to(cls, request: Request) -> Self | None:
        if transfer_parameter(request, "remote_engine_id"):  # another connector hands it over
            return None
        match transfer_parameter(request, _PARAMETER):
            case {"tokens": int(tokens), "seal": str(seal)} if tokens > 0:
                return cls(tokens, seal)
        return None

    def as_parameters(self) -> dict[str, Any]:
        return {_PARAMETER: self._asdict()}


class Arrivals:
    """Waits for promised blocks, in the caller's thread."""

    def __init__(self, client: Client, timeout_s: float) -> None:
        self._client = client
        self._timeout_s = timeout_s
        self._waiters: set[int] = set()
        self._closed = threading.Event()

    def wait(self, keys: Keys, since: float) -> float:
        """Until all are stored, or the timeout is nearly over. Returns what is left of it.

        It starts anew whenever a block arrives, so a long save may take long.
        """
        self._waiters.add(threading.get_ident())
        try:
            first_look, spare_s = True, _SPARE * self._timeout_s
            while (left_s := since + self._timeout_s - time.monotonic()) > 2 * spare_s:
                held = self._client.contains(keys, timeout=Deadline(left_s - spare_s))
                if held.all():
                    return self._timeout_s
                if held.any() and not first_look:
                    since = time.monotonic()
                keys, first_look = keys[~held], False
                if self._closed.wait(min(_POLL_S * len(self._waiters), left_s - 2 * spare_s)):
                    break
            return max(left_s, spare_s)
        finally:
            self._waiters.remove(threading.get_ident())

    def close(self) -> None:
        self._closed.set()
