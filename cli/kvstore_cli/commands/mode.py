"""`kvstore mode`: the off switch."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Annotated

from rich.console import RenderableType
from typer import Argument, BadParameter

from kvstore import protocol
from kvstore.modes import Mode
from kvstore.names import MAX_NAME, OTHER, tag, tag_of
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_cli import fleet, options, output
from kvstore_cli.errors import CommandError
from kvstore_cli.output import Report, printable
from kvstore_cli.store import each_tenant


def mode(
    model: Annotated[
        str | None,
        Argument(metavar="MODEL", parser=fleet.name, help="Its name, as the engine has it."),
    ] = None,
    new_mode: Annotated[
        Mode | None, Argument(metavar="MODE", help="What to set it to.", case_sensitive=False)
    ] = None,
    target: fleet.Target = protocol.DEFAULT_ADDRESS,
    tenant: fleet.Tenant = None,
    as_json: options.Json = False,
) -> None:
    """Turn a model's caching off, read-only or on, at once. With no mode, show the modes.

    Off makes every call a miss and stores nothing. The blocks stay, and `on` brings them back.
    """
    if model and not new_mode and model.lower() in tuple(Mode):
        raise BadParameter(f"name the model first: kvstore mode MODEL {model}")
    if model and new_mode:
        output.emit(report := _set(target, tenant, model, new_mode), _render_change, as_json)
    else:
        output.emit(report := _list(target, tenant, model), _render_list, as_json)
    if missed := fleet.missed_nodes(report):
        raise CommandError(
            "; ".join([*missed, *["members get the mode when they are back"] * bool(new_mode)])
        )


def _set(target: str, tenant: str | None, model: str, mode: Mode) -> Report:
    label = model if len(model) <= MAX_NAME else f"#{tag(model):08x}"
    request = pb.SetModeRequest(model=label, mode=mode)
    tenants = dict(each_tenant(target, tenant, admin=True))
    answers = fleet.ask(target, tenants, protocol.SET_MODE, request)
    return {
        "model": model,
        "mode": mode,
        "in_use": any(reply.in_use for reply in answers.replies.values()),
        "unsaved": sorted({node for (node, _), r in answers.replies.items() if not r.saved}),
        **fleet.reach(answers),
    }


def _list(target: str, tenant: str | None, model: str | None) -> Report:
    tenants = dict(each_tenant(target, tenant))
    answers = fleet.ask(target, tenants, protocol.STATS, pb.StatsRequest())
    known = {place: _modes(stats) for place, stats in answers.replies.items()}
    labels = [row.name for stats in answers.replies.values() for row in stats.models]
    names = fleet.best_names([*labels, *filter(None, [model])])
    rows: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for (node, owner), modes in known.items():
        theirs = {tag for (_, other), each in known.items() if other == owner for tag in each}
        for each in {tag_of(model)} if model else theirs:
            rows[owner, names[each], modes.get(each, Mode.ON)].append(node)
    return {
        "models": [
            {"tenant": owner, "model": name, "mode": mode, "nodes": nodes}
            for (owner, name, mode), nodes in sorted(rows.items())
        ],
        **fleet.reach(answers),
    }


def _modes(stats: pb.StatsReply) -> dict[int, str]:
    return {tag_of(row.name): row.mode for row in stats.models if row.name != OTHER}


def _render_change(r: Report) -> Iterator[RenderableType]:
    yield f"{printable(r['model'])} is {r['mode']} on {fleet.count_nodes(r)}."
    if not r["in_use"]:
        yield "No node has seen that model lately. Names must be exact: `kvstore mode` shows them."
    if r["unsaved"] and r["mode"] != Mode.ON:
        yield f"With no drive to keep it, it lasts until a restart on {', '.join(r['unsaved'])}."
    yield from fleet.reach_notes(r)


def _render_list(r: Report) -> Iterator[RenderableType]:
    if not r["models"]:
        yield "Every model is on, and none has been used yet."
        return
    names = ["tenant"] * any(row["tenant"] for row in r["models"]) + ["model", "mode"]
    rows = (
        [
            *(printable(row[name]) for name in names),
            "all" if row["nodes"] == r["reached"] else ", ".join(row["nodes"]),
        ]
        for row in r["models"]
    )
    yield output.table([*names, "nodes"], rows, labels=len(names) + 1)
