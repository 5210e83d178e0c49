"""`kvstore status`: what each node holds, and which tier its reads come from."""

import re
from collections.abc import Iterator
from datetime import timedelta
from typing import Annotated, Any

from rich.columns import Columns
from rich.console import RenderableType
from rich.text import Text
from typer import Option

from kvstore.protocol import DEFAULT_ADDRESS
from kvstore.units import show_size
from kvstore_client.cli import options, output, store
from kvstore_client.cli.errors import CommandError
from kvstore_client.cli.output import Report, printable, ratio

_STATE_STYLES = {"ok": "green", "open": "green", "off": "", "stalled": "yellow", "paced": "yellow"}


def status(
    target: Annotated[str, options.target_option("The store.")] = DEFAULT_ADDRESS,
    full: Annotated[bool, Option("--full", help="For a cluster, each node in detail.")] = False,
    as_json: options.Json = False,
) -> None:
    """Show a store's tiers, hits and drives, or a cluster's nodes."""
    with store.connect(target) as client:
        nodes = store.live_stats(client)
    output.emit(nodes, render if full or len(nodes) == 1 else _render_cluster, as_json)
    if down := [address for address, node in nodes.items() if not node["up"]]:
        raise CommandError(f"no node answers at {', '.join(down)}")


def render(nodes: Report) -> Iterator[RenderableType]:
    for address, node in nodes.items():
        if node["up"]:
            yield from _render_node(address, dict(node))
        else:
            yield _down(address, node)


def _down(address: str, node: Report) -> Text:
    return Text.assemble((address, "bold"), ("  down", "red"), f": {_show('', node['error'])}")


def _render_cluster(nodes: Report) -> Iterator[RenderableType]:
    up = {address: node for address, node in nodes.items() if node["up"]}
    distinct = list({node["node_id"]: node for node in up.values()}.values())
    rows: list[list[str | Text]] = [
        [address, _state(node), node["lane"], *_summary([node])] for address, node in up.items()
    ]
    rows.append([f"{len(up)} of {len(nodes)} up", "", "", *_summary(distinct)])
    headers = "node", "state", "lane", "blocks", "RAM", "full", "flash", "full", "matched"
    yield output.table(headers, rows, labels=3)
    yield from (_down(address, node) for address, node in nodes.items() if address not in up)


def _state(node: Report) -> Text:
    if any(drive["state"] != "ok" for drive in node["drives"]):
        return Text("bad drive", "red")
    return Text("draining", "yellow") if node["draining"] else Text("up", "green")


def _summary(nodes: list[Report]) -> list[str]:
    def summed(name: str) -> int:
        return sum(node[name] for node in nodes)

    cells = [f"{summed('blocks'):,}"]
    for tier in "ram", "flash":
        size, used = summed(f"{tier}_bytes"), summed(f"{tier}_used_bytes")
        cells += [show_size(size), f"{ratio(used, size):.0%}"] if size else ["none", "-"]
    matched = summed("matched_blocks")
    return [*cells, f"{ratio(matched, matched + summed('unmatched_blocks')):.0%}"]


def _render_node(address: str, node: Report) -> Iterator[RenderableType]:
    """Takes figures out as it shows them, and lists the rest by their names' units."""
    del node["up"]
    yield Text.assemble(
        (address, "bold"),
        ("  up", "green"),
        f" {timedelta(seconds=int(node.pop('uptime_s')))}, version "
        f"{printable(node.pop('version'))}, lane {node.pop('lane')}, {node.pop('blocks'):,} blocks",
    )
    yield _tiers(node)
    if drives := node.pop("drives"):
        yield from _drives(drives)
    yield from _admission(dict(node.pop("admission")))
    nested = {name: node.pop(name) for name in list(node) if isinstance(node[name], dict | list)}
    yield _listing(node)
    for name, value in nested.items():
        if value:
            yield output.facts({_label(name): _show(name, value)})


def _tiers(node: Report) -> RenderableType:
    misses = node.pop("misses")
    reads = node["ram_hits"] + node["flash_hits"] + misses
    rows = []
    for label, tier in ("RAM", "ram"), ("flash", "flash"):
        size, used, hits = (node.pop(f"{tier}_{name}") for name in ("bytes", "used_bytes", "hits"))
        use = [show_size(size), show_size(used), f"{ratio(used, size):.0%}"]
        rows.append(
            [
                label,
                *(use if size else ["none", "-", "-"]),
                f"{hits:,}",
                f"{ratio(hits, reads):.1%}",
            ]
        )
    rows.append(["missed", "", "", "", f"{misses:,}", f"{ratio(misses, reads):.1%}"])
    return output.table(["tier", "size", "used", "full", "blocks read", "share"], rows)


def _drives(drives: list[Report]) -> Iterator[RenderableType]:
    columns = "size_bytes", "used_bytes", "read_bytes", "written_bytes", "errors"
    rows: list[list[str | Text]] = []
    notes = []
    for drive in map(dict, drives):
        path, state = printable(drive.pop("path")), printable(drive.pop("state"))
        figures = [_show(name, drive.pop(name)) for name in columns]
        rows.append([path, Text(state, _STATE_STYLES.get(state, "red")), *figures])
        del drive["bytes_per_s"]  # the bandwidth table has their sum
        if rest := {name: value for name, value in drive.items() if value}:  # such as its fault
            notes.append(f"{path}\n  {_show('', rest)}")
    table = output.table(["drive", "state", *map(_label, columns)], rows, labels=2)
    for column in table.columns[1:]:
        column.no_wrap = True  # so that a long path folds instead
    yield table
    if notes:
        yield "\n".join(notes)


def _admission(admission: Report) -> Iterator[RenderableType]:
    state = printable(admission["state"])
    refused = _show("", admission["refused_blocks"]) or "none"
    budget = f", {max(admission['budget_left'], 0):.0%} of the budget left" * (state != "off")
    yield Text.assemble(
        ("admission ", "bold"),
        (state, _STATE_STYLES.get(state, "red")),
        f", headroom {admission['headroom']:g}x{budget}",
        f", {admission['queued_reads']:,} reads queued",
        f"\nblocks refused: {refused}",
    )
    columns = "capacity_bytes_per_s", "average_bytes_per_s", "peak_bytes_per_s"
    rows = [
        [_label(resource["name"]), *(_show(name, resource[name]) for name in columns)]
        for resource in admission["resources"]
    ]
    if rows:
        yield output.table(["bandwidth", *map(_label, columns)], rows)


def _listing(figures: Report) -> RenderableType:
    lines = [(_label(name), _show(name, value)) for name, value in figures.items()]
    half = (len(lines) + 1) // 2
    sides = [output.table(["", ""], part) for part in (lines[:half], lines[half:])]
    for side in sides:
        side.show_header = False
    return Columns(sides, padding=(0, 6))


def _label(name: str) -> str:
    """Without the unit, where the value will show it."""
    return printable(re.sub(r"_bytes(_per_s)?$|(?<!_per)_s$", "", name).replace("_", " "))


def _show(name: str, value: Any) -> str:
    match value:
        case dict():
            return ", ".join(f"{_label(key)}: {_show(key, item)}" for key, item in value.items())
        case list():
            return "\n".join(_show(name, item) for item in value)
        case bool():
            return "yes" if value else "no"
        case int() | float() if name.endswith("bytes_per_s"):
            return output.show_rate(value)
        case int() | float() if name.endswith("bytes"):
            return show_size(value)
        case int() | float() if name.endswith("_s") and not name.endswith("_per_s"):
            return output.show_time(value)
        case int():
            return f"{value:,}"
        case float():
            return f"{value:,.3f}"
    return printable(str(value))
