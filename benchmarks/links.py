"""A slow link between processes on one host."""

import contextlib
import socket
import subprocess
from collections.abc import Iterator


@contextlib.contextmanager
def limited_loopback(bits_per_s: float) -> Iterator[None]:
    """Has the kernel hold the loopback device to this rate, in both directions together."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise RuntimeError("this slows the loopback device, so run it in a network of its own")
    limit = f"tbf rate {bits_per_s:.0f}bit burst 512kb latency 100ms"
    subprocess.run(f"tc qdisc add dev lo root {limit}".split(), check=True)
    try:
        yield
    finally:
        subprocess.run(["tc", "qdisc", "del", "dev", "lo", "root"], check=True)
