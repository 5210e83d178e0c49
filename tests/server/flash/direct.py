"""A Store in the test's own process, with a client's methods. It restarts in milliseconds."""

import asyncio
import contextlib
from time import monotonic

import numpy as np
import uvloop

from kvstore import checksums
from kvstore_server.security.tenants import Share
from kvstore_server.settings import Settings
from kvstore_server.stores import open_stores
from tests.server.flash.faulty import FaultyFiles, Power


class Direct:
    """Unlike a client, it does not check checksums, so a test sees what the drives really gave."""

    def __init__(self, **settings):
        self.settings = {"ram": "4MiB", "max_blocks": 200_000} | settings
        self._starts = 0
        self._runner = asyncio.Runner(loop_factory=uvloop.new_event_loop)
        self._stack = contextlib.AsyncExitStack()
        self.run = self._runner.run

    def start(self, **changes):
        self.settings |= changes
        self._starts += 1
        self.power = power = Power(self._starts)
        opening = open_stores(
            {"": Share(Settings(**self.settings))}, lambda folder: FaultyFiles(folder, power)
        )
        self.store = self.run(self._stack.enter_async_context(opening))[""]
        self.drives = self.store.flash.drives
        return self

    def stop(self):
        self.run(self._stack.aclose())

    def restart(self, **changes):
        self.stop()
        self.start(**changes)

    def crash(self, **changes):
        self.power.cut()
        self.restart(**changes)

    def close(self):
        self.stop()
        self._runner.close()

    def call(self, function, *arguments):
        """Calls a function that starts tasks, and so needs the loop to be running."""

        async def call():
            return function(*arguments)

        return self.run(call())

    def wait(self, seconds):
        self.run(asyncio.sleep(seconds))

    def put(self, keys, blocks, timeout=20):
        sizes = np.array([len(block) for block in blocks], np.int32)
        shares = (sizes.cumsum() - 1) // self.store.put_bytes
        stored = self.store.offer(keys.digests)
        for share in np.unique(shares[~stored]):
            which = ((shares == share) & ~stored).nonzero()[0]
            stored[which] = self.run(self.write(keys[which], [blocks[n] for n in which], timeout))
        return stored

    def get(self, keys, timeout=20):
        return self.run(self.read(keys, timeout))

    def contains(self, keys):
        return self.store.contains(keys.digests)

    def delete(self, keys):
        return self.store.delete(keys.digests)

    def flush(self, timeout=20):
        return self.run(self.store.flash.flush(monotonic() + timeout))

    def erase(self, timeout=20, **options):
        return self.run(self.store.flash.erase(monotonic() + timeout, **options))

    async def read(self, keys, timeout=20):
        found, store = [None] * len(keys), self.store
        reading = store.read(keys.digests, None, monotonic() + timeout, borrow=False)
        with contextlib.closing(reading):
            while not reading.done:
                part = await reading.next()
                places = np.stack((part.positions, store.index.ram[part.slots], part.sizes), 1)
                for position, offset, size in places.tolist():
                    found[position] = bytes(store.ram.memory[offset : offset + size])
        return found

    async def write(self, keys, blocks, timeout=20):
        async def receive(offsets):
            for offset, block in zip(offsets.tolist(), blocks, strict=True):
                self.store.ram.memory[offset : offset + len(block)] = block
            return checksums.bind(checksums.hash_each(blocks), keys.digests)

        sizes = np.array([len(block) for block in blocks], np.int32)
        return await self.store.put(keys, sizes, monotonic() + timeout, receive)
