"""Runs the named benchmarks, or those that need no engine, GPU or trace, a process for each."""

import subprocess
import sys

_ALL = (
    "peers",
    "shapes",
    "small_calls",
    "interfaces",
    "startup",
    "node",
    "server",
    "shards",
    "flash",
    "drives",
    "admission",
    "pauses",
)

for name in sys.argv[1:] or _ALL:
    print(f"## {name}\n", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
