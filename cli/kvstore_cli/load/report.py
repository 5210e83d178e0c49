"""The report as it grows, its two files, and its text."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from rich.console import Group, RenderableType
from rich.text import Text

from kvstore_cli import output
from kvstore_cli.errors import CommandError
from kvstore_cli.load import figures, paper, text
from kvstore_cli.load.figures import SIDES
from kvstore_cli.load.ramp import Ramp
from kvstore_cli.output import Report, printable


def begin(ramp: Ramp) -> Report:
    return {
        "started": datetime.now().astimezone().isoformat(" ", "seconds"),
        "complete": False,
        "workload": ramp.workload.describe(),
        "hold_s": ramp.hold_s,
        "paper_scenario": False,
        "problems": {},
        "left_behind": None,
        "steps": [],
        "holds": [],
    }


def conclude(report: Report) -> None:
    """Adds all that follows from the steps so far."""
    steps = text.every_step(report)
    report["wrong_blocks"] = sum(
        s[side]["wrong_blocks"] for s in steps for side in SIDES if s[side]
    )
    report["most_users"] = figures.verdict(steps)
    report["scenario"] = printable(text.scenario(report))
    report["paper"] = paper.compare(report) if report["paper_scenario"] else []
    report["warnings"] = list(map(printable, text.warnings(report)))
    report["notes"] = list(map(printable, text.notes(report)))


class ReportFiles:
    """The JSON file and the page. It checks at once that they can be written, before a long run."""

    def __init__(self, name: Path | None) -> None:
        stamped = f"kvstore-load-{datetime.now():%Y%m%d-%H%M%S}"
        name = name or Path()
        if name.is_dir():
            name /= stamped
        elif name.suffix.lower() in (".html", ".json"):
            name = name.with_suffix("")
        self.json, self.html = Path(f"{name}.json"), Path(f"{name}.html")
        try:
            tempfile.TemporaryFile(dir=name.parent).close()
        except OSError as error:
            raise _unwritable(self.html, error) from None

    def write_json(self, report: Report) -> None:
        _replace(self.json, json.dumps(report, indent=2) + "\n")

    def write_page(self, report: Report) -> None:
        from kvstore_cli.load.page import render_page  # matplotlib takes a second to load

        _replace(self.html, render_page(report))


def _replace(path: Path, content: str) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_text(content, "utf-8")
        draft.replace(path)
    except OSError as error:
        raise _unwritable(path, error) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _unwritable(path: Path, error: OSError) -> CommandError:
    return CommandError(f"cannot write {str(path)!r}: {error.strerror}; change --output")


def render(report: Report) -> Iterator[RenderableType]:
    yield report["scenario"]
    for table in text.step_tables(report):
        yield _table(table)
    if rows := report["paper"]:
        title = "Beside Samsung's white paper, which had real GPUs"
        cells = [[f"{n}. {r['figure']}", r["paper"], r["here"]] for n, r in enumerate(rows, 1)]
        yield _table(text.Table(title, ["", "paper", "here (modelled)"], cells, labels=1))
        yield output.facts({f"{n}.": row["why"] for n, row in enumerate(rows, 1)})
    yield from report["notes"]
    yield _table(text.verdict(report))
    yield from (Text(warning, "yellow") for warning in report["warnings"])


def _table(table: text.Table) -> RenderableType:
    return Group(Text(table.title, "bold"), output.table(table.headers, table.rows, table.labels))
