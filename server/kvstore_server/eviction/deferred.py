"""Lets a call's reply go out before the eviction policy hears of the call."""

import asyncio
from collections.abc import Callable
from functools import partial

from kvstore.arrays import Digests, Mask
from kvstore_server.eviction import Policy
from kvstore_server.index import Slots


class DeferredPolicy:
    """Tells a policy of each lookup on the loop's next turn, while the reply is travelling.

    Only one call waits at a time. So the policy still hears of them in order, and of all of them
    before a block is added.
    """

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._loop = asyncio.get_running_loop()
        self._waiting: Callable[[], None] | None = None

    def matched(self, digests: Digests, slots: Slots, ours: Mask | None = None) -> None:
        self._later(partial(self._policy.matched, digests, slots, ours))

    def offered(self, digests: Digests, slots: Slots, parent: int = 0) -> None:
        self._later(partial(self._policy.offered, digests, slots, parent))

    def read(self, slots: Slots) -> None:
        if len(slots) == 1:  # the policy puts that off itself, for less than a turn of the loop
            self._catch_up()
            self._policy.read(slots)
        else:
            self._later(partial(self._policy.read, slots))

    def prefetched(self, slots: Slots) -> None:
        self._later(partial(self._policy.prefetched, slots))

    def added(self, slots: Slots) -> None:
        self._catch_up()
        self._policy.added(slots)

    def returned(self, slots: Slots) -> None:
        self._catch_up()
        self._policy.returned(slots)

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
