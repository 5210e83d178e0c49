"""`kvstore clear`: erases blocks without knowing their prompts."""

import shlex
from collections.abc import Iterator
from typing import Annotated, Any

from rich.console import Console, RenderableType
from typer import BadParameter, Option

from kvstore.protocol import DEFAULT_ADDRESS
from kvstore.units import show_size
from kvstore_cli import fleet, options, output
from kvstore_cli.erasure import WAIT_S, erase
from kvstore_cli.errors import CommandError
from kvstore_cli.output import Report, printable, show_time


def _names(metavar: str, description: str) -> Any:
    return Option(metavar=metavar, parser=fleet.name, help=f"{description} Repeatable.")


def clear(
    target: fleet.Target = DEFAULT_ADDRESS,
    tenant: fleet.Tenant = None,
    model: Annotated[list[str] | None, _names("NAME", "This model's blocks.")] = None,
    salt: Annotated[list[str] | None, _names("TEXT", "Those with this (cache) salt.")] = None,
    writer: Annotated[
        list[str] | None,
        _names("NAME", "Those that this writer stored, and those computed on top of them."),
    ] = None,
    everything: Annotated[bool, Option("--all", help="Every block.")] = False,
    dry_run: Annotated[
        bool, Option("--list", "--dry-run", help="Only show the blocks, by model and writer.")
    ] = False,
    wait: Annotated[
        int, Option(min=1, max=80_000, metavar="SECONDS", help="For the bytes to be erased.")
    ] = int(WAIT_S),
    as_json: options.Json = False,
) -> None:
    """Erase the blocks of a tenant, model, salt or writer.

    It goes to every node. With several of these, a block must match them all. Status 0 means that
    the bytes are gone.
    """
    narrowed = bool(model or salt or writer)
    if everything and narrowed:
        raise BadParameter("--all cannot go with --model, --salt or --writer")
    if not (narrowed or everything or tenant or dry_run):
        raise BadParameter(
            "say what to clear with --tenant, --model, --salt, --writer or --all; "
            "--list shows what there is"
        )
    with Console(stderr=True).status("Counting" if dry_run else "Clearing"):
        report = erase(
            target,
            tenant=tenant,
            models=model or (),
            salts=salt or (),
            writers=writer or (),
            everything=not narrowed,
            wait_s=wait,
            dry_run=dry_run,
        )
    output.emit(report, _render, as_json)
    if problems := list(_problems(report)):
        advice = "" if dry_run else "; the clear is not complete, so run it again"
        if report["unreachable"] and report["kept_for_absent_nodes"] and not dry_run:
            advice += ". A member that is away makes it when it returns, before it serves"
        raise CommandError("; ".join(problems) + advice)


def _problems(report: Report) -> Iterator[str]:
    yield from fleet.missed_nodes(report)
    for node in report["erasing"]:
        yield f"{node} is still erasing the bytes"
    for drive in report["failed_drives"]:
        yield f"drive {drive['path']} of {drive['node']} has failed and keeps its bytes"
    for drive in report["absent_drives"]:
        node, path = drive["node"], printable(drive["path"])
        yield (
            f"drive {path} is left out of {node}, and keeps its bytes until it returns; if it is "
            f"gone for good, use `kvstore forget {node} --drive {shlex.quote(path)}`"
        )
    for folder in report["unused_folders"]:
        yield (
            f"folder {folder['path']} of {folder['node']} is no tenant's now, and keeps its bytes "
            "until you remove its kvstore.* files"
        )
    if held := report["held_blocks"]:
        yield f"open views still hold {fleet.counted(held, 'block')} in RAM, until they close"
    if not report["dry_run"]:
        yield from map(_hidden_salts, report["opaque_models"])


def _hidden_salts(model: str) -> str:
    return (
        f"--salt cannot select the blocks of {printable(model)} that hide their salt, as SGLang's "
        f"do: use `kvstore clear --model {shlex.quote(printable(model))}`"
    )


def _render(r: Report) -> Iterator[RenderableType]:
    nodes = fleet.count_nodes(r)
    amount = f"{fleet.counted(r['blocks'], 'block')} ({show_size(r['bytes'])}) on {nodes}"
    if not r["blocks"]:
        advice = "" if r["dry_run"] else " Names must be exact: `kvstore clear --list` shows them."
        yield f"No block matches on {nodes}.{advice}"
    else:
        names = ["tenant"] * any(row["tenant"] for row in r["sources"]) + ["model", "writer"]
        rows = (
            [*(printable(row[n]) for n in names), f"{row['blocks']:,}", show_size(row["bytes"])]
            for row in r["sources"]
        )
        yield output.table([*names, "blocks", "size"], rows, labels=len(names))
        if unlisted := r["blocks"] - sum(row["blocks"] for row in r["sources"]):
            yield f"Smaller writers, with {fleet.counted(unlisted, 'block')}, are not listed."
        gone = f" Their bytes were erased within {show_time(r['elapsed_s'])}." * r["erased"]
        yield f"{amount}; nothing was cleared." if r["dry_run"] else f"Cleared {amount}.{gone}"
    if r["dry_run"]:
        yield from (f"{_hidden_salts(model)}." for model in r["opaque_models"])
    yield from fleet.reach_notes(r)
