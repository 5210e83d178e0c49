"""The report's plots, as SVG."""

import io
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, NullFormatter, PercentFormatter

from kvstore_cli.load.text import PERCENTILE_NAMES, SIDE_NAMES
from kvstore_cli.output import Report

_COLOURS = {"without_store": "#d55e00", "with_store": "#0072b2"}
_OURS, _GREY = _COLOURS["with_store"], "#6b7280"
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e5e7eb",
    "legend.frameon": False,
    "lines.markersize": 4,
}


class Plot(NamedTuple):
    title: str
    svg: bytes


def plots(report: Report) -> Iterator[Plot]:
    drawings: dict[str, Callable[[Axes, Report], None]] = {
        "Time to first token": _first_token,
        "Output tokens a second": _output,
        "Prompt tokens reused": _hits,
        "The store's bandwidth": _bandwidth,
        "Time to load a history": _loads,
        "Blocks outstanding": _outstanding,
    }
    for title, draw in drawings.items():
        with rc_context(_STYLE):
            figure = Figure((5.4, 3.6), layout="constrained")
            axes = figure.subplots()
            draw(axes, report)
            if not axes.has_data():
                continue
            axes.set_xlabel("users" + " (modelled GPUs)" * report["gpus_modelled"])
            axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
            axes.set_xlim(0, 1.04 * report["steps"][-1]["users"])
            if axes.get_yscale() == "linear":
                axes.set_ylim(0, 1.05 * axes.dataLim.y1 or 1)
            figure.legend(loc="outside lower center", ncols=2 + (title == "Prompt tokens reused"))
            svg = io.BytesIO()
            figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
        yield Plot(title, svg.getvalue())


def _series(report: Report, side: str, *path: str) -> tuple[list[int], list[float]]:
    """A figure that a step lacks is NaN, which leaves a gap."""
    steps, values = [step for step in report["steps"] if step[side]], []
    for step in steps:
        value = step[side]
        for name in path:
            value = value and value[name]
        values.append(math.nan if value is None else value)
    return [step["users"] for step in steps], values


def _line(axes: Axes, series: tuple[list[int], list[float]], style: str, **options: Any) -> None:
    _, values = series
    if not all(map(math.isnan, values)):
        axes.plot(*series, style, **options)


def _first_token(axes: Axes, report: Report) -> None:
    latency_s = report["workload"]["latency_s"]
    for side, colour in _COLOURS.items():
        for percentile, style in ("p50", "o-"), ("p99", ".:"):
            users, times_s = _series(report, side, "first_token", f"{percentile}_s")
            label = f"{SIDE_NAMES[side].lower()}, {PERCENTILE_NAMES[percentile]}"
            _line(axes, (users, times_s), style, color=colour, label=label)
            never = [n for n, t in zip(users, times_s, strict=True) if math.isnan(t)]
            axes.plot(never, [16 * latency_s] * len(never), "x", color=colour)
    axes.axhline(latency_s, color=_GREY, linestyle="--", linewidth=1, label="target")
    axes.plot([], [], "x", color=_GREY, label="no answer")
    axes.set_yscale("log")
    axes.yaxis.set_major_formatter("{x:g} s")
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.set_ylim(min(axes.get_ylim()[0], latency_s / 11), max(axes.get_ylim()[1], latency_s * 20))


def _output(axes: Axes, report: Report) -> None:
    workload, users = report["workload"], [0, report["steps"][-1]["users"]]
    asked = [count * workload["reply_tokens"] / workload["interval_s"] for count in users]
    for side, colour in _COLOURS.items():
        series = _series(report, side, "tokens_per_s")
        _line(axes, series, "o-", color=colour, label=SIDE_NAMES[side].lower())
    axes.plot(users, asked, "--", color=_GREY, linewidth=1, label="asked for")


def _hits(axes: Axes, report: Report) -> None:
    if report["gpus_modelled"]:
        tiers = {"gpu": "#9ca3af", "ram": "#56b4e9", "flash": _OURS}
        users = [step["users"] for step in report["steps"]]
        shares = [_series(report, "with_store", "hit_rate", tier)[1] for tier in tiers]
        labels = "the GPU's own", "the store's RAM", "the store's flash"
        axes.stackplot(users, *shares, colors=list(tiers.values()), labels=labels, alpha=0.75)
    for side, colour in _COLOURS.items():
        series = _series(report, side, "hit_rate", "all")
        _line(axes, series, "o-", color=colour, label=SIDE_NAMES[side].lower(), clip_on=False)
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.update_datalim([(0, 1)])


def _bandwidth(axes: Axes, report: Report) -> None:
    for name, label, style in ("average", "average", "o-"), ("peak", "busiest second", ".:"):
        series = _series(report, "with_store", "traffic", f"{name}_bytes_per_s")
        _line(axes, series, style, color=_OURS, label=label)
    if node := report.get("throwaway"):
        limit = node["drives"] * node["drive_bytes_per_s"]
        axes.axhline(limit, color=_GREY, linestyle="--", linewidth=1, label="all drives")
    axes.yaxis.set_major_formatter(EngFormatter("B/s"))


def _loads(axes: Axes, report: Report) -> None:
    for percentile, style in ("p50", "o-"), ("p99", ".:"):
        series = _series(report, "with_store", "load", f"{percentile}_s")
        _line(axes, series, style, color=_OURS, label=PERCENTILE_NAMES[percentile])
    if axes.has_data():
        series = _series(report, "with_store", "generator", "delay_p99_s")
        _line(axes, series, ".:", color=_GREY, label="the load generator's own delay, p99")
    axes.yaxis.set_major_formatter(EngFormatter("s"))


def _outstanding(axes: Axes, report: Report) -> None:
    for name, style in ("average", "o-"), ("peak", ".:"):
        series = _series(report, "with_store", "traffic", "outstanding_blocks", name)
        _line(axes, series, style, color=_OURS, label=name)
