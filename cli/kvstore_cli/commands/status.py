"""`kvstore status`: what each node holds, and which tier its reads come from."""

import contextlib
import json
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from typing import Annotated

from rich.console import RenderableType
from rich.live import Live
from typer import BadParameter, Option

from kvstore.protocol import DEFAULT_ADDRESS
from kvstore_cli import options, output, store
from kvstore_cli.errors import CommandError
from kvstore_cli.output import Report
from kvstore_cli.status_views import caches, cells, rates, totals
from kvstore_client.client import Client
from kvstore_client.routing.membership import ARRIVING

_PATIENCE_S = 3.0


def status(
    target: Annotated[str, options.target_option("The store.")] = DEFAULT_ADDRESS,
    full: Annotated[bool, Option("--full", help="For a cluster, each node in detail.")] = False,
    watch: Annotated[bool, Option("--watch", "-w", help="Show rates live, until Ctrl-C.")] = False,
    interval: Annotated[
        float, Option(metavar="SECONDS", help="The time between updates of --watch.")
    ] = 1.0,
    wait: Annotated[
        int, Option(min=0, metavar="SECONDS", help="Wait this long for nodes and shards to start.")
    ] = 0,
    tenant: Annotated[
        str | None, Option(metavar="NAME", help="With the admin token, this tenant alone.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Show a store's tiers, hits and drives, or a cluster's nodes."""
    if not 0.1 <= interval <= 3600:
        raise BadParameter(f"{interval:g} is not from 0.1 to 3600", param_hint="--interval")
    with contextlib.ExitStack() as stack:
        clients = {"": stack.enter_context(store.connect(target))}
        _wait_for_nodes(clients[""], time.monotonic() + wait)
        found = {"": store.live_stats(clients[""])}
        if tenant is not None or any(node.get("tenants") for node in found[""].values()):
            clients = {
                name: stack.enter_context(store.connect(target, token=dialer.token))
                for name, dialer in store.each_tenant(target, tenant)
            }
            found = _ask(clients)
        nodes = _named(found)
        if watch:
            return _watch(_looks(clients, nodes, interval), as_json)
    output.emit(nodes, totals.render if full or len(nodes) == 1 else totals.render_cluster, as_json)
    if failures := dict.fromkeys(_failures(nodes)):
        raise CommandError("; ".join(failures))
    return None


def _failures(nodes: Report) -> Iterator[str]:
    errors = {address: node["error"] for address, node in nodes.items() if not node["up"]}
    yield from (f"{address}: {ARRIVING}" for address, error in errors.items() if error == ARRIVING)
    if down := [address for address, error in errors.items() if error != ARRIVING]:
        yield (
            f"no node answers at {', '.join(down)}; start a node that is down, "
            "or use `kvstore forget` if it is a member that has gone for good"
        )
    for name, node in nodes.items():
        if not node["up"]:
            continue
        address = cells.address(name, node)
        if away := node["shards_away"]:
            yield (
                f"{address} is restarting {away} of its {node['shards']} shards; "
                "if that lasts, its log says why"
            )
        if cells.has_only_failed_drives(node):
            yield f"{name} has no working drive, and serves from RAM alone; mend or replace them"
        if twin := node.get("same_id_as"):
            yield f"{address} is not used, as it has the id of {twin}; give it its own --node-id"


def _wait_for_nodes(client: Client, until: float) -> None:
    while (left_s := until - time.monotonic()) > 0:
        nodes = client.stats(timeout=min(left_s, _PATIENCE_S)).values()
        if all(node["up"] and not node["shards_away"] for node in nodes):
            return
        time.sleep(0.1)


def _ask(clients: dict[str, Client]) -> dict[str, Report]:
    """All at once, or a frozen node would cost its timeout for each tenant."""
    with ThreadPoolExecutor(len(clients)) as threads:
        answers = threads.map(lambda c: c.forgiving().stats(timeout=_PATIENCE_S), clients.values())
        return dict(zip(clients, answers, strict=True))


def _named(by_tenant: dict[str, Report]) -> Report:
    """By ADDRESS, or by ADDRESS/TENANT if there are several tenants. A node is down only once."""
    several = len(by_tenant) > 1
    named = {
        f"{address}/{tenant}" if several and node["up"] else address: node
        for tenant, nodes in by_tenant.items()
        for address, node in nodes.items()
    }
    caches.add_differences(named)
    return named


def _looks(clients: dict[str, Client], nodes: Report, interval_s: float) -> Iterator[Report]:
    """Goes on when nodes go down, which is when people watch."""
    last: Report = {}
    while True:
        last |= {name: node for name, node in nodes.items() if node["up"]}
        time.sleep(interval_s)
        nodes = _named(_ask(clients))
        now = datetime.now().astimezone().isoformat(timespec="milliseconds")
        yield {"time": now, "nodes": rates.with_rates(nodes, last)}


def _watch(looks: Iterator[Report], as_json: bool) -> None:
    console = output.plain_console()
    if as_json:
        for look in looks:
            print(json.dumps(look), flush=True)
    elif console.is_interactive:
        with Live(console=console, auto_refresh=False) as live:
            for look in looks:
                live.update(_frame(look), refresh=True)
    else:
        for look in looks:
            console.print(_frame(look), "")


def _frame(look: Report) -> RenderableType:
    clock = f"{datetime.fromisoformat(look['time']):%H:%M:%S}"
    return output.spaced([clock, *rates.render(look["nodes"])])
