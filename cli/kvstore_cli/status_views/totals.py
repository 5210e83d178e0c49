"""What each node holds, and its counts since it started."""

from collections.abc import Iterator
from datetime import timedelta

from rich.columns import Columns
from rich.console import RenderableType
from rich.text import Text

from kvstore.units import show_size
from kvstore_cli import output
from kvstore_cli.output import Report, printable, ratio
from kvstore_cli.status_views import caches, cells, notes
from kvstore_cli.status_views.cells import label, show, summed


def render(nodes: Report) -> Iterator[RenderableType]:
    for address, node in nodes.items():
        if node["up"]:
            yield from _render_node(address, dict(node))
        else:
            yield cells.down(address, node)
    yield from caches.render(nodes)
    yield from notes.render(nodes)


def render_cluster(nodes: Report) -> Iterator[RenderableType]:
    up = {name: node for name, node in nodes.items() if node["up"]}
    rows: list[list[str | Text]] = [
        [name, cells.node_state(node), node["lane"], *_summary([node])] for name, node in up.items()
    ]
    distinct = cells.distinct(nodes)
    rows.append([cells.count_up(nodes), "", "", *_summary(distinct)])
    headers = "node", "state", "lane", "blocks", "RAM", "full", "flash", "full", "matched"
    yield output.table(headers, rows, labels=3, fold_first=True)
    yield from _models(distinct)
    yield from caches.render(nodes)
    if kept := summed(distinct, "kept_bytes"):
        quota = show_size(summed(distinct, "keep_quota_bytes"))
        yield f"Keeps take {show_size(kept)} with their copies, of quotas that add up to {quota}."
    yield from (cells.down(name, node) for name, node in nodes.items() if name not in up)
    yield from notes.render(nodes)


def _summary(nodes: list[Report]) -> list[str]:
    row = [f"{summed(nodes, 'blocks'):,}"]
    for tier in "ram", "flash":
        size, used = summed(nodes, f"{tier}_bytes"), summed(nodes, f"{tier}_used_bytes")
        row += [show_size(size) if size else "none", cells.share(used, size)]
    return [*row, cells.matched(nodes)]


def _models(nodes: list[Report]) -> Iterator[RenderableType]:
    columns = "ram_hits", "flash_hits", "misses", "stored_bytes"
    rows: list[list[str | Text]] = [
        [
            name,
            cells.mode(parts),
            cells.matched(parts),
            *(show(column, summed(parts, column)) for column in columns),
        ]
        for name, parts in cells.by_model(nodes).items()
    ]
    if rows:
        headers = "model", "mode", "matched", "RAM hits", "flash hits", "misses", "put so far"
        yield output.table(headers, rows, labels=2, fold_first=True)


def _render_node(address: str, node: Report) -> Iterator[RenderableType]:
    """Pops each figure that has a place of its own, and lists whatever is left at the end."""
    models = list(_models([node]))
    state, shards = cells.own_state(node), cells.shards(node)
    del node["shards"], node["shards_away"], node["shard_restarts"]
    del node["up"], node["draining"], node["cluster"], node["host_id"]
    del node["models"], node["caches"]
    for name in "tenant", "tenants", "max_age_s":
        if not node[name]:
            del node[name]
    yield Text.assemble(
        (address, "bold"),
        "  ",
        state,
        f" {timedelta(seconds=int(node.pop('uptime_s')))}, version "
        f"{printable(node.pop('version'))}, lane {node.pop('lane')}, {node.pop('blocks'):,} blocks",
        f"\n{shards}" if shards else "",
    )
    yield _tiers(node)
    yield from models
    if drives := node.pop("drives"):
        yield from _drives(drives)
    yield from _admission(dict(node.pop("admission")))
    nested = {name: node.pop(name) for name in list(node) if isinstance(node[name], dict | list)}
    yield _listing(node)
    for name, value in nested.items():
        if value:
            yield output.facts({label(name): show(name, value)})


def _tiers(node: Report) -> RenderableType:
    misses = node.pop("misses")
    reads = node["ram_hits"] + node["flash_hits"] + misses
    rows = []
    for title, tier in ("RAM", "ram"), ("flash", "flash"):
        size, used, hits = (node.pop(f"{tier}_{name}") for name in ("bytes", "used_bytes", "hits"))
        use = [show_size(size), show_size(used), f"{ratio(used, size):.0%}"]
        rows.append(
            [
                title,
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
    remarks = []
    for drive in map(dict, drives):
        path, state = printable(drive.pop("path")), cells.state(cells.drive_state(drive))
        del drive["state"]
        rows.append([path, state, *(show(name, drive.pop(name)) for name in columns)])
        del drive["bytes_per_s"]  # the bandwidth table has their sum
        if not drive["write_budget_bytes"]:
            del drive["written_today_bytes"]
        if rest := {name: value for name, value in drive.items() if value}:  # such as its fault
            remarks.append(f"{path}\n  {show('', rest)}")
    yield output.table(["drive", "state", *map(label, columns)], rows, labels=2, fold_first=True)
    if remarks:
        yield "\n".join(remarks)


def _admission(admission: Report) -> Iterator[RenderableType]:
    state = admission["state"]
    refused = show("", admission["refused_blocks"]) or "none"
    budget = f", {max(admission['budget_left'], 0):.0%} of the budget left" * (state != "off")
    yield Text.assemble(
        ("admission ", "bold"),
        cells.state(state),
        f", headroom {admission['headroom']:g}x{budget}",
        f", {admission['queued_reads']:,} reads queued",
        f"\nblocks refused: {refused}",
    )
    columns = "capacity_bytes_per_s", "average_bytes_per_s", "peak_bytes_per_s"
    rows = [
        [label(resource["name"]), *(show(name, resource[name]) for name in columns)]
        for resource in admission["resources"]
    ]
    if rows:
        yield output.table(["bandwidth", *map(label, columns)], rows)


def _listing(rest: Report) -> RenderableType:
    lines = [(label(name), show(name, value)) for name, value in rest.items()]
    half = (len(lines) + 1) // 2
    sides = [output.table(["", ""], part) for part in (lines[:half], lines[half:])]
    for side in sides:
        side.show_header = False
    return Columns(sides, padding=(0, 6))
