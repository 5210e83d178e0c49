"""Keeps the loop awake between the calls of a client that calls again at once.

Waking a sleeping CPU, and warming its caches again, takes longer than a small call does.
"""

import asyncio
import os
from time import monotonic

QUICK_S = 100e-6  # a client that calls again within this time is waited for, for as long


class Poller:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._until = 0.0  # 0 while the loop may sleep

    def stay_awake(self) -> None:
        if not self._until:
            self._loop.call_soon(self._turn)
        self._until = monotonic() + QUICK_S

    def _turn(self) -> None:
        """The loop does not sleep while it has a callback to run."""
        if monotonic() < self._until:
            os.sched_yield()  # on a busy host, the client may be waiting for this very CPU
            self._loop.call_soon(self._turn)
        else:
            self._until = 0.0
