"""Keeps clients coming and going on both hosts, while the faults happen."""

import contextlib
import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.history import clients
from tests.history.clients import SALTS, RecordedClient


class Traffic:
    def __init__(self, cluster, seed):
        self._cluster, self._seed = cluster, seed
        self._done, self._numbers = threading.Event(), itertools.count()

    @contextlib.contextmanager
    def running(self):
        """Raises on exit if a client has."""
        left, right = self._cluster.client_hosts
        with ThreadPoolExecutor(8) as threads:
            work = [
                threads.submit(self._stay, left, "tcp"),
                threads.submit(self._stay, right, "grpc"),
                threads.submit(self._repeat, "left", 0.6, lambda choose: self._visit(left, choose)),
                threads.submit(
                    self._repeat, "right", 0.6, lambda choose: self._visit(right, choose)
                ),
                threads.submit(self._repeat, "clears", 1.0, self._clear),
            ]
            try:
                yield
            finally:
                self._done.set()
        for each in work:
            each.result()

    def read_from(self, node):
        """Asks one node alone, which no other node can then cover for."""
        client = RecordedClient(self._cluster.journal, node.address, node.address)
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

    def _stay(self, host, lane):
        with self._client(host, "stay", lane, f"{self._seed} {lane}") as process:
            self._done.wait()
            process.terminate()

    def _visit(self, host, choose):
        with self._client(host, "visit", choose.choice(["tcp", "grpc"]), str(choose.random())):
            pass

    def _clear(self, choose):
        host, salt = choose.choice(self._cluster.client_hosts), choose.choice([*SALTS])

        def clear():
            status, report = self._cluster.command(host, "clear", f"--salt={salt}")
            if status == 0:
                return "erased"
            missed = report.get("unreachable") and report["kept_for_absent_nodes"]
            return "kept" if missed else "failed"

        self._cluster.journal.record("clear", f"kvstore on {host.ip}", clear, keys=SALTS[salt])

    @contextlib.contextmanager
    def _client(self, host, role, lane, seed):
        cluster, name = self._cluster, f"{role}{next(self._numbers)}-{lane}@{host.ip}"
        arguments = role, str(cluster.journal.path), name, cluster.target, lane, seed
        process = host.spawn(clients.__name__, arguments, log=cluster.log)
        with process.stdout, contextlib.ExitStack() as stack:
            stack.callback(process.kill)
            yield process
            assert process.wait(60) == 0, f"{name} has failed"
