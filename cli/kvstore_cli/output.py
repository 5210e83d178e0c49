"""Reports go to stdout, as text or JSON. Progress goes to stderr, if that is a terminal."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from rich import progress
from rich.console import Console, Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from kvstore.commands import printable as printable

T = TypeVar("T")
Report = dict[str, Any]

PERCENTILES = {"p50_s": 50, "p90_s": 90, "p99_s": 99, "max_s": 100}


def emit(
    report: Report, render: Callable[[Report], Iterable[RenderableType]], as_json: bool
) -> None:
    if as_json:
        print(json.dumps(report, indent=2))
        return
    plain_console().print(spaced(render(report)))


def plain_console() -> Console:
    """Reads no markup, since names come from users."""
    return Console(markup=False, emoji=False, highlight=False)


def spaced(sections: Iterable[RenderableType]) -> Group:
    return Group(*[part for section in sections for part in ("", section)][1:])


def track(items: Sequence[T], description: str) -> Iterable[T]:
    console = Console(stderr=True)
    return progress.track(
        items,
        description,
        console=console,
        transient=True,
        refresh_per_second=2,  # drawing takes the GIL from what is being timed
        update_period=0.5,
        disable=not console.is_terminal,
    )


def table(
    headers: Sequence[str],
    rows: Iterable[Sequence[str | Text]],
    labels: int = 1,
    *,
    fold_first: bool = False,
) -> Table:
    """The first `labels` columns are words, and the others figures.

    With `fold_first`, a long name in the first column takes no room from the others.
    """
    columns = [
        Column(header, justify="left" if number < labels else "right", overflow="fold")
        for number, header in enumerate(headers)
    ]
    for column in columns[1:]:
        column.no_wrap = fold_first
    result = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        result.add_row(*row)
    return result


def facts(lines: Mapping[str, str]) -> Table:
    result = Table.grid(Column(style="bold"), Column(overflow="fold"), padding=(0, 2))
    for line in lines.items():
        result.add_row(*line)
    return result


def percentiles(times_s: Sequence[float]) -> Report:
    """Each is the time of one of the calls, not interpolated. None if there were no calls."""
    return {"calls": len(times_s)} | {
        name: float(np.percentile(times_s, rank, method="inverted_cdf")) if times_s else None
        for name, rank in PERCENTILES.items()
    }


def ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0


def show_time(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    if seconds < 1e-3:
        return f"{seconds * 1e6:.0f} us"
    return f"{seconds * 1e3:.1f} ms" if seconds < 1 else f"{seconds:.1f} s"


def show_rate(bytes_per_s: float) -> str:
    if bytes_per_s < 1e9:
        return f"{bytes_per_s / 1e6:.1f} MB/s"
    return f"{bytes_per_s / 1e9:.2f} GB/s"


def as_recorded(report: Report) -> dict[str, str]:
    """A line for `facts`, if the trace says what its store hit."""
    rate = report["recorded_hit_rate"]
    return {} if rate is None else {"As recorded": f"{rate:.1%}"}


def troubles(report: Report) -> dict[str, str]:
    """A line for `facts`, if anything went wrong."""
    counts = {"refused_blocks": report.get("refused_blocks"), **report["problems"]}
    named = [f"{name.replace('_', ' ')}: {count:,}" for name, count in counts.items() if count]
    return {"Problems": ", ".join(named)} if named else {}
