"""Drives that fail, hang or lose power. As a script, this is a node on such drives."""

import ctypes
import errno
import functools
import json
import math
import os
import random
import signal
import threading
import time

import numpy as np

from kvstore_server import main
from kvstore_server.flash import tier
from kvstore_server.flash.device import aio, retry
from kvstore_server.flash.device.files import Files
from kvstore_server.flash.format.layout import DATA, HEADER_BYTES
from tests.nodes import ForkedNode

SECTOR = 512
HUNG_S = 3.0  # in place of the node's own patience
MOST_CALLS = 12


def set_fault(folder, **faults):
    """Sets what reads, writes or syncs do from now on: "hang", or an errno's name.

    `bad=[file, start, end]` makes a stretch of a file unreadable until it is written.
    """
    draft = folder.with_suffix(".draft")
    draft.write_text(json.dumps(faults))
    draft.replace(folder.with_suffix(".fault"))


class Power:
    """A cut undoes some of the sectors that have not been synced, on all drives at once."""

    def __init__(self, seed=0, on_cut=lambda: None):
        self.calls_left = None  # writes and syncs until the cut
        self.off = False
        self.lock = threading.RLock()
        self.unsynced = {}  # by path: each write's offset, and the bytes that it replaced
        self._random, self._on_cut = random.Random(seed), on_cut

    def use(self):
        if self.calls_left is not None:
            self.calls_left -= 1
            if self.calls_left < 0:
                self.cut()
        if self.off:
            raise OSError(errno.EIO, "the power is off")

    def cut(self):
        with self.lock:
            self.off = True
            while self.unsynced:
                self._undo(*self.unsynced.popitem())
            self._on_cut()

    def _undo(self, path, writes):
        size = path.stat().st_size
        chances = np.random.default_rng(self._random.getrandbits(32)).random(size // SECTOR + 1)
        lost = chances < self._random.choice([0, 0.01, 0.5, 1])
        with open(path, "r+b", buffering=0) as file:
            for offset, old in reversed(writes):
                now = np.frombuffer(os.pread(file.fileno(), len(old), offset), np.uint8)
                undone = lost[np.arange(offset, offset + len(now)) // SECTOR]
                torn = np.where(undone, np.frombuffer(old, np.uint8, len(now)), now)
                os.pwrite(file.fileno(), torn, offset)


class FaultyFiles(Files):
    most_single_writes = math.inf  # so that all pass through `write`

    def __init__(self, folder, power):
        super().__init__(folder)
        self._power = power

    def read(self, name, length, offset):
        self._suffer("read")
        if self._bad(name, offset, length):
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return super().read(name, length, offset)

    def write(self, name, data, offset):
        self._suffer("write")
        with self._power.lock:
            self._note_write(name, offset, len(data))
            super().write(name, data, offset)

    def transfer(self, operation, addresses, lengths, offsets):
        try:
            self._suffer("read" if operation == aio.READ else "write")
        except OSError as error:
            return np.full(len(offsets), -error.errno)
        if operation == aio.READ:
            results = super().transfer(operation, addresses, lengths, offsets)
            bad = self._bad(DATA, offsets + HEADER_BYTES, lengths) & np.ones(len(offsets), bool)
            for address, length in zip(addresses[bad], lengths[bad], strict=True):
                ctypes.memset(int(address), 0xEE, int(length))
            return np.where(bad, -errno.EIO, results)
        with self._power.lock:
            for offset, length in zip(offsets.tolist(), lengths.tolist(), strict=True):
                self._note_write(DATA, HEADER_BYTES + offset, length)
            return super().transfer(operation, addresses, lengths, offsets)

    def sync(self, name):
        self._suffer("sync")
        with self._power.lock:
            self._power.use()
            self._power.unsynced.pop(self.folder / name, None)

    def resize(self, data_bytes, record_limit):
        with self._power.lock:
            self._power.use()
            return super().resize(data_bytes, record_limit)

    def _faults(self):
        path = self.folder.with_suffix(".fault")
        return json.loads(path.read_text()) if path.exists() else {}

    def _suffer(self, call):
        while (fault := self._faults().get(call)) == "hang":
            time.sleep(0.02)
        if fault:
            raise OSError(code := getattr(errno, fault), os.strerror(code))

    def _bad(self, name, offset, length):
        file, start, end = self._faults().get("bad", ("", 0, 0))
        return (file == name) & (offset < end) & (offset + length > start)

    def _note_write(self, name, offset, length):
        self._power.use()
        if self._bad(name, offset, length):
            set_fault(self.folder)
        with open(self.folder / name, "rb", buffering=0) as file:
            old = os.pread(file.fileno(), length, offset).ljust(length, b"\0")
        self._power.unsynced.setdefault(self.folder / name, []).append((offset, old))


class FaultyNode(ForkedNode):
    """`seed` decides which sectors a power cut undoes."""

    module = "tests.server.flash.faulty"
    retry_s = retry.FIRST_PAUSE_S

    def __init__(self, *flags, seed=0):
        self.seed = seed
        super().__init__(*flags)

    def cut_power(self):
        """The node dies with it."""
        self.process.send_signal(signal.SIGUSR1)
        assert self.process.wait(20) == -signal.SIGKILL

    def cut_power_after(self, calls):
        """Lets this many more writes and syncs through, up to MOST_CALLS. It does not wait."""
        self.process.send_signal(signal.SIGRTMIN + calls)

    def _spawn(self, flags, environment):
        settings = {"POWER_SEED": str(self.seed), "RETRY_S": str(self.retry_s)}
        return super()._spawn(flags, environment | settings)


class QuicklyHealingNode(FaultyNode):
    retry_s = 0.02


if __name__ == "__main__":
    supply = Power(int(os.environ["POWER_SEED"]), lambda: signal.raise_signal(signal.SIGKILL))
    signal.signal(signal.SIGUSR1, lambda *_: supply.cut())
    for number in range(signal.SIGRTMIN, signal.SIGRTMIN + MOST_CALLS + 1):
        signal.signal(number, lambda got, _: setattr(supply, "calls_left", got - signal.SIGRTMIN))
    tier.HUNG_S, retry.FIRST_PAUSE_S = HUNG_S, float(os.environ["RETRY_S"])
    main.run = functools.partial(main.run, open_folder=lambda folder: FaultyFiles(folder, supply))
    main.main()
