"""Clients that record all they do. As a script, this is one of them, or else `kvstore` itself."""

import functools
import hashlib
import itertools
import logging
import operator
import os
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kvstore import Namespace
from kvstore_client import Client
from tests.history.checker import REPLICAS
from tests.history.operations import GARBAGE, AnnouncingJournal, Journal

# A key is SALT/NAME. These are put and erased over and over. Others are put once, and kept.
SALTS = {f"s{salt}": [f"s{salt}/{name}" for name in range(8)] for salt in range(16)}
CONTESTED = [*itertools.chain(*SALTS.values())]
# A client's delete also goes to its near cache, which then takes no copy of that key for a while.
# So such a client deletes only these, and the near cache keeps stale copies of the others.
_DELETED_NEARBY = CONTESTED[: len(CONTESTED) // 2]
TIMEOUT_S = 2.0
_THINKING_S = 0.15


def keys_of(names):
    runs = itertools.groupby((name.split("/") for name in names), operator.itemgetter(0))
    keys = (
        Namespace("history", "uint8", 1, salt=salt).named([name for _, name in run])
        for salt, run in runs
    )
    return functools.reduce(operator.add, keys)


@functools.lru_cache(1024)
def block(key, put_id):
    """It names its put. A few are too large to go in one message with their request."""
    size = 40_000 if key.endswith("0/0") else 200
    return f"{put_id} ".encode() + hashlib.shake_128(f"{key} {put_id}".encode()).digest(size)


def put_id_of(key, found):
    put_id = found.partition(b" ")[0].decode("ascii", "replace")
    return put_id if found == block(key, put_id) else GARBAGE


class RecordedClient:
    def __init__(self, journal, name, target, lane="auto", near=None):
        self.journal, self._name, self._puts = journal, name, itertools.count()
        self._client = Client(target, replicas=REPLICAS, lane=lane, near=near, timeout=TIMEOUT_S)
        self._deletable = _DELETED_NEARBY if near else CONTESTED

    @classmethod
    def open(cls, journal, name, target, **options):
        """For a client of the whole cluster. The checker holds a new one to a further promise."""
        made = []
        journal.record("open", name, lambda: made.append(cls(journal, name, target, **options)))
        return made[0]

    def close(self):
        self._client.close()

    def put(self, names):
        put_id = f"{self._name}#{next(self._puts)}"
        keys, blocks = keys_of(names), [block(name, put_id) for name in names]

        def put():
            return [*itertools.compress(names, self._client.put(keys, blocks))]

        self._record("put", put, keys=names, id=put_id)

    def delete_some(self, choose):
        names = sorted(choose.sample(self._deletable, 6))
        keys = keys_of(names)

        def delete():
            return [*itertools.compress(names, self._client.delete(keys))]

        self._record("delete", delete, keys=names)

    def flush(self):
        self._record("flush", lambda: self._client.flush(TIMEOUT_S))

    def read(self, names=CONTESTED):
        keys = keys_of(names)

        def read():
            found = zip(names, self._client.get(keys), strict=True)
            return {name: put_id_of(name, block) for name, block in found if block is not None}

        self._record("read", read)

    def act(self, choose):
        match choose.choices(["read", "put", "keep", "delete", "flush"], [3, 4, 1, 2, 2])[0]:
            case "read":
                self.read()
            case "put":
                self.put(sorted(choose.sample(CONTESTED, 6)))
            case "keep":
                self.put([f"kept/{choose.getrandbits(64):x}" for _ in range(3)])
            case "delete":
                self.delete_some(choose)
            case "flush":
                self.flush()

    def _record(self, kind, call, **fields):
        self.journal.record(kind, self._name, call, timeout=TIMEOUT_S, **fields)


def stay(client, choose):
    """Two threads share the client until SIGTERM."""
    done = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: done.set())

    def work(seed):
        choose = random.Random(seed)
        while not done.wait(choose.expovariate(1 / _THINKING_S)):
            client.act(choose)

    with ThreadPoolExecutor() as threads:
        list(threads.map(work, [choose.random(), choose.random()]))
    client.close()


def visit(client, choose):
    """A few calls, the first at once. It may end without a flush, and without closing."""
    for _ in range(choose.randint(0, 3)):
        client.act(choose)
    client.delete_some(choose)
    time.sleep(choose.choice([0, 0.2]))
    if choose.random() < 0.8:
        client.flush()
    if choose.random() < 0.5:
        os._exit(0)
    client.close()


def doomed(client, choose):
    """After a few calls, or none, it announces one after another until it is killed."""
    for _ in range(choose.randint(0, 2)):
        client.act(choose)
    client.journal = AnnouncingJournal(client.journal.path)
    while True:
        client.act(choose)


def main(role, *arguments):
    if role == "kvstore":
        from kvstore_cli.main import main as kvstore

        sys.argv = [role, *arguments]
        return kvstore()
    journal, name, target, lane, near, seed = arguments
    logging.disable(logging.WARNING)
    client = RecordedClient.open(Journal(Path(journal)), name, target, lane=lane, near=near or None)
    return {"stay": stay, "visit": visit, "doomed": doomed}[role](client, random.Random(seed))


if __name__ == "__main__":
    main(*sys.argv[1:])
