"""The store that a command works on: the user's, or a throwaway node."""

import contextlib
import os
import re
import secrets
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from typer import BadParameter

from kvstore import Keys, Namespace
from kvstore.system import why_no_node
from kvstore.tokens import acting_on
from kvstore_cli.errors import CommandError
from kvstore_cli.options import DEFAULT_SCRATCH
from kvstore_cli.output import Report
from kvstore_cli.signals import guarded
from kvstore_client.client import Client
from kvstore_client.local import LocalNode
from kvstore_client.node.dialer import TLS_VARIABLES, Dialer, File

# Long enough that a slow call is measured, instead of being counted as a miss.
_PATIENCE_S = 10.0
_STATS_PATIENCE_S = 5.0
_GRPC_PREAMBLE = re.compile(r"failed to connect to all addresses; last error: \w+: \S+: ")


@dataclass(frozen=True)
class Throwaway:
    ram_bytes: int
    drives: int = 0
    drive_bytes: int = 0
    scratch: Path = DEFAULT_SCRATCH
    nodes: int = 1
    flags: tuple[str, ...] = ()

    @contextlib.contextmanager
    def running(self) -> Iterator[str]:
        if obstacle := why_no_node():
            raise CommandError(f"cannot start a throwaway node: {obstacle}")
        with contextlib.ExitStack() as stack:
            for name in os.environ.keys() & TLS_VARIABLES:  # they are for the user's own store
                stack.callback(os.environ.update, {name: os.environ.pop(name)})
            yield ",".join([stack.enter_context(self._node()) for _ in range(self.nodes)])

    @contextlib.contextmanager
    def _node(self) -> Iterator[str]:
        with contextlib.ExitStack() as stack:
            flags = [f"--ram={self.ram_bytes}", *self.flags]
            if self.drives:
                folder = stack.enter_context(self._folder())
                flags += (
                    f"--drive={folder}/drive{number}:{self.drive_bytes}"
                    for number in range(self.drives)
                )
            log = stack.enter_context(tempfile.TemporaryFile())
            try:
                node = stack.enter_context(LocalNode(*flags, log=log))
            except ChildProcessError as error:
                log.seek(0)
                *_, cause = str(error), *log.read().decode(errors="replace").splitlines()
                cause = cause.removeprefix("kvstore-server: ")
                raise CommandError(f"the throwaway node did not start: {cause}") from None
            yield node.address

    def _folder(self) -> tempfile.TemporaryDirectory[str]:
        try:
            return tempfile.TemporaryDirectory(prefix="kvstore-", dir=self.scratch.absolute())
        except OSError as error:
            raise CommandError(
                f"cannot make drives in {str(self.scratch)!r}: {error.strerror}; "
                "choose another folder with --scratch"
            ) from None


def open_store(target: str | None, otherwise: Throwaway) -> contextlib.AbstractContextManager[str]:
    """Gives the address to connect to."""
    return guarded(otherwise.running()) if target is None else contextlib.nullcontext(target)


def connect(
    target: str, lane: str = "auto", token: File | None = None, replicas: int = 1
) -> Client:
    try:
        return Client(target, lane=lane, timeout=_PATIENCE_S, token=token, replicas=replicas)
    except ValueError as error:
        raise BadParameter(str(error)) from None


def each_tenant(
    target: str, tenant: str | None = None, *, admin: bool = False
) -> list[tuple[str, Dialer]]:
    """The tenants that the token covers, or the one named. Nodes without tenants have one, ""."""
    with connect(target) as client:
        nodes = [node for node in live_stats(client).values() if node["up"]]
    dialer = Dialer.of()
    administered = sorted({name for node in nodes for name in node["tenants"]})
    own = sorted({node["tenant"] for node in nodes})
    if admin and any(own) and not administered:
        raise CommandError("this needs the admin token, in KVSTORE_TOKEN or KVSTORE_TOKEN_FILE")
    if len(own) > 1 and not all(own) and administered:
        raise CommandError("only some of these nodes have tenants; give the two kinds in turn")
    names = administered or own
    if tenant is not None and tenant not in names:
        known = f"the token covers {', '.join(names)}" if any(names) else "the nodes have none"
        raise CommandError(f"there is no tenant {tenant!r}: {known}")
    if not administered:
        return [(own[-1], dialer)]
    token = dialer.read_token().removeprefix(acting_on(own[0], ""))
    return [
        (n, replace(dialer, token=acting_on(n, token))) for n in ([tenant] if tenant else names)
    ]


def live_stats(client: Client) -> dict[str, Report]:
    """The figures of each node, of which at least one must be up."""
    nodes = client.stats(timeout=_STATS_PATIENCE_S)
    if not any(node["up"] for node in nodes.values()):
        causes = "; ".join(f"{address} ({node['error']})" for address, node in nodes.items())
        advice = "" if "TLS" in causes else "; start kvstore-server there, or change --target"
        raise CommandError(f"no node answers at {_GRPC_PREAMBLE.sub('', causes)}{advice}")
    return nodes


def summed(nodes: dict[str, Report], field: str) -> int:
    return sum(node[field] for node in nodes.values() if node["up"])


def recorded_replicas(nodes: dict[str, Report]) -> int:
    """How many copies of each block the cluster keeps."""
    return int(max(node["cluster"]["replicas"] for node in nodes.values() if node["up"]) or 1)


def capacity_blocks(nodes: dict[str, Report], block_bytes: int) -> int:
    """With each block once. The tiers do not add up, since the blocks in RAM are on flash too."""
    up = [node for node in nodes.values() if node["up"]]
    copies = sum(
        min(max(node["ram_bytes"], node["flash_bytes"]) // block_bytes, node["max_blocks"])
        for node in up
    )
    return int(copies // min(recorded_replicas(nodes), len(up)))


def lanes_in_use(nodes: dict[str, Report]) -> str:
    return ", ".join(sorted({node["lane"] for node in nodes.values() if node["up"]}))


def client_problems(nodes: dict[str, Report]) -> Counter[str]:
    counts = sum((Counter(node["client"]) for node in nodes.values()), Counter[str]())
    del counts["retry_after_s"]  # a hint, not a count
    return counts


def fresh_namespace(command: str, block_tokens: int = 1) -> Namespace:
    """No other run has its keys, so none can add hits to this one or lose blocks to its deletes."""
    return Namespace(f"kvstore-{command}", "uint8", block_tokens, salt=secrets.token_hex(16))


def deleting(client: Client, keys: list[Keys]) -> contextlib.AbstractContextManager[object]:
    """Deletes, on the way out, whatever is in the list by then."""
    cleanup = contextlib.ExitStack()
    cleanup.callback(lambda: client.delete(Keys.join(keys)))
    return guarded(cleanup)
