"""The client for asyncio."""

import asyncio
import contextlib
import os
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Self, TypeVar

from kvstore import Keys, protocol
from kvstore.arrays import Mask
from kvstore.attention import Attention, BlockShape
from kvstore_client.buffers.staging import capture
from kvstore_client.client import Client, Timeout
from kvstore_client.deadline import Deadline
from kvstore_client.routing.keeping import Keep
from kvstore_client.threads import submit

T = TypeVar("T")

_THREADS = 64


class AsyncClient:
    """`Client`'s methods, awaited. Each runs on a thread, so no copy or hash holds up the loop.

    A cancelled call ends only once nothing touches its buffers any more.
    """

    def __init__(self, target: str = protocol.DEFAULT_ADDRESS, **options: Any) -> None:
        """Takes the options of `Client`."""
        self._client = Client(target, **options)
        # By process, since threads do not survive a fork.
        self._threads: dict[int, ThreadPoolExecutor] = defaultdict(
            lambda: ThreadPoolExecutor(_THREADS, "kvstore")
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        self._client.close()
        if threads := self._threads.pop(os.getpid(), None):
            threads.shutdown(wait=False)

    def deadline(self, timeout: Timeout = None) -> Deadline:
        return self._client.deadline(timeout)

    async def match(
        self, keys: Keys, *, cached: int = 0, held: Mask | None = None, timeout: Timeout = None
    ) -> int:
        return await self._run(partial(self._client.match, cached=cached, held=held), timeout, keys)

    async def estimate(self, keys: Keys, *, copying: bool = True, timeout: Timeout = None) -> float:
        return await self._run(partial(self._client.estimate, copying=copying), timeout, keys)

    async def contains(self, keys: Keys, *, timeout: Timeout = None) -> Mask:
        return await self._run(self._client.contains, timeout, keys)

    async def put(
        self, keys: Keys, blocks: Any, *, sent: Mask | None = None, timeout: Timeout = None
    ) -> Mask:
        return await self._run(partial(self._client.put, sent=sent), timeout, keys, capture(blocks))

    async def get_into(self, keys: Keys, out: Any, *, timeout: Timeout = None) -> Mask:
        return await self._run(self._client.get_into, timeout, keys, capture(out))

    async def get(self, keys: Keys, *, timeout: Timeout = None) -> list[bytes | None]:
        return await self._run(self._client.get, timeout, keys)

    @contextlib.asynccontextmanager
    async def view(
        self, keys: Keys, *, timeout: Timeout = None
    ) -> AsyncIterator[list[memoryview | None]]:
        stack = contextlib.ExitStack()

        def enter(timeout: Deadline) -> list[memoryview | None]:
            return stack.enter_context(self._client.view(keys, timeout=timeout))

        try:
            yield await self._run(enter, timeout)
        finally:
            # On a thread of its own, since other calls may be keeping all those of a pool.
            closer = ThreadPoolExecutor(1, "kvstore")
            closed = asyncio.wrap_future(closer.submit(stack.close))
            closer.shutdown(wait=False)
            await asyncio.shield(closed)

    async def attend(
        self,
        keys: Keys,
        queries: Any,
        shape: BlockShape,
        *,
        scale: float | None = None,
        timeout: Timeout = None,
    ) -> Attention | None:
        attend = partial(self._client.attend, scale=scale)
        return await self._run(attend, timeout, keys, queries, shape)

    async def delete(self, keys: Keys, *, timeout: Timeout = None) -> Mask:
        return await self._run(self._client.delete, timeout, keys)

    async def prefetch(self, keys: Keys, *, timeout: Timeout = None) -> Mask:
        return await self._run(self._client.prefetch, timeout, keys)

    async def pin(self, keys: Keys, seconds: float, *, timeout: Timeout = None) -> Mask:
        return await self._run(self._client.pin, timeout, keys, seconds)

    async def keep(
        self, keys: Keys, seconds: float, *, name: str, tokens: int = 0, timeout: Timeout = 60
    ) -> Keep:
        keep = partial(self._client.keep, name=name, tokens=tokens)
        return await self._run(keep, timeout, keys, seconds)

    async def keeps(self, *, timeout: Timeout = 60) -> list[Keep]:
        return await self._run(self._client.keeps, timeout)

    async def release(self, name: str, *, timeout: Timeout = 60) -> bool:
        return await self._run(self._client.release, timeout, name)

    async def flush(self, timeout: Timeout = 60) -> bool:
        return await self._run(self._client.flush, timeout)

    async def stats(self, *, timeout: Timeout = None) -> dict[str, dict[str, Any]]:
        return await self._run(self._client.stats, timeout)

    async def _run(self, method: Callable[..., T], timeout: Timeout, *args: Any) -> T:
        deadline = self.deadline(timeout).branch()  # other calls may share it
        job = submit(self._threads[os.getpid()], partial(method, *args, timeout=deadline))
        done = asyncio.wrap_future(job)
        queued = deadline.branch()
        queued.on_cancel(job.cancel)
        try:
            await asyncio.wait([done], timeout=deadline.remaining_s)
            if job.cancel():  # it never got a thread; past the deadline it misses without waiting
                return method(*args, timeout=deadline.branch(0))
            return await asyncio.shield(done)
        except asyncio.CancelledError:
            deadline.cancel()
            while not done.done():
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([done])
            raise
        finally:
            queued.cancel()  # or a shared deadline would keep the job, and with it the result
