"""Real vLLM servers on the CPU, one thread each, that share a store."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

from tests.engines.vllm_engine import ENVIRONMENT, connector
from tests.engines.vllm_store import eventually

_TUNING = {
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    # Fresh pages would add to a step at random.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(4 << 30),
}


@contextlib.contextmanager
def serving(model, target, folder, flags, count=2):
    """Gives their URLs."""
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        ports = [probe.getsockname()[1] for probe in probes]
    command = [
        *(sys.executable, "-m", "vllm.entrypoints.openai.api_server", f"--model={model}"),
        *("--host=127.0.0.1", "--enforce-eager", "--enable-prompt-tokens-details", *flags),
        f"--kv-transfer-config={json.dumps(connector(target))}",
    ]
    with contextlib.ExitStack() as stack:
        logs = [Path(folder) / f"server{port}.log" for port in ports]
        servers = [
            stack.enter_context(_running([*command, f"--port={port}"], log))
            for port, log in zip(ports, logs, strict=True)
        ]
        urls = [f"http://127.0.0.1:{port}" for port in ports]
        eventually(lambda: all(map(_is_up, servers, urls, logs)), 400)
        yield urls


@contextlib.contextmanager
def _running(command, log):
    env = os.environ | ENVIRONMENT | _TUNING
    with (
        log.open("wb") as output,
        subprocess.Popen(command, env=env, stdout=output, stderr=output) as process,
    ):
        try:
            yield process
        finally:
            process.terminate()


def _is_up(server, url, log):
    assert server.poll() is None, log.read_text()[-6000:]
    with contextlib.suppress(OSError):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        direct.open(f"{url}/health", timeout=10).close()
        return True
    time.sleep(0.3)
    return False
