"""The ways in which people run a store, each with its fair rivals, and tables that compare them."""

import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks import systems
from benchmarks.batches import OUT, SOURCE, Rates, both
from benchmarks.report import print_table
from benchmarks.systems import InPlace, Kvstore, System
from kvstore_client import Client
from kvstore_client.local import LocalNode

_RAM_BYTES = 1 << 30  # the node's default
_TIMEOUT_S = 60


@contextlib.contextmanager
def secrets() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        make = sys.executable, "-c", "from kvstore_cli.main import main; main()", "secrets"
        subprocess.run([*make, name], check=True, capture_output=True)
        yield Path(name)


def secured(folder: Path) -> list[str]:
    """A node's flags for TLS and tokens."""
    files = {"tls-cert": "node.pem", "tls-key": "node.key", "tenants": "tenants.toml"}
    return [f"--{flag}={folder / file}" for flag, file in files.items()]


@contextlib.contextmanager
def across_hosts() -> Iterator[dict[str, System]]:
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        folder, plain = enter(secrets()), enter(LocalNode()).address
        secure = enter(LocalNode(*secured(folder))).address
        token, ca = (folder / "default.token").read_text().strip(), folder / "ca.pem"
        clients = {
            "TLS": Client(secure, lane="tcp", timeout=_TIMEOUT_S, token=token, tls=ca),
            "tcp": Client(plain, lane="tcp", timeout=_TIMEOUT_S),
            "grpc": Client(plain, lane="grpc", timeout=_TIMEOUT_S),
        }
        everyone = [
            *(Kvstore(enter(client), name) for name, client in clients.items()),
            enter(systems.valkey(folder)),
            enter(systems.valkey()),
            enter(systems.mooncake(_RAM_BYTES, [SOURCE, OUT])),
        ]
        yield {system.name: system for system in everyone}


@contextlib.contextmanager
def one_host() -> Iterator[dict[str, System]]:
    with (
        LocalNode() as node,
        Client(node.address, lane="shm", timeout=_TIMEOUT_S) as client,
        systems.mooncake(_RAM_BYTES, [SOURCE, OUT], own=True) as mooncake,
    ):
        everyone = Kvstore(client, "shm"), InPlace(client, "in place"), mooncake
        yield {system.name: system for system in everyone}


def print_comparison(
    title: str, table: dict[str, Rates], ours: Sequence[str], rivals: Sequence[str]
) -> None:
    """Each cell is get / put. In brackets are the client's CPU-seconds for a GB."""
    pairs = [(name, rival) for name in ours for rival in rivals]
    ratios = [f"{name} over {rival}" if ours[1:] else f"over {rival}" for name, rival in pairs]
    print_table(
        [f"{title}: GB/s (CPU)", *ours, *rivals, *ratios],
        [
            [
                shape,
                *(_rate_and_cpu(rates, name) for name in (*ours, *rivals)),
                *(_ratio(rates, *pair) for pair in pairs),
            ]
            for shape, rates in table.items()
        ],
    )


def _rate_and_cpu(rates: Rates, name: str) -> str:
    if (name, "get") not in rates:
        return ""
    return f"{both(rates, name)} ({rates[name, 'get CPU']:.2f} / {rates[name, 'put CPU']:.2f})"


def _ratio(rates: Rates, name: str, rival: str) -> str:
    if (rival, "get") not in rates:
        return ""
    return " / ".join(f"{rates[name, call] / rates[rival, call]:.2f}" for call in ("get", "put"))
