"""A process that uses the store as an engine would, and checks every promise as it goes."""

import multiprocessing
import os
import random
import time
import zlib
from collections import Counter, deque
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack

import numpy as np
import psutil

from kvstore import Namespace
from kvstore_cli.traffic.content import Content
from kvstore_client import Client
from tests.blocks import KIB, MIB, eventually

# A model for each: its blocks' size, and the most blocks in a conversation.
SHAPES = [(512, 400), (23_040, 64), (64 * KIB, 40), (MIB + 1, 3)]
CONTENTS = {size: Content(size) for size, _ in SHAPES}
_LIVE_CONVERSATIONS = 60  # more than RAM holds
_NEW_CONVERSATIONS_A_SECOND = 2  # so that the drives turn over too
_THINKING_S = 0.1
_THREADS = 2
_SENTINEL = 0xA5

_processes = multiprocessing.get_context("spawn")


class Engine:
    """The soak's handle on the process, which exits with an error if a promise is broken."""

    def __init__(self, target, tenant, environment, seed, **options):
        self.name = f"engine ({tenant}, {', '.join(f'{k}={v}' for k, v in options.items())})"
        self._pipe, theirs = _processes.Pipe()
        arguments = theirs, target, tenant, environment, seed, options
        self._child = _processes.Process(target=_run, args=arguments, daemon=True)
        self._child.start()
        self.process = psutil.Process(self._child.pid)
        theirs.close()
        self._pipe.recv()

    @property
    def alive(self):
        return self._child.is_alive()

    def hold_blocks(self):
        """Returns once it has pins and an open view, which it never gives back."""
        self._pipe.send("hold")
        self._pipe.recv()

    def finish(self):
        """Returns its counts, once it has seen hits resume and a flush succeed."""
        self._pipe.send("finish")
        return self._pipe.recv()

    def close(self):
        self._child.kill()
        self._child.join()
        self._pipe.close()


def _run(pipe, target, tenant, environment, seed, options):
    os.environ.update(environment)
    import prometheus_client  # noqa: F401 (as an engine would, which turns the export on)

    with Client(target, **options) as client, ThreadPoolExecutor() as threads:
        users = [_User(client, tenant, f"{seed}/{n}") for n in range(_THREADS)]
        chats = [threads.submit(user.chat) for user in users]
        pipe.send("started")
        try:
            while not wait(chats, 0.1, FIRST_EXCEPTION).done and not pipe.poll():
                pass
            if pipe.poll() and pipe.recv() == "hold":
                _User(client, tenant, seed).hold_blocks(pipe)
        finally:
            for user in users:
                user.done = True
        for chat in chats:
            chat.result()
        eventually(users[0].round_trip)
        eventually(client.flush)  # every node has caught up with this client's deletes
    longest_s = max(user.late_s for user in users)
    pipe.send((sum((user.counts for user in users), Counter()), longest_s))


class _User:
    def __init__(self, client, tenant, seed):
        self.done = False
        self.counts = Counter()
        self.late_s = -np.inf  # the most by which a call passed its deadline
        self._client, self._random = client, random.Random(seed)
        # Tenants use the same keys for other bytes, so a leak between them is a wrong byte.
        self._stamp = zlib.crc32(tenant.encode()) % 255 + 1
        most_bytes = max(size * count for size, count in SHAPES)
        # All are touched now, so that they add nothing to the process's memory later.
        self._buffers = deque(np.full((3, most_bytes), _SENTINEL, np.uint8))
        self._suspects = deque(np.full((4, most_bytes), _SENTINEL, np.uint8))

    def chat(self):
        while not self.done:
            self._turn(*self._conversation())
            time.sleep(self._random.expovariate(1 / _THINKING_S))

    def round_trip(self):
        keys, blocks = self._conversation(self._random.getrandbits(60))
        return self._client.put(keys, blocks).all() and self._get(keys, blocks).all()

    def hold_blocks(self, pipe):
        keys, blocks = self._conversation()
        self._client.put(keys, blocks)
        self._client.pin(keys, 3600)
        with self._client.view(keys):
            pipe.send("holding")
            pipe.recv()

    def _conversation(self, number=None):
        if number is None:
            newest = int(time.monotonic() * _NEW_CONVERSATIONS_A_SECOND)
            number = newest - self._random.randrange(_LIVE_CONVERSATIONS)
        size, most = SHAPES[number % len(SHAPES)]
        space = Namespace(f"model-{size}", "uint8", 1, salt=str(number))
        keys = space.keys(range(self._random.randint(1, most)))
        return keys, CONTENTS[size].make(keys) ^ np.uint8(self._stamp)

    def _turn(self, keys, blocks):
        client, choose = self._client, self._random
        held = self._timed(client.match, keys)
        wanted = slice(choose.choice([held, held, held, 1, len(keys)]) or 1)
        read = choose.choice([self._get_into, self._get_scattered, self._get, self._view])
        hit = read(keys[wanted], blocks[wanted])
        self.counts.update(blocks_read=int(hit.sum()), blocks_missed=int((~hit).sum()))
        self.counts["bytes_read"] += int(hit.sum()) * blocks.shape[1]
        if held < len(keys) or not hit.all():
            self._timed(client.put, keys, blocks)
        if choose.random() < 0.2:
            method, *arguments = choose.choice(
                [
                    (client.delete, keys[len(keys) // 2 :]),
                    (client.pin, keys, 1),
                    *((ask, keys) for ask in (client.prefetch, client.contains, client.estimate)),
                    (client.flush,),
                    (client.stats,),
                ]
            )
            self._timed(method, *arguments)

    def _timed(self, method, *arguments):
        timeout = self._random.choice([0.5, 2.0])
        began = time.monotonic()
        result = method(*arguments, timeout=timeout)
        late_s = time.monotonic() - began - timeout
        self.late_s = max(self.late_s, late_s)
        self.counts.update(calls=1, late_calls=late_s > 0)
        if late_s > 0:
            print(f"{method.__name__} passed its deadline by {late_s * 1e3:.0f} ms", flush=True)
        return result

    def _get_into(self, keys, blocks, cut=lambda out: out):
        """Buffers take turns, so bytes that come after their call have time to show."""
        self._buffers.rotate()
        assert (self._buffers[0] == _SENTINEL).all(), "a buffer was written to after its call"
        out = self._buffers[0][: blocks.size].reshape(blocks.shape)
        hit = self._timed(self._client.get_into, keys, cut(out))
        assert np.array_equal(out[hit], blocks[hit]), "wrong bytes"
        out.fill(_SENTINEL)
        if not hit.all():  # a frozen node may answer seconds from now
            self._suspects.append(self._buffers[0])
            self._buffers[0] = self._suspects.popleft()
        return hit

    def _get_scattered(self, keys, blocks):
        return self._get_into(keys, blocks, lambda out: [np.array_split(row, 3) for row in out])

    def _get(self, keys, blocks):
        return _checked(self._timed(self._client.get, keys), blocks)

    def _view(self, keys, blocks):
        with ExitStack() as stack:

            def view(timeout):
                return stack.enter_context(self._client.view(keys, timeout=timeout))

            views = self._timed(view)
            time.sleep(0.01)
            return _checked(views, blocks)


def _checked(found, blocks):
    for got, block in zip(found, blocks, strict=True):
        assert got is None or bytes(got) == block.tobytes(), "wrong bytes"
    return np.array([got is not None for got in found])
