"""Runs `kvstore load` on two real vLLM servers on the CPU. Its arguments go to that command."""

import subprocess
import sys
import tempfile
from pathlib import Path

from kvstore_client.local import LocalNode
from tests.engines.vllm_engine import SMOL, SMOL_TOKEN_VALUES
from tests.engines.vllm_servers import serving

CONTEXT = 1500
TOKEN_BYTES = 2 * SMOL_TOKEN_VALUES  # in bfloat16
# The paper's GPUs each had room for about a seventh of the conversations that they could serve
# without a store. These engines have room for a larger share than that.
OWN_CACHE_CONVERSATIONS = 3
RAMP = f"--context={CONTEXT} --reply=8 --interval=8 --latency=2.5 --hold=4"
USERS = "--users=6,8,10,12,24,36,44"


def main() -> None:
    flags = [
        "--dtype=bfloat16",
        f"--max-model-len={2 * CONTEXT}",
        f"--kv-cache-memory-bytes={OWN_CACHE_CONVERSATIONS * CONTEXT * TOKEN_BYTES * 9 // 8}",
    ]
    with (
        tempfile.TemporaryDirectory(dir="/var/tmp") as folder,
        LocalNode("--ram=512MiB", f"--drive={folder}/drive:4GiB") as node,
        serving(SMOL, node.address, Path(folder), flags) as urls,
    ):
        command = Path(sys.executable).with_name("kvstore"), "load", "--target", node.address
        arguments = *RAMP.split(), USERS, *sys.argv[1:], "--endpoint", *urls
        sys.exit(subprocess.call([*command, *arguments]))


if __name__ == "__main__":
    main()
