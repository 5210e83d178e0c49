"""Keeps clients coming and going on both hosts, while the faults happen."""

import contextlib
import itertools
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tests.history import clients
from tests.history.clients import SALTS, RecordedClient
from tests.history.operations import NEAR, cut_short

_DOOMED_SHARE = 1 / 3  # of the short-lived clients


class Traffic:
    def __init__(self, cluster, seed):
        self._cluster, self._seed = cluster, seed
        self._done, self._numbers = threading.Event(), itertools.count()

    @contextlib.contextmanager
    def running(self):
        """Raises on exit if a client has."""
        left, right = (cluster := self._cluster).client_hosts
        # Those that stay end last, since a clear waits for one to bring it to the near cache.
        with self._stay(left, "tcp"), self._stay(right, "grpc"), ThreadPoolExecutor(8) as threads:
            work = [
                threads.submit(self._repeat, "left", 0.6, lambda choose: self._visit(left, choose)),
                threads.submit(
                    self._repeat, "right", 0.6, lambda choose: self._visit(right, choose)
                ),
                threads.submit(self._repeat, "clears", 1.0, self._clear),
                threads.submit(self._repeat, "near", 6.0, lambda _: cluster.restart_near_cache()),
            ]
            try:
                yield
            finally:
                self._done.set()
        for each in work:
            each.result()

    def read_from(self, node):
        """Asks one node alone, which no other node can then cover for."""
        name = NEAR if node is self._cluster.near else node.address
        client = RecordedClient(self._cluster.journal, name, node.address)
        with contextlib.closing(client):
            client.read()

    def read_as_a_new_client(self):
        name = f"reader{next(self._numbers)}"
        client = RecordedClient.open(self._cluster.journal, name, self._cluster.target)
        with contextlib.closing(client):
            client.read()

    def _repeat(self, name, pause_s, work):
        choose = random.Random(f"{self._seed} {name}")
        while not self._done.wait(choose.uniform(0, 2 * pause_s)):
            work(choose)

    @contextlib.contextmanager
    def _stay(self, host, lane):
        with self._client(host, "stay", lane, f"{self._seed} {lane}") as process:
            yield
            process.terminate()

    def _visit(self, host, choose):
        lane, seed = choose.choice(["tcp", "grpc"]), str(choose.random())
        if choose.random() >= _DOOMED_SHARE:
            with self._client(host, "visit", lane, seed):
                return
        with self._client(host, "doomed", lane, seed, status=-signal.SIGKILL) as process:
            first = process.stdout.readline()
            time.sleep(10 ** choose.uniform(-3.5, -1.3))
            process.kill()
            if process.wait() == -signal.SIGKILL and (
                call := cut_short(first + process.stdout.read())
            ):
                self._cluster.journal.add(call)

    def _clear(self, choose):
        host, salt = choose.choice(self._cluster.client_hosts), choose.choice([*SALTS])

        def clear():
            status, report = self._cluster.command(host, "clear", f"--salt={salt}")
            if status == 0:
                return "erased"
            missed = report.get("unreachable") and report["kept_for_absent_nodes"]
            return "kept" if missed else "failed"

        self._cluster.journal.record("clear", f"kvstore on {host.ip}", clear, keys=SALTS[salt])
        self.read_from(self._cluster.near)

    @contextlib.contextmanager
    def _client(self, host, role, lane, seed, status=0):
        cluster, name = self._cluster, f"{role}{next(self._numbers)}-{lane}@{host.ip}"
        near = "127.0.0.1:7400" if host is cluster.near.host else ""
        arguments = role, str(cluster.journal.path), name, cluster.target, lane, near, seed
        process = host.spawn(clients.__name__, arguments, log=cluster.log)
        with process.stdout, contextlib.ExitStack() as stack:
            stack.callback(process.kill)
            yield process
            assert process.wait(60) == status, f"{name} has failed"
