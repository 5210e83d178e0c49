"""Real vLLM servers on the CPU, one thread each, that share a store."""

import contextlib
import json
import sys
from pathlib import Path

from tests.engines.programs import Program, free_ports
from tests.engines.vllm_engine import connector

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
    command = [
        *(sys.executable, "-m", "vllm.entrypoints.openai.api_server", f"--model={model}"),
        *("--host=127.0.0.1", "--enforce-eager", "--enable-prompt-tokens-details", *flags),
        f"--kv-transfer-config={json.dumps(connector(target))}",
    ]
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(
                Program([*command, f"--port={port}"], port, Path(folder, f"{port}.log"), _TUNING)
            )
            for port in free_ports(count)
        ]
        yield [server.wait("health").url for server in servers]
