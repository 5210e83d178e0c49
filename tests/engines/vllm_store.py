"""Real nodes whose traffic the tests count."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from kvstore import AccessError
from kvstore_cli.commands.secrets import secrets
from kvstore_client import Client
from kvstore_client.deadline import Deadline
from kvstore_client.local import LocalNode
from kvstore_client.node import queries
from kvstore_client.node.dialer import Dialer
from kvstore_client.node.remote import RemoteNode
from tests.blocks import eventually
from tests.chance import dice


class Store(LocalNode):
    def client(self):
        return Client(self.address)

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

    def keep_only(self, keys):
        """Deletes every other block, as if it had been evicted."""
        spared = set(keys)
        self._delete(lambda key: key not in spared)

    def lose(self, share):
        """Deletes this share of the blocks, at random."""
        self._delete(lambda _: dice.random() < share)

    def _delete(self, chosen):
        with contextlib.closing(RemoteNode(self.address, Dialer.of())) as node:
            stored = queries.scan(0).ask(node, Deadline(20)).keys
        with self.client() as client:
            client.delete(stored[list(map(chosen, stored))], timeout=20)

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


class SecureStore(Store):
    """With tokens and TLS. Within its `with`, the environment has what a tenant's engine needs."""

    def __init__(self, folder, *flags):
        secrets(folder)
        self._folder, self._environment = folder, pytest.MonkeyPatch()
        self.token, self._admin = (
            (folder / f"{name}.token").read_text().strip() for name in ("default", "admin")
        )
        tls = f"--tls-cert={folder}/node.pem", f"--tls-key={folder}/node.key"
        super().__init__(f"--tenants={folder}/tenants.toml", *tls, *flags)

    def __enter__(self):
        self._environment.setenv("KVSTORE_CA", f"{self._folder}/ca.pem")
        self._environment.setenv("KVSTORE_TOKEN", self.token)
        return self

    def __exit__(self, *_):
        self._environment.undo()
        self.kill()

    def client(self):
        return Client(self.address, token=f"default:{self._admin}")

    def as_admin(self, *words):
        """Runs a `kvstore` command, and gives its report."""
        command = [Path(sys.executable).with_name("kvstore"), *words, "--target", self.address]
        env = os.environ | {"KVSTORE_TOKEN": self._admin}
        return json.loads(subprocess.check_output([*command, "--json"], env=env))

    @contextlib.contextmanager
    def refusing(self):
        """Withdraws the engines' token from the running node, and then lists it again."""
        tenants = self._folder / "tenants.toml"
        original = tenants.read_text()
        tenants.write_text(original.replace(self.token, self.token[::-1]))
        try:
            eventually(lambda: not self._accepts_token())
            yield
        finally:
            tenants.write_text(original)
            eventually(self._accepts_token)

    def _accepts_token(self):
        with contextlib.suppress(AccessError), Client(self.address) as client:
            return client.stats()[self.address]["up"]
        return False
