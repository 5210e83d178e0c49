"""Servers that tests and benchmarks start on loopback, and calls to their HTTP interfaces."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import psutil

from tests.blocks import eventually
from tests.engines.vllm_engine import ENVIRONMENT

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_ports(count):
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


class Program:
    """A process that listens on `port`. This environment's own commands come first in its PATH."""

    def __init__(self, command, port, log, env=None):
        self.url, self.log, self._port = f"http://127.0.0.1:{port}", Path(log), port
        path = [str(Path(sys.executable).parent), ".peers/bin", os.environ["PATH"]]
        env = os.environ | ENVIRONMENT | {"PATH": os.pathsep.join(path)} | (env or {})
        with self.log.open("wb") as output:
            self._process = subprocess.Popen(command, env=env, stdout=output, stderr=output)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.terminate()  # so that it removes its shared memory
        try:
            self._process.wait(30)
        finally:
            self._process.kill()

    def kill(self):
        """With all of its processes, as when its host dies."""
        for process in psutil.Process(self._process.pid).children(recursive=True):
            process.kill()
        self._process.kill()

    def wait(self, page=None):
        """Until it serves that page, or else accepts a connection."""

        def is_up():
            assert self._process.poll() is None, self.log.read_text()[-6000:]
            with contextlib.suppress(OSError):
                if page:
                    self.call(page)
                else:
                    socket.create_connection(("127.0.0.1", self._port)).close()
                return True
            time.sleep(0.2)
            return False

        eventually(is_up, 400)
        return self

    def call(self, page, body=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            f"{self.url}/{page}", data, {"Content-Type": "application/json"}
        )
        with _DIRECT.open(request, timeout=120) as reply:
            return reply.read().decode()


@contextlib.contextmanager
def valkey(log):
    """Gives its port."""
    (port,) = free_ports(1)
    command = ["valkey-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with Program(command, port, log) as server:
        server.wait()
        yield port


class LMCacheServer(Program):
    """`connector` is the `kv_transfer_config` of an engine that uses it."""

    def __init__(self, adapter, log, flags):
        port, http_port = free_ports(2)
        command = (
            f"lmcache server --host 127.0.0.1 --port {port} --http-host 127.0.0.1"
            f" --http-port {http_port} --no-l1-use-lazy --eviction-policy LRU"
            f" --disable-observability --supported-transfer-mode auto {flags} --l2-adapter"
        )
        super().__init__([*command.split(), json.dumps(adapter)], http_port, log)
        self.connector = {
            "kv_connector": "LMCacheMPConnector",
            "kv_connector_module_path": "lmcache.integration.vllm.lmcache_mp_connector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {
                "lmcache.mp.host": "tcp://127.0.0.1",
                "lmcache.mp.port": port,
            },
        }

    def wait(self, page="healthcheck"):
        return super().wait(page)

    def empty_its_ram(self):
        self.call("cache/clear", {})
