"""What the tables do not show: the copies kept, and whatever makes a cluster less than it looks."""

from collections import Counter
from collections.abc import Iterator

from rich.text import Text

from kvstore_cli.fleet import counted
from kvstore_cli.output import Report, printable
from kvstore_cli.status_views import cells

_SURVEY_STALE_S = 120.0


def render(nodes: Report) -> Iterator[Text]:
    serving = cells.distinct(nodes)
    if others := _members_left_out(nodes):
        lines = [
            Text(
                f"This node belongs to a cluster, and --target leaves out its other members: "
                f"{', '.join(others)}."
            )
        ]
    else:
        lines = list(_copies(serving))
    troubles = [
        *_short_blocks(serving),
        *_missed_erasures(serving),
        *_hidden_blocks(nodes),
        *_restarted_shards(nodes),
        *_failed_drives(nodes),
    ]
    if lines := lines + [Text(line, "yellow") for line in troubles]:
        yield Text("\n").join(lines)


def _members_left_out(nodes: Report) -> list[str]:
    """Only a target of one address leaves any out. With any other, they are listed as down."""
    if not all(node["up"] for node in nodes.values()):
        return []
    listed = {node["node_id"] for node in nodes.values()}
    members = (member for node in nodes.values() for member in node["cluster"]["members"])
    return sorted({_name(m) for m in members if not m["near"] and m["node_id"] not in listed})


def _copies(serving: list[Report]) -> Iterator[Text]:
    by_tenant: dict[str, int] = {}
    for node in serving:
        if replicas := node["cluster"]["replicas"]:
            by_tenant[node["tenant"]] = max(replicas, by_tenant.get(node["tenant"], 0))
    if not by_tenant:
        return
    most = max(by_tenant.values())
    up_to = "up to " * (min(by_tenant.values()) < most)
    kept = Text(
        f"The cluster keeps {up_to}{most} {'copies' if most > 1 else 'copy'} of each block."
    )
    # A node that does not name its host is taken to have one to itself.
    hosts = {n["node_id"]: n["host_id"] or n["node_id"] for n in serving if not n["draining"]}
    if len(hosts) < most:
        kept.append(f" Only {counted(len(hosts), 'node')} can take them.", "yellow")
    elif (count := len(set(hosts.values()))) < most:
        kept.append(f" Its nodes are on {counted(count, 'host')}, so copies share one.", "yellow")
    yield kept


def _short_blocks(serving: list[Report]) -> Iterator[str]:
    """Every node has the whole cluster's count, so the newest is taken for each tenant."""
    surveyed = (node for node in serving if node["cluster"]["survey"]["blocks"])
    oldest_first = sorted(surveyed, key=lambda node: -node["cluster"]["survey"]["age_s"])
    surveys = {node["tenant"]: node["cluster"]["survey"] for node in oldest_first}.values()
    recent = [survey for survey in surveys if survey["age_s"] < _SURVEY_STALE_S]
    if short := sum(survey["short_blocks"] for survey in recent):
        blocks = counted(sum(survey["blocks"] for survey in recent), "block")
        yield f"Short of copies: about {short:,} of {blocks}. `kvstore repair` restores them."


def _missed_erasures(serving: list[Report]) -> Iterator[str]:
    """Several nodes keep the same hints, but each tenant has its own."""
    by_tenant: dict[str, Counter[str]] = {}
    for node in serving:
        missed = Counter({_name(m): m["missed_erasures"] for m in node["cluster"]["members"]})
        by_tenant[node["tenant"]] = by_tenant.get(node["tenant"], Counter()) | missed
    for name, count in sorted(sum(by_tenant.values(), Counter[str]()).items()):
        yield f"{name} has yet to get {counted(count, 'erasure')}, and may still have those bytes."


def _hidden_blocks(nodes: Report) -> Iterator[str]:
    for name, node in nodes.items():
        if node["up"] and (count := node["cluster"]["unconfirmed_blocks"]):
            yield (
                f"{name} hides {counted(count, 'block')} until a client has asked the other "
                "members what it missed while it was stopped."
            )


def _restarted_shards(nodes: Report) -> Iterator[str]:
    """Each tenant's figures repeat them."""
    by_address = {cells.address(name, node): node for name, node in nodes.items() if node["up"]}
    for address, node in by_address.items():
        if node["shard_restarts"]:
            deaths = counted(node["shard_restarts"], "time")
            yield f"{address} has lost a shard {deaths} since it started. Its log says why."


def _failed_drives(nodes: Report) -> Iterator[str]:
    if len(nodes) > 1:  # one node alone has its table of drives
        for name, node in nodes.items():
            for drive in node.get("drives", ()):
                if drive["fault"] and cells.drive_state(drive) != "restarting":
                    yield printable(f"{name} has a failed drive, {drive['path']}: {drive['fault']}")


def _name(member: Report) -> str:
    name = printable(f"{member['address']} ({member['node_id']})")
    return f"The near cache {name}" if member["near"] else name
