"""One tenant's Attend calls: which are let in, and how their blocks reach the scanning threads.

    look up -> refuse what would be late -> wait for a turn -> get a step, scan, verify -> merge

Each *step* is an ordinary get, so flash, the tenant's quota, eviction and the counters treat it as
a read. Its blocks are shared out among the threads. A call holds only the blocks of one step, and
none while it waits for its turn.
"""

import asyncio
import logging
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from time import thread_time

import numpy as np

from kvstore import checksums, system
from kvstore.arrays import Digests, Hashes
from kvstore.attention import Attention, BlockShape, Floats
from kvstore.protocol import SIZE
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.views import Views
from kvstore_server import checks
from kvstore_server.admission.control import Caller
from kvstore_server.attention.scan import scan
from kvstore_server.store import Store

log = logging.getLogger(__name__)

_THREADS = min(system.usable_cores(), 4)  # more would mostly wait for the GIL
_CALLS_AT_ONCE = 4  # so that the threads have work while a call waits for flash
_MOST_CALLS = 64  # with those that wait

# *Work* is counted in stored numbers that are scanned for a few queries.
_QUERIES_THAT_DOUBLE_IT = 16  # for each KV head
_BLOCK_WORK = 4096  # a block's fixed cost
_LEAST_SHARE_WORK, _MOST_SHARE_WORK = 1 << 20, 16 << 20  # for one thread in one step
_MOST_SHARE_BLOCKS = 256  # small ones never release the GIL, and each costs the loop a view
_LEAST_WORK_PER_S = 2e9  # taken for granted, since an odd shape may be timed first


@dataclass
class _Call:
    digests: Digests
    shape: BlockShape
    queries: Floats
    model: int
    caller: Caller
    deadline: float
    scanned: int = 0  # blocks

    @cached_property
    def block_work(self) -> float:
        heavier: float = 1 + self.queries.shape[1] / _QUERIES_THAT_DOUBLE_IT
        return self.shape.numbers * heavier + _BLOCK_WORK

    def steps(self) -> list[slice]:
        most = _THREADS * min(max(int(_MOST_SHARE_WORK / self.block_work), 1), _MOST_SHARE_BLOCKS)
        return _even_slices(len(self.digests), math.ceil(len(self.digests) / most))

    def shares(self, count: int) -> list[slice]:
        """Of so many blocks, one for each thread that is worth waking."""
        worth = math.ceil(count * self.block_work / _LEAST_SHARE_WORK)
        return _even_slices(count, min(worth, _THREADS, count))


class Attender:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._turns = asyncio.Semaphore(_CALLS_AT_ONCE)
        self._admitted: dict[int, _Call] = {}
        # The best that a thread has done. A mean could sink so low that no call were let in to
        # correct it.
        self._work_per_s = _LEAST_WORK_PER_S

    async def attend(self, request: pb.AttendRequest, caller: Caller) -> pb.AttendReply:
        store, digests = self._store, checks.digests(request)
        (shape, queries), model = checks.attention(request), store.tag(request.model)
        if refused := checks.unreadable(store.lookups.sizes(digests), shape):
            store.lookups.count_unread(model, missing=refused.missing.count(1))
            return refused
        timeout_s, caller = checks.timeout_s(request), Caller(caller.id)  # no block uses the link
        call = _Call(digests, shape, queries, model, caller, store.clock() + timeout_s)
        if not len(digests):
            return Attention.over_nothing(queries).to_reply()
        if len(self._admitted) >= _MOST_CALLS or self._least_seconds(call) > timeout_s:
            store.lookups.count_unread(model, late=len(digests))
            return pb.AttendReply(late=True)
        self._admitted[id(call)] = call
        try:
            async with asyncio.timeout(timeout_s), self._turns:
                if whole := await self._over_all(call):
                    return whole.to_reply()
        except TimeoutError:
            pass
        finally:
            del self._admitted[id(call)]
        return checks.unreadable(store.lookups.sizes(digests), shape) or pb.AttendReply(late=True)

    def _least_seconds(self, call: _Call) -> float:
        """For the threads, behind the calls that came before, and for the drives and the quota."""
        calls = *self._admitted.values(), call
        work = sum((len(each.digests) - each.scanned) * each.block_work for each in calls)
        *_, reading_s = self._store.lookups.estimate(call.digests, call.caller)
        return max(work / self._work_per_s / _THREADS, reading_s)

    async def _over_all(self, call: _Call) -> Attention | None:
        """None unless every block was read, and was intact."""
        store, parts = self._store, list[Attention]()
        for step in call.steps():
            digests = call.digests[step]
            with store.get(
                digests,
                timeout_s=call.deadline - store.clock(),
                sizes=np.full(len(digests), call.shape.block_bytes, SIZE),
                caller=call.caller,
                model=call.model,
            ) as get:
                while call.scanned < step.stop:
                    if not (part := await get.next_part()).bytes:
                        return None
                    shares, hashes = await self._on_threads(call, get.views(part))
                    keys = digests[part.positions]
                    if (damaged := checksums.bind(hashes, keys) != part.checksums).any():
                        log.warning("dropping %d blocks that fail their checksums", damaged.sum())
                        store.delete(keys[damaged], corrupt=True)
                        return None
                    parts = [Attention.merge([*parts, *shares])]
                    call.scanned += len(keys)
        return parts[0]

    async def _on_threads(self, call: _Call, runs: Views) -> tuple[list[Attention], Hashes]:
        """If this is cancelled, a thread may go on reading freed space. Nobody sees its result."""
        size, start = call.shape.block_bytes, asyncio.get_running_loop().run_in_executor
        blocks = [run[at : at + size] for run in runs for at in range(0, len(run), size)]
        shares = (blocks[share] for share in call.shares(len(blocks)))
        done = await asyncio.gather(*(start(self._threads, self._scan, call, s) for s in shares))
        return [attention for attention, _ in done], np.concatenate([hashes for _, hashes in done])

    def _scan(self, call: _Call, blocks: Views) -> tuple[Attention, Hashes]:
        """On a thread."""
        began, work = thread_time(), len(blocks) * call.block_work
        result = scan(blocks, call.shape, call.queries)
        if work >= _LEAST_SHARE_WORK and (seconds := thread_time() - began) > 0:
            self._work_per_s = max(self._work_per_s, work / seconds)
        return result

    @cached_property
    def _threads(self) -> ThreadPoolExecutor:
        """Each tenant has its own, from its first call, so none waits behind another's scans."""
        return ThreadPoolExecutor(_THREADS, "scan")


def _even_slices(length: int, count: int) -> list[slice]:
    return [slice(length * n // count, length * (n + 1) // count) for n in range(count)]
