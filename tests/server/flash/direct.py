"""A Store in the test's own process, for tests that force a race or look inside it.

Other tests use served.py, which goes through a real node and client.
"""

import asyncio
import contextlib
import time

import numpy as np
import uvloop

from kvstore import checksums
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.views import Cursor
from kvstore_server.security.tenants import Share
from kvstore_server.settings import Settings
from kvstore_server.store import Put
from kvstore_server.stores import open_stores
from tests.server.flash.faulty import FaultyFiles, Power


class Direct:
    """Unlike a client, it does not check checksums, so a test sees what the drives really gave."""

    def __init__(self, wall_clock=time.time, **settings):
        self._wall_clock = wall_clock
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
            {"": Share(Settings(**self.settings))},
            pb.HelloReply(),
            lambda tenant: [],
            lambda folder: FaultyFiles(folder, power),
            wall_clock=self._wall_clock,
        )
        self.store = self.run(self._stack.enter_async_context(opening))[""]
        # The Store's own parts, for the tests that look inside it.
        self.states, self.flash = self.store._states, self.store._flash
        self.index, self.drives = self.states.index, self.flash.drives
        self.arena = self.store._allocator.arena
        # This process outlives a power cut, but the host that it stands for would not.
        absences = self.flash._keeper._absences
        write_roster = absences.write_roster
        absences.write_roster = lambda *arguments: power.off or write_roster(*arguments)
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

    def wait_until(self, condition, seconds=20):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, "the condition never became true"
            self.wait(0.005)

    def put(self, keys, blocks, timeout=20):
        sizes = np.array([len(block) for block in blocks], np.int32)
        shares = (sizes.cumsum() - 1) // self.store.put_bytes
        stored = self.store.offer(keys.digests, keys.lineage, continuing=True)[0].stored
        for share in np.unique(shares[~stored]):
            which = ((shares == share) & ~stored).nonzero()[0]
            stored[which] = self.run(self.write(keys[which], [blocks[n] for n in which], timeout))
        return stored

    def get(self, keys, timeout=20):
        return self.run(self.read(keys, timeout))

    def per_drive(self, figure):
        return [getattr(drive.stats(), figure) for drive in self.drives]

    def contains(self, keys):
        return self.store.lookups.contains(keys.digests)

    def delete(self, keys):
        return self.store.delete(keys.digests)

    def pin(self, keys, seconds):
        return self.store.pin(b"client", keys.digests, seconds)

    def flush(self, timeout=20):
        return self.run(self.store.flush(timeout_s=timeout))

    def erase(self, timeout=20, **options):
        return self.run(self.flash.erase(time.monotonic() + timeout, **options))

    async def read(self, keys, timeout=20):
        found = [None] * len(keys)
        with self.store.get(keys.digests, timeout_s=timeout) as get:
            while True:
                part = await get.next_part()
                places = np.stack((part.positions, part.offsets, part.sizes), 1)
                for position, offset, size in places.tolist():
                    found[position] = bytes(self.arena.memory[offset : offset + size])
                if part.last:
                    return found

    async def write(self, keys, blocks, timeout=20, meanwhile=None, **fields):
        """`meanwhile` is awaited once the bytes are in the arena. `fields` are those of the Put."""

        async def receive(views):
            Cursor(map(memoryview, blocks)).read_into(views)
            if meanwhile:
                await meanwhile
            return checksums.bind(checksums.hash_each(blocks), keys.digests)

        sizes = np.array([len(block) for block in blocks], np.int32)
        put = Put(keys, sizes, timeout, admitted=True, **fields)
        return (await self.store.put(put, receive)).stored
