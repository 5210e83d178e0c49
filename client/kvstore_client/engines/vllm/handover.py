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
_RESERVE = 0.05  # of the timeout, kept for the last poll; as much again is for the lookup after it


def transfer_parameter(request: Request, name: str, default: Any = None) -> Any:
    return (request.kv_transfer_params or {}).get(name, default)


class Promise(NamedTuple):
    """A prefiller's word that it is saving the blocks of so many tokens.

    It travels in the request, so a user could forge one. All that a false one can do is make its
    own request wait.
    """

    tokens: int
    seal: str  # a hash of the last span's key, to see whether both engines make the same keys

    @classmethod
    def of(cls, chain: Chain, tokens: int, block_tokens: int) -> Self:
        size = chain.span_tokens(block_tokens)
        count = tokens // size
        return cls(tokens, digest(chain.keys(size, count - 1, count)[0].hex())[:16])

    def fits(self, chain: Chain, prompt_tokens: int, block_tokens: int) -> bool:
        """Whether it is for this prompt and these keys. The prefiller's blocks may be smaller."""
        whole = self.tokens < prompt_tokens and not self.tokens % chain.span_tokens(block_tokens)
        return whole and self == self.of(chain, self.tokens, block_tokens)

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


class PromiseWaiter:
    """Waits for promised blocks, in the caller's thread."""

    def __init__(self, client: Client, timeout_s: float) -> None:
        self._client = client
        self._timeout_s = timeout_s
        self._waiters: set[int] = set()
        self._closed = threading.Event()

    def wait(self, keys: Keys, since: float) -> float:
        """Waits until all are stored, or the timeout is nearly over. Returns what is left of it.

        The timeout starts again whenever a block arrives, so a long save may take long.
        """
        self._waiters.add(threading.get_ident())
        try:
            first_look, reserve_s = True, _RESERVE * self._timeout_s
            while (left_s := since + self._timeout_s - time.monotonic()) > 2 * reserve_s:
                stored = self._client.contains(keys, timeout=Deadline(left_s - reserve_s))
                if stored.all():
                    return self._timeout_s
                if stored.any() and not first_look:
                    since = time.monotonic()
                keys, first_look = keys[~stored], False
                if self._closed.wait(min(_POLL_S * len(self._waiters), left_s - 2 * reserve_s)):
                    break
            return max(left_s, reserve_s)
        finally:
            self._waiters.remove(threading.get_ident())

    def close(self) -> None:
        self._closed.set()
