"""A real node whose traffic the tests count."""

import contextlib
import signal
import time
from types import SimpleNamespace

from kvstore_client import Client
from kvstore_client.local import LocalNode


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


class Store(LocalNode):
    def client(self):
        return Client(self.address, timeout=30)

    def figure(self, name):
        with self.client() as client:
            return client.stats()[self.address][name]

    @contextlib.contextmanager
    def traffic(self):
        """Gives the bytes `read` and `stored` meanwhile, once it exits."""
        traffic = SimpleNamespace()
        read, stored = self.figure("read_bytes"), self.figure("stored_bytes")
        yield traffic
        traffic.read = self.figure("read_bytes") - read
        traffic.stored = self.figure("stored_bytes") - stored

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    @contextlib.contextmanager
    def frozen(self):
        self.freeze()
        try:
            yield
        finally:
            self.thaw()

    def restart(self):
        self.kill()
        self.start()

    def serve(self, engine, prompt, max_tokens=4, **options):
        """One request to an engine whose own cache is empty. Gives its answer and its traffic."""
        engine.forget()
        with self.traffic() as traffic:
            answer = engine.generate(prompt, max_tokens, **options)
            engine.forget()  # which also waits for its saves
        return SimpleNamespace(**answer._asdict(), **vars(traffic))
