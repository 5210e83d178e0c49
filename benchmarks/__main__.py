"""Runs the named benchmarks, or all that need no engine and no GPU. Each has a process to itself."""

import subprocess
import sys

for name in sys.argv[1:] or ["peers", "node", "flash", "admission"]:
    print(f"## {name}\n", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
