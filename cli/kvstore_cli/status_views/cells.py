"""The cells of `kvstore status`'s tables.

A figure's name ends in its unit, so `show` can format even a figure that only a newer node sends.
"""

import re
from collections.abc import Iterable
from typing import Any

from rich.text import Text

from kvstore.protocol import SHARD_AWAY
from kvstore.units import show_size
from kvstore_cli import output
from kvstore_cli.fleet import counted
from kvstore_cli.output import Report, printable

_STYLES = dict.fromkeys(("up", "ok", "open", "on"), "green") | dict.fromkeys(
    ("draining", "stalled", "returning", "restarting", "paced", "read-only", "off"), "yellow"
)
# These are counters, and "stored" would read as the space that is held now.
_HEADINGS = {"stored_bytes": "put so far", "stored_blocks": "blocks put so far"}


def state(word: str) -> Text:
    return Text(printable(word), _STYLES.get(word, "red"))


def node_state(node: Report) -> Text:
    if "same_id_as" in node:
        return state("same id")
    if not is_degraded(node) and any(d["state"] in ("stalled", "failed") for d in node["drives"]):
        return state("bad drive")
    return own_state(node)


def own_state(node: Report) -> Text:
    """For a view that shows its drives one by one."""
    return state("degraded" if is_degraded(node) else "draining" if node["draining"] else "up")


def is_degraded(node: Report) -> bool:
    return bool(node["shards_away"]) or has_only_failed_drives(node)


def has_only_failed_drives(node: Report) -> bool:
    return {drive_state(drive) for drive in node["drives"]} == {"failed"}


def drive_state(drive: Report) -> str:
    """The node reports a drive as failed while its shard is away, though it may be sound."""
    return "restarting" if drive["fault"] == SHARD_AWAY else str(drive["state"])


def shards(node: Report) -> str:
    """Such as "5 shards (1 away, 2 restarts)". It is empty for a node that is one process."""
    away, restarts = node["shards_away"], node["shard_restarts"]
    troubles = [f"{away} away"] * bool(away) + [counted(restarts, "restart")] * bool(restarts)
    remark = f" ({', '.join(troubles)})" if troubles else ""
    return f"{node['shards']} shards{remark}" if node["shards"] else ""


def down(name: str, node: Report) -> Text:
    return Text.assemble(
        (printable(name), "bold"), "  ", state("down"), f": {show('', node['error'])}"
    )


def distinct(nodes: Report) -> list[Report]:
    """The nodes that are in use, each once, although a target may name one by two addresses."""
    return list({(n["node_id"], n["tenant"]): n for n in nodes.values() if in_use(n)}.values())


def in_use(node: Report) -> bool:
    return bool(node["up"]) and "same_id_as" not in node


def count_up(nodes: Report) -> str:
    """It counts nodes, of which each may have several addresses and tenants."""
    up = {node["node_id"] for node in nodes.values() if in_use(node)}
    others = {address(name, node) for name, node in nodes.items() if not in_use(node)}
    return f"{len(up)} of {len(up) + len(others)} up"


def address(name: str, node: Report) -> str:
    """A line of one of several tenants is named ADDRESS/TENANT."""
    return name.removesuffix(f"/{node['tenant']}") if node["up"] else name


def by_model(nodes: Iterable[Report]) -> dict[str, list[Report]]:
    """Each model's figures on each node. Two tenants' models stay apart."""
    nodes = list(nodes)
    several = len({node["tenant"] for node in nodes}) > 1
    models: dict[str, list[Report]] = {}
    for node in nodes:
        for model in node["models"]:
            name = f"{node['tenant']}: {model['name']}" if several else model["name"]
            models.setdefault(printable(name), []).append(model)
    return dict(sorted(models.items()))


def mode(models: list[Report]) -> Text:
    modes = {model["mode"] for model in models}
    return state(modes.pop() if len(modes) == 1 else "mixed")


def summed(parts: Iterable[Report], name: str) -> Any:
    return sum(part[name] for part in parts)


def matched(parts: list[Report]) -> str:
    found = summed(parts, "matched_blocks")
    return share(found, found + summed(parts, "unmatched_blocks"))


def share(part: float, whole: float) -> str:
    return f"{part / whole:.0%}" if whole else "-"


def label(name: str) -> str:
    """A figure's name as a heading. The unit is dropped, since `show` puts it in the value."""
    name = _HEADINGS.get(name, name)
    return printable(re.sub(r"_bytes(_per_s)?$|(?<!_per)_s$", "", name).replace("_", " "))


def show(name: str, value: Any) -> str:
    match value:
        case dict():
            return ", ".join(f"{label(key)}: {show(key, item)}" for key, item in value.items())
        case list():
            return "\n".join(show(name, item) for item in value)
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
