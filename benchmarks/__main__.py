"""Runs the named benchmarks, or those that need no engine, GPU or trace, a process for each."""

import subprocess
import sys

for name in sys.argv[1:] or ["peers", "node", "flash", "admission"]:
    print(f"## {name}\n", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
