"""Lets a call's reply go out before the eviction policy hears of the call."""

import asyncio
from collections.abc import Callable
from functools import partial

from kvstore.arrays import Array
from kvstore_server.eviction import Policy


class DeferredPolicy:
    """A Policy that works while the reply travels, which takes it out of the caller's wait.

    The policy still hears of each call in order, and of all of them before any block is added.
    """

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._loop = asyncio.get_running_loop()
        self._waiting: Callable[[], None] | None = None

    def matched(self, digests: Array, slots: Array) -> None:
        self._later(partial(self._policy.matched, digests, slots))

    def offered(self, digests: Array, slots: Array) -> None:
        self._later(partial(self._policy.offered, digests, slots))

    def read(self, slots: Array) -> None:
        if len(slots) > 1:
            self._later(partial(self._policy.read, slots))
        else:  # the policy only makes a note of these
            self._catch_up()
            self._policy.read(slots)

    def prefetched(self, slots: Array) -> None:
        self._later(partial(self._policy.prefetched, slots))

    def added(self, slots: Array) -> None:
        self._catch_up()
        self._policy.added(slots)

    def settle(self) -> None:
        self._catch_up()
        self._policy.settle()

    def _later(self, tell: Callable[[], None]) -> None:
        self._catch_up()
        self._waiting = tell
        self._loop.call_soon(self._catch_up)

    def _catch_up(self) -> None:
        if tell := self._waiting:
            self._waiting = None
            tell()
