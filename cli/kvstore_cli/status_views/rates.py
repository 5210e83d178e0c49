"""What each node has done since the last look."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text

from kvstore_cli import output
from kvstore_cli.output import Report, printable, show_rate
from kvstore_cli.status_views import cells, notes
from kvstore_cli.status_views.cells import summed

_MODEL_COUNTERS = (
    *("ram_hits", "flash_hits", "misses", "read_bytes", "stored_blocks", "stored_bytes"),
    *("matched_blocks", "unmatched_blocks"),
)
_NODE_COUNTERS = (*_MODEL_COUNTERS, "refused_blocks", "evicted_blocks", "corrupt_blocks")
_DRIVE_COUNTERS = "read_bytes", "written_bytes", "errors"
_TRAFFIC = "read", "put", "matched", "RAM/s", "flash/s", "miss/s"


def with_rates(nodes: Report, last: Report) -> Report:
    """Gives each node that is up, and its models and drives, `per_s`: its counters' rates.

    `last` has each node's last figures. With none from this run, the rates are since its start.
    """
    return {
        name: _node_rates(node, last.get(name)) if node["up"] else node
        for name, node in nodes.items()
    }


def _node_rates(node: Report, last: Report | None) -> Report:
    if last is None or any(node[name] < last[name] for name in ("uptime_s", *_NODE_COUNTERS)):
        last = {"uptime_s": 0, "models": [], "drives": []}
    elapsed_s = node["uptime_s"] - last["uptime_s"]  # by the node's clock, so a slow reply is fine

    def rated(now: Report, then: Report, counters: tuple[str, ...]) -> Report:
        rises = {name: max(now[name] - then.get(name, 0), 0) for name in counters}
        return now | {"per_s": {name: output.ratio(n, elapsed_s) for name, n in rises.items()}}

    def each(kind: str, key: str, counters: tuple[str, ...]) -> list[Report]:
        earlier = {part[key]: part for part in last[kind]}
        return [rated(part, earlier.get(part[key], {}), counters) for part in node[kind]]

    return rated(node, last, _NODE_COUNTERS) | {
        "models": each("models", "name", _MODEL_COUNTERS),
        "drives": each("drives", "path", _DRIVE_COUNTERS),
    }


def render(nodes: Report) -> Iterator[RenderableType]:
    """Trouble comes first, as a short terminal cuts off the end."""
    up = {name: node for name, node in nodes.items() if node["up"]}
    yield from (cells.down(name, node) for name, node in nodes.items() if name not in up)
    if not up:
        return
    yield from notes.render(nodes)
    distinct = cells.distinct(nodes)
    rows = [[name, *_traffic([node])] for name, node in up.items()]
    total = [["all", *_traffic(distinct)]] if len(up) > 1 else []
    yield output.table(["node", *_TRAFFIC], rows + total, fold_first=True)
    headers = "node", "state", "admission", "RAM", "flash", "evicted/s", "refused/s"
    yield output.table(headers, [[n, *_room(up[n])] for n in up], labels=3, fold_first=True)
    if models := cells.by_model(distinct):
        rows = [[_model(name, parts), *_traffic(parts)] for name, parts in models.items()]
        yield output.table(["model", *_TRAFFIC], rows, fold_first=True)
    drives = [
        [f"{name} " * (len(up) > 1) + printable(drive["path"]), *_drive(drive)]
        for name, node in up.items()
        for drive in node["drives"]
    ]
    if drives:
        titles = "drive", "state", "full", "read", "written", "errors"
        yield output.table(titles, drives, labels=2, fold_first=True)


def _traffic(parts: list[Report]) -> list[str | Text]:
    rates = [part["per_s"] for part in parts]
    return [
        *(show_rate(summed(rates, name)) for name in ("read_bytes", "stored_bytes")),
        cells.matched(rates),
        *(f"{summed(rates, name):,.0f}" for name in ("ram_hits", "flash_hits", "misses")),
    ]


def _room(node: Report) -> list[str | Text]:
    return [
        cells.node_state(node),
        cells.state(node["admission"]["state"]),
        *(cells.share(node[f"{t}_used_bytes"], node[f"{t}_bytes"]) for t in ("ram", "flash")),
        *(f"{node['per_s'][name]:,.0f}" for name in ("evicted_blocks", "refused_blocks")),
    ]


def _model(name: str, parts: list[Report]) -> Text:
    mode = cells.mode(parts)
    return Text(name) if mode.plain == "on" else Text.assemble(name, " (", mode, ")")


def _drive(drive: Report) -> list[str | Text]:
    return [
        cells.state(cells.drive_state(drive)),
        cells.share(drive["used_bytes"], drive["size_bytes"]),
        *(show_rate(drive["per_s"][name]) for name in ("read_bytes", "written_bytes")),
        f"{drive['errors']:,}",
    ]
