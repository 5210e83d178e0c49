"""One tenant's Attend calls: which are let in, and how their blocks reach the scanning threads.

    look up -> refuse what would be late -> wait for a turn -> get a step, scan, verify -> merge

Each *step* is an ordinary get, so flash, the tenant's quota, eviction and the counters treat it as
a read. A call holds only the blocks of the steps that are under way, and none while it waits.
"""

import asyncio
import logging
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from time import thread_time

import numpy as np

from kvstore import checksums, system
from kvstore.arrays import Digests, Hashes, Mask
from kvstore.attention import Attention, BlockShape, Floats
from kvstore.protocol import SIZE
from kvstore.v1 import kvstore_pb2 as pb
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
_LEAST_STEP_WORK, _MOST_STEP_WORK = 1 << 20, 8 << 20
_FIRST_WORK_PER_S = 2e9  # until a step has been timed


@dataclass
class _Call:
    digests: Digests
    shape: BlockShape
    queries: Floats
    model: int
    caller: Caller
    deadline: float
    whole: Attention  # over the blocks that are `scanned`
    scanned: Mask

    @cached_property
    def block_work(self) -> float:
        heavier: float = 1 + self.queries.shape[1] / _QUERIES_THAT_DOUBLE_IT
        return self.shape.numbers * heavier + _BLOCK_WORK

    def steps(self) -> list[slice]:
        count = len(self.digests)
        most = max(int(_MOST_STEP_WORK / self.block_work), 1)
        rounds = math.ceil(count / most / _THREADS)  # so that the threads end together
        size = math.ceil(max(count / rounds / _THREADS, _LEAST_STEP_WORK / self.block_work))
        return [slice(start, min(start + size, count)) for start in range(0, count, size)]


class Attender:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._turns = asyncio.Semaphore(_CALLS_AT_ONCE)
        self._admitted: dict[int, _Call] = {}
        # The best that a thread has done. A mean could sink so low that no call were let in to
        # correct it.
        self._work_per_s = 0.0

    async def attend(self, request: pb.AttendRequest, caller: Caller) -> pb.AttendReply:
        store, digests = self._store, checks.digests(request)
        (shape, queries), model = checks.attention(request), store.tag(request.model)
        if refused := checks.unreadable(store.lookups.sizes(digests), shape):
            store.lookups.count_unread(model, missing=refused.missing.count(1))
            return refused
        timeout_s, caller = checks.timeout_s(request), Caller(caller.id)  # no block uses the link
        call = _Call(
            digests,
            shape,
            queries,
            model,
            caller,
            store.clock() + timeout_s,
            Attention.over_nothing(queries),
            np.zeros(len(digests), bool),
        )
        if not len(digests):
            return call.whole.to_reply()
        if len(self._admitted) >= _MOST_CALLS or self._least_seconds(call) > timeout_s:
            store.lookups.count_unread(model, late=len(digests))
            return pb.AttendReply(late=True)
        self._admitted[id(call)] = call
        try:
            async with asyncio.timeout(timeout_s), self._turns, asyncio.TaskGroup() as workers:
                todo = iter(steps := call.steps())
                for _ in steps[:_THREADS]:
                    workers.create_task(self._work_through(call, todo))
        except TimeoutError:
            pass
        finally:
            del self._admitted[id(call)]
        if call.scanned.all():
            return call.whole.to_reply()
        return checks.unreadable(store.lookups.sizes(digests), shape) or pb.AttendReply(late=True)

    def _least_seconds(self, call: _Call) -> float:
        """For the threads, behind the calls that came before, and for the drives and the quota."""
        calls = *self._admitted.values(), call
        work = sum(np.count_nonzero(~each.scanned) * each.block_work for each in calls)
        *_, reading_s = self._store.lookups.estimate(call.digests, call.caller)
        return max(float(work) / (self._work_per_s or _FIRST_WORK_PER_S) / _THREADS, reading_s)

    async def _work_through(self, call: _Call, steps: Iterator[slice]) -> None:
        for step in steps:
            await self._take_step(call, step)
            if not call.scanned[step].all():
                list(steps)  # leaves none for the other workers, since a part is of no use

    async def _take_step(self, call: _Call, step: slice) -> None:
        """If this is cancelled, a thread may go on reading freed space. Nobody sees its result."""
        store, size = self._store, call.shape.block_bytes
        digests, loop = call.digests[step], asyncio.get_running_loop()
        with store.get(
            digests,
            timeout_s=call.deadline - store.clock(),
            sizes=np.full(len(digests), size, SIZE),
            caller=call.caller,
            model=call.model,
        ) as get:
            while (part := await get.next_part()).bytes:
                runs = get.views(part)
                blocks = [run[at : at + size] for run in runs for at in range(0, len(run), size)]
                its, hashes = await loop.run_in_executor(self._threads, self._scan, call, blocks)
                keys = digests[part.positions]
                if (damaged := checksums.bind(hashes, keys) != part.checksums).any():
                    log.warning("dropping %d blocks that fail their checksums", damaged.sum())
                    store.delete(keys[damaged], corrupt=True)
                    return
                call.whole = Attention.merge([call.whole, its])
                call.scanned[step][part.positions] = True

    def _scan(self, call: _Call, blocks: list[memoryview]) -> tuple[Attention, Hashes]:
        """On a thread."""
        began, work = thread_time(), len(blocks) * call.block_work
        result = scan(blocks, call.shape, call.queries)
        if work >= _LEAST_STEP_WORK and (seconds := thread_time() - began) > 0:
            self._work_per_s = max(self._work_per_s, work / seconds)
        return result

    @cached_property
    def _threads(self) -> ThreadPoolExecutor:
        """Each tenant has its own, from its first call, so none waits behind another's scans."""
        return ThreadPoolExecutor(_THREADS, "scan")
