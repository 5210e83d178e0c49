"""Three nodes with tenants, TLS and encrypted drives, and the faults that befall them."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from kvstore_client.local import LocalNode
from kvstore_server.flash.format.layout import DATA, HEADER_BYTES, INDEX
from tests.client.cluster.nodes import target
from tests.nodes import frozen
from tests.scraping import MetricsPort
from tests.soak.engine import SHAPES, Engine

TENANTS = "red", "blue"
_KVSTORE = Path(sys.executable).with_name("kvstore")


class Node(LocalNode):
    def __init__(self, stack, folder, secrets, *, secure):
        """A secure node has TLS and encryption. The other kind covers the plain fast paths."""
        folder.mkdir()
        self.name, self.port, self.log = folder.name, MetricsPort(), folder / "log"
        self.drives = [folder / "drive0", folder / "drive1"]
        flags = [f"--drive={drive}:48MiB" for drive in self.drives]
        flags += "--ram=32MiB", f"--node-id={self.name}", f"--tenants={secrets}/tenants.toml"
        if secure:
            flags += f"--tls-cert={secrets}/node.pem", f"--tls-key={secrets}/node.key"
            flags.append(f"--encryption-key={secrets}/at-rest.key")
        super().__init__(*flags, self.port.flag, log=stack.enter_context(self.log.open("ab")))

    def crashes(self):
        """Lines of its log that no fault of ours explains."""
        lines = self.log.read_text().splitlines()
        return [line for line in lines if line[:1] != "{" or "traceback" in json.loads(line)]


class Cluster:
    def __init__(self, stack, folder, choose, *, secure):
        self._choose, self._secrets = choose, folder / "secrets"
        tenants = (f"--tenant={name}" for name in TENANTS)
        command = _KVSTORE, "secrets", self._secrets, *tenants
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        self._tls = {"KVSTORE_CA": f"{self._secrets}/ca.pem", "KVSTORE_TLS_NAME": "kvstore"}
        self._tls = self._tls if secure else {}
        self.nodes = [
            stack.enter_context(Node(stack, folder / f"node{n}", self._secrets, secure=secure))
            for n in range(3)
        ]
        # A restart would hide a leak, so one node runs throughout.
        self.survivor, *self._mortal = self.nodes
        self.faults = [
            *(self.kill, self.kill, self.freeze, self.freeze, self.corrupt, self.corrupt),
            *(self.restart, self.replace_a_drive, self.kill_a_client, self.freeze_a_client),
            self.clear_a_model,
        ]

    def engine(self, tenant, **options):
        seed = self._choose.getrandbits(32)
        engine = Engine(target(self.nodes), tenant, self._environment(tenant), seed, **options)
        return contextlib.closing(engine)

    def kill(self):
        """One node, or two at once."""
        nodes = self._choose.sample(self._mortal, self._choose.choice([1, 1, 2]))
        for node in nodes:
            node.kill()
        self._wait(3)
        for node in nodes:
            node.start()

    def restart(self):
        node = self._choose.choice(self._mortal)
        assert node.stop() == 0, f"{node.name} did not stop cleanly"
        node.start()

    def freeze(self):
        with contextlib.ExitStack() as stack:
            for node in self._choose.sample(self.nodes, self._choose.choice([1, 1, 3])):
                stack.enter_context(frozen(node))
            self._wait(5)

    def corrupt(self):
        """Scatters junk over a running node's blocks and records."""
        drive = self._choose.choice(self._choose.choice(self.nodes).drives)
        for path in sorted([*drive.rglob(DATA), *drive.rglob(INDEX)]):
            with path.open("r+b", buffering=0) as file:
                for _ in range(40):
                    junk = self._choose.randbytes(self._choose.choice([1, 512, 4096]))
                    room = path.stat().st_size - HEADER_BYTES - len(junk)
                    os.pwrite(file.fileno(), junk, HEADER_BYTES + int(self._choose.random() * room))
                os.fsync(file.fileno())

    def replace_a_drive(self):
        node = self._choose.choice(self._mortal)
        drive = self._choose.choice(node.drives)
        shutil.rmtree(drive.rename(drive.with_name("removed")))
        self._wait(3)
        node.stop()
        node.start()
        self._administer("forget", node.address, f"--drive={drive}")

    def kill_a_client(self):
        with self._doomed_engine():
            self._wait(1)

    def freeze_a_client(self):
        with self._doomed_engine() as engine, frozen(engine):
            self._wait(4)

    def clear_a_model(self):
        size, _ = self._choose.choice(SHAPES)
        self._administer("clear", f"--target={target(self.nodes)}", f"--model=model-{size}")

    def _administer(self, *arguments):
        command = _KVSTORE, *arguments
        environment = os.environ | self._environment("admin")
        subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)

    @contextlib.contextmanager
    def _doomed_engine(self):
        lane = self._choose.choice(["shm", "tcp", "grpc"])
        with self.engine(self._choose.choice(TENANTS), lane=lane) as engine:
            self._wait(1)
            engine.hold_blocks()
            yield engine

    def _environment(self, token):
        return self._tls | {"KVSTORE_TOKEN_FILE": f"{self._secrets}/{token}.token"}

    def _wait(self, most_s):
        time.sleep(self._choose.uniform(0, most_s))
