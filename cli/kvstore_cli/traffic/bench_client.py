"""One client of `kvstore bench`. Only its calls to the store are timed."""

from collections import Counter
from collections.abc import Callable
from time import monotonic  # one clock for all processes
from typing import NamedTuple

import numpy as np

from kvstore import Keys
from kvstore.arrays import Bytes, Mask
from kvstore_cli.store import client_problems, connect
from kvstore_cli.traffic.content import Content
from kvstore_client.client import Client

_MATCHES_PER_ROUND = 64


class Timing(NamedTuple):
    instants_s: list[float]  # the start, then the end of each call
    done_blocks: int
    asked_blocks: int


class BenchClient:
    def __init__(self, target: str) -> None:
        self._target = target
        self._clients: dict[str, Client] = {}

    def prepare(self, lane: str, batches: list[Keys], block_bytes: int) -> None:
        if lane not in self._clients:
            self._clients[lane] = connect(self._target, lane)
        self._client = self._clients[lane]
        self._batches = batches
        self._content = Content(block_bytes)
        self._blocks = [self._content.make(keys) for keys in batches]
        self._outs = [np.zeros_like(blocks) for blocks in self._blocks]
        self._hits: list[Mask] = []

    def put(self) -> Timing:
        return self._move(self._client.put, self._blocks)[0]

    def get(self) -> Timing:
        timing, self._hits = self._move(self._client.get_into, self._outs)
        return timing

    def match(self) -> Timing:
        keys, instants_s, matched = self._batches[0], [monotonic()], 0
        for _ in range(_MATCHES_PER_ROUND):
            matched += self._client.match(keys)
            instants_s.append(monotonic())
        return Timing(instants_s, matched, _MATCHES_PER_ROUND * len(keys))

    def end_round(self) -> int:
        """Returns the number of wrong blocks.

        It deletes all blocks, since a put of one that is already stored would send no bytes.
        """
        wrong = sum(map(self._content.count_wrong, self._batches, self._outs, self._hits))
        for out in self._outs:
            out.fill(0)
        self._client.delete(Keys.join(self._batches))
        return wrong

    def problems(self) -> Counter[str]:
        return sum((client_problems(c.stats()) for c in self._clients.values()), Counter())

    def _move(
        self, call: Callable[[Keys, Bytes], Mask], buffers: list[Bytes]
    ) -> tuple[Timing, list[Mask]]:
        instants_s, masks = [monotonic()], []
        for keys, buffer in zip(self._batches, buffers, strict=True):
            masks.append(call(keys, buffer))
            instants_s.append(monotonic())
        return Timing(instants_s, int(np.count_nonzero(masks)), np.size(masks)), masks
