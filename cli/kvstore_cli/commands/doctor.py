"""`kvstore doctor`: checks this host for a node."""

import json
import subprocess
import sys
from collections.abc import Iterator
from typing import Annotated, Any

from rich.console import Console, RenderableType
from rich.text import Text
from typer import Context, Exit, Option

from kvstore.system import why_no_node
from kvstore_cli import options, output
from kvstore_cli.errors import CommandError
from kvstore_cli.output import Report, printable

_STYLES = {"ok": "green", "warn": "yellow", "fail": "bold red"}


def _as_node(metavar: str, **more: Any) -> Any:
    return Option(metavar=metavar, help="As for kvstore-server.", **more)


def doctor(
    context: Context,
    ram: Annotated[str | None, _as_node("SIZE")] = None,
    drive: Annotated[list[str] | None, _as_node("FOLDER:SIZE")] = None,
    listen: Annotated[str | None, _as_node("HOST:PORT")] = None,
    max_blocks: Annotated[str | None, _as_node("N")] = None,
    drive_limit: Annotated[str | None, _as_node("RATE")] = None,
    link_speed: Annotated[str | None, _as_node("RATE")] = None,
    numa_node: Annotated[str | None, _as_node("N")] = None,
    config: Annotated[str | None, _as_node("FILE", envvar="KVSTORE_CONFIG")] = None,
    as_json: options.Json = False,
) -> None:
    """Check this host for a node, and say what to change.

    It reads the node's flags, KVSTORE_* variables and config file. Run it as the node's user, in
    its container if it has one. Each drive is timed on a temporary file of up to 1 GiB, and no file
    there is changed. The status is 1 if a node would not start or last.
    """
    if obstacle := why_no_node():
        raise CommandError(obstacle)
    flags = {k: v for k, v in context.params.items() if k != "as_json" and v not in (None, ())}
    with Console(stderr=True).status("Checking"):
        # A process of its own, since the checks are the node's code.
        command = [sys.executable, "-P", "-m", "kvstore_server.doctor", json.dumps(flags)]
        checks = subprocess.run(command, stdout=subprocess.PIPE)
    if checks.returncode:
        raise CommandError(f"the checks ended with status {checks.returncode}")
    findings = json.loads(checks.stdout)
    ready = all(finding["status"] != "fail" for finding in findings)
    output.emit({"ready": ready, "findings": findings}, _render, as_json)
    raise Exit(int(not ready))


def _render(r: Report) -> Iterator[RenderableType]:
    rows = []
    for finding in r["findings"]:
        text = Text(printable(finding["found"]))
        if finding["change"]:
            text.append(f"\nChange: {printable(finding['change'])}", "bold")
        status = Text(finding["status"], _STYLES[finding["status"]])
        rows.append([status, Text(printable(finding["check"])), text])
    yield output.table(["", "check", "found"], rows, labels=3)
    yield "This host is fit for the node." if r["ready"] else "A node would fail here."
