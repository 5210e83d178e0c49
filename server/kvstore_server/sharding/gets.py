"""A get that passes through the supervisor."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Iterator
from typing import Self

import numpy as np

from kvstore.arrays import Positions, batches, spans, starts_of, total
from kvstore.protocol import CHECKSUM, POSITION, SIZE, unpack
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.views import Views
from kvstore_server import checks
from kvstore_server.admission.control import Caller
from kvstore_server.ram.obstruction import Held
from kvstore_server.sharding.buffers import Buffers
from kvstore_server.sharding.merges import part_of
from kvstore_server.sharding.shard import Shard
from kvstore_server.sharding.stores import ShardStores, replies_of
from kvstore_server.store import GetPart
from kvstore_server.waiting import Clock

_WINDOW_BYTES = 8 << 20  # of a get at a time
_NOTHING: Positions = np.arange(0)


class RelayedGet:
    """Like the Store's `Get`. It fetches a window of blocks from their shards at a time."""

    def __init__(
        self,
        stores: ShardStores,
        buffers: Buffers,
        request: pb.GetRequest,
        caller: Caller,
        verify: bool,
        clock: Clock,
    ) -> None:
        self._digests = checks.digests(request)
        if request.sizes:
            unpack("sizes", request.sizes, SIZE, len(self._digests))
        self._stores, self._buffers, self._request = stores, buffers, request
        self._caller, self._verify, self._clock = caller, verify, clock
        self._deadline = clock() + checks.timeout_s(request)
        self._stack = contextlib.ExitStack()
        self._windows: Iterator[slice] | None = None
        self._parts: deque[GetPart] = deque()
        self._memory = memoryview(b"")
        self.bytes = self.wrong_sizes = self.cut = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    async def next_part(self) -> GetPart:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._deadline - self._clock()):
                if self._windows is None:
                    self._windows = await self._plan()
                while not (self._parts or self.cut) and (window := next(self._windows, None)):
                    await self._fetch(window)
        if self._parts:
            return self._parts.popleft()
        none = _NOTHING.astype(SIZE), _NOTHING.astype(CHECKSUM)
        return GetPart(_NOTHING, _NOTHING, _NOTHING, *none, bytes=0, last=True)

    def views(self, part: GetPart) -> Views:
        return spans(self._memory, part.offsets, part.sizes) if part.bytes else []

    def lend(self, part: GetPart) -> None:
        """It has no arena to lend from."""

    def ram_extents(self) -> Held:
        return _NOTHING, _NOTHING

    async def _plan(self) -> Iterator[slice]:
        self._places = await self._stores.find(self._digests)
        self.bytes = total(sizes := self._places.sizes)
        windows = list(batches(sizes, _WINDOW_BYTES))
        largest = max((total(sizes[window]) for window in windows), default=0)
        self._buffer, self._memory = await self._buffers.take(largest, self._stack)
        return iter(windows)

    async def _fetch(self, window: slice) -> None:
        """A shard is asked for the sizes that were found, so it cannot write past its stretch."""
        stores, sizes = self._stores, self._places.sizes
        wanted = np.frombuffer(self._request.sizes, SIZE) if self._request.sizes else sizes
        wanted = np.where(wanted == sizes, sizes, 0)  # which no block has
        timeout_ms = max(int((self._deadline - self._clock()) * 1000), 1)
        calls, stretches, offset = {}, {}, 0
        for shard, rows in stores.rows_by_shard(self._places.shards[window]).items():
            rows += window.start
            fields = {"sizes": wanted[rows].astype(SIZE).tobytes(), "timeout_ms": timeout_ms}
            request = part_of(self._request, rows, borrow=False, earlier_keys=b"", **fields)
            arguments = stores.tenant, request, self._caller, self._verify
            calls[shard] = shard.call(Shard.get, self._buffer, offset, *arguments)
            stretches[shard], offset = (rows, offset), offset + total(sizes[rows])
        for shard, replies in (await replies_of(calls)).items():
            rows, offset = stretches[shard]
            self.wrong_sizes += replies[0].wrong_sizes
            self.cut += replies[0].cut
            for reply in replies:
                if reply.positions:
                    self._parts.append(part := _part(reply, rows, offset))
                    offset += part.bytes


def _part(reply: pb.GetReply, rows: Positions, offset: int) -> GetPart:
    positions, sizes = (
        rows[np.frombuffer(reply.positions, POSITION)],
        np.frombuffer(reply.sizes, SIZE),
    )
    checksums, offsets = np.frombuffer(reply.checksums, CHECKSUM), offset + starts_of(sizes)
    return GetPart(positions, _NOTHING, offsets, sizes, checksums, total(sizes), last=False)
