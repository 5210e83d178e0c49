"""`kvstore doctor`: checks this host for a node."""

import json
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from rich.console import Console, RenderableType
from rich.text import Text
from typer import Exit

from kvstore.system import why_no_node
from kvstore_cli import options, output
from kvstore_cli.errors import CommandError
from kvstore_cli.output import Report, printable
from kvstore_server.flags import Config, with_flags
from kvstore_server.settings import DOCTOR_FLAGS

_STYLES = {"ok": "green", "warn": "yellow", "fail": "bold red"}


@with_flags(DOCTOR_FLAGS)
def doctor(*, config: Config = None, as_json: options.Json = False, **flags: Any) -> None:
    """Check this host for a node, and say what to change.

    It reads the node's flags, KVSTORE_* variables and config file. Run it as the node's user, in
    its container if it has one. Each drive is timed on a temporary file of up to 1 GiB, and no file
    there is changed. The status is 1 if a node would not start or last.
    """
    if obstacle := why_no_node():
        raise CommandError(obstacle)
    given = {
        name: value for name, value in (flags | {"config": config}).items() if value is not None
    }
    with Console(stderr=True).status("Checking"):
        # In a process of its own: the checks need Linux, which the other commands do not, and
        # Ctrl-C must end them even in the middle of a slow drive's I/O.
        arguments = json.dumps(given, default=str)
        command = [sys.executable, "-P", "-m", "kvstore_server.doctor", arguments]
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
