"""`kvstore load`: how many users get a prompt first token, with the store and without it."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from typer import Argument, BadParameter, Context, Option

from kvstore_cli import options, output
from kvstore_cli.endpoints import api_root
from kvstore_cli.load import paper, ramp, setups
from kvstore_cli.load.gpu import GpuModel
from kvstore_cli.load.report import ReportFiles, begin, conclude, render
from kvstore_cli.load.text import step_line
from kvstore_cli.load.traced import TracedWorkload
from kvstore_cli.load.users import Workload
from kvstore_cli.output import Report
from kvstore_cli.signals import uninterrupted
from kvstore_cli.traffic.content import require_right_bytes

_MAX_USERS = 100_000
_THROWAWAY_ONLY = "ram", "drives", "drive_size", "drive_bandwidth"
_MODELLED_ONLY = "scale", "gpus", "gpu_link", *_THROWAWAY_ONLY
_DEFAULT = paper.WORKLOAD


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0.01 <= (seconds := float(str(text).strip().removesuffix("s"))) <= 86_400:
            return seconds
    raise BadParameter(f"{text!r} is not a number of seconds from 0.01 to 86400")


def _time_option(description: str) -> Any:
    return Option(parser=_seconds, metavar="SECONDS", help=description)


def _tokens_option(description: str) -> Any:
    return Option(min=1, max=1 << 24, metavar="TOKENS", help=description)


def load(
    invocation: Context,
    users: Annotated[
        str, Option(metavar="STEPS", help="The steps: FIRST:LAST:STRIDE, or a list such as 2,4,8.")
    ] = f"{paper.USERS[0]}:{paper.USERS[-1]}:{paper.USERS.step}",
    max_users: Annotated[
        int,
        Option(min=1, max=_MAX_USERS, help="The ramp goes on until the target is missed, or here."),
    ] = 10_000,
    latency: Annotated[float, _time_option("The target for the first token.")] = _DEFAULT.latency_s,
    interval: Annotated[float, _time_option("Between a user's requests.")] = _DEFAULT.interval_s,
    step_time: Annotated[
        float | None, _time_option("How long to measure each step. Default: one interval.")
    ] = None,
    hold: Annotated[
        int,
        Option(
            min=0,
            max=10_000,
            metavar="INTERVALS",
            help="Confirm each side's best step by holding it for this long. 0 skips that.",
        ),
    ] = 6,
    trace: Annotated[
        Path | None, Option(metavar="FILE", help="Take the prompts from this trace, in order.")
    ] = None,
    block_tokens: Annotated[
        int,
        Option(min=1, max=1 << 16, metavar="TOKENS", help="How many each of its ids stands for."),
    ] = 512,
    context: Annotated[
        int | None,
        _tokens_option(
            f"The mean prompt. Default: {_DEFAULT.context_tokens}. With --trace, cut its prompts "
            "to this."
        ),
    ] = None,
    turn: Annotated[
        int | None, _tokens_option("How much of a prompt is new. Default: 8% of the context.")
    ] = None,
    reply: Annotated[int, _tokens_option("The length of a reply.")] = _DEFAULT.reply_tokens,
    endpoint: Annotated[
        list[str] | None,
        Option(
            metavar="URL...",
            help="Real engines that use the store, instead of modelled GPUs. Their API key is "
            "read from KVSTORE_ENDPOINT_KEY.",
        ),
    ] = None,
    more_endpoints: Annotated[list[str] | None, Argument(hidden=True, metavar="URL")] = None,
    baseline_endpoint: Annotated[
        list[str] | None,
        Option(
            metavar="URL",
            help="As many engines without the store; repeat it. Default: the same engines, asked "
            "not to save.",
        ),
    ] = None,
    model: Annotated[
        str | None, Option(metavar="NAME", help="The engines' model. Default: their first.")
    ] = None,
    target: Annotated[
        str | None,
        options.target_option(
            "The store. Default: a throwaway node. With --endpoint, the engines' store, to watch "
            "and to clean up."
        ),
    ] = None,
    scale: Annotated[
        int, Option(min=1, max=65_536, help="Divide bytes and bandwidth, but not time, by this.")
    ] = 1024,
    gpus: Annotated[
        int, Option(min=1, max=256, help="Modelled GPUs, a process each.")
    ] = paper.GPUS,
    gpu_link: Annotated[
        int,
        Option(
            parser=options.bytes_per_s, metavar="RATE", help="From the host into a modelled GPU."
        ),
    ] = "50GB/s",  # type: ignore[assignment]
    ram: Annotated[
        int, Option(parser=options.tier_bytes, metavar="SIZE", help="The throwaway node's RAM.")
    ] = "64GiB",  # type: ignore[assignment]
    drives: Annotated[int, Option(min=0, max=64, help="Its drives.")] = paper.DRIVES,
    drive_size: Annotated[
        int, Option(parser=options.tier_bytes, metavar="SIZE", help="Each drive's size.")
    ] = "384GiB",  # type: ignore[assignment]
    drive_bandwidth: Annotated[
        int, Option(parser=options.bytes_per_s, metavar="RATE", help="Each drive's limit.")
    ] = "14.5GB/s",  # type: ignore[assignment]
    scratch: options.Scratch = options.DEFAULT_SCRATCH,
    name: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            metavar="NAME",
            help="Write NAME.html and NAME.json. Default: kvstore-load-DATE-TIME.",
        ),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Find how many users are served, with and without the store.

    A user is served if the first token comes within --latency.

    By default the GPUs are modelled, and real bytes go through a real node, in the scenario of
    Samsung's white paper. That takes 10 to 13 minutes. Ctrl-C keeps the steps that finished.
    """
    mean = context or _DEFAULT.context_tokens
    turn = turn or round(mean * paper.WRITE_SHARE) or 1
    workload = Workload(interval, mean, turn, reply, latency, step_time or interval, interval / 5)
    if trace:
        _refuse(invocation, ("turn",), "is for generated prompts, not for --trace")
        if context and context <= block_tokens:
            raise BadParameter("--context must be more than --block-tokens")
        workload = TracedWorkload.of(trace, block_tokens, context, workload)
    else:
        _refuse(invocation, ("block_tokens",), "needs --trace")
        if workload.document_tokens < 1:
            raise BadParameter("--turn must be under 0.4 of --context")
    if workload.step_s < interval:
        raise BadParameter("--step-time must be at least --interval, so that every user asks")
    listed = [count for count in _steps(users) if count <= max_users]
    if not listed:
        raise BadParameter("--max-users is below the first step of --users")

    setup: setups.RealEngines | setups.ModelledGpus
    if endpoint:
        _refuse(invocation, _MODELLED_ONLY, "is for modelled GPUs, not for --endpoint")
        urls, baseline = _urls(endpoint + (more_endpoints or [])), _urls(baseline_endpoint or [])
        if baseline and len(baseline) != len(urls):
            raise BadParameter("give one --baseline-endpoint for each --endpoint")
        setup = setups.RealEngines(urls, baseline, model, target)
    else:
        if more_endpoints:
            raise BadParameter(f"unexpected {more_endpoints[0]!r}; URLs follow --endpoint")
        _refuse(invocation, ("baseline_endpoint", "model"), "needs --endpoint")
        if target is not None:
            _refuse(invocation, _THROWAWAY_ONLY, "is for a throwaway node, not for --target")
        gpu = GpuModel(link_bytes_per_s=gpu_link)
        if workload.longest_tokens * gpu.token_bytes > gpu.memory_bytes:
            raise BadParameter("the longest request does not fit a modelled GPU; lower --context")
        setup = setups.ModelledGpus(
            gpu, gpus, scale, target, ram, drives, drive_size, drive_bandwidth, scratch
        )
    plan = ramp.Ramp(workload, listed, max_users, hold * interval, overload=not endpoint)
    _run(setup, plan, ReportFiles(name), as_json)


def _run(
    setup: setups.RealEngines | setups.ModelledGpus,
    plan: ramp.Ramp,
    files: ReportFiles,
    as_json: bool,
) -> None:
    report = begin(plan)
    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    try:
        with (
            _progress(console) as progress,
            setup.running(plan.workload, report, progress) as open_side,
            contextlib.closing(plan.run(open_side)) as steps,
        ):
            for step in steps:
                report["holds" if step["hold"] else "steps"].append(step)
                conclude(report)
                files.write_json(report)
                console.print(step_line(step, report["gpus_modelled"]))
            report["complete"] = True
    finally:
        if report["steps"]:
            with uninterrupted():
                _publish(report, files, as_json)
        elif report["left_behind"]:
            console.print(report["left_behind"])
    require_right_bytes(report["wrong_blocks"])


def _publish(report: Report, files: ReportFiles, as_json: bool) -> None:
    conclude(report)
    try:
        files.write_json(report)
        files.write_page(report)
    finally:
        output.emit(report, render, as_json)
    print(output.printable(f"Wrote {files.html} and {files.json}"), file=sys.stderr)


@contextlib.contextmanager
def _progress(console: Console) -> Iterator[ramp.Progress]:
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn()
    hidden = not console.is_terminal
    with Progress(
        *columns, console=console, transient=True, refresh_per_second=2, disable=hidden
    ) as bar:
        task = bar.add_task("Starting", total=None)
        yield lambda doing, done, of: bar.update(task, description=doing, completed=done, total=of)


def _steps(text: str) -> list[int]:
    with contextlib.suppress(ValueError):
        if ":" in text:
            first, last, stride = map(int, text.split(":"))
            steps = list(range(first, last + 1, stride)) if 0 < first <= last <= _MAX_USERS else []
        else:
            steps = [int(count) for count in text.split(",")]
        if steps and steps[0] > 0 and steps == sorted(set(steps)):
            return steps
    raise BadParameter(f"--users takes rising counts, such as 20:280:20 or 2,4,8, not {text!r}")


def _urls(texts: list[str]) -> list[str]:
    return [api_root(part.strip()) for each in texts for part in each.split(",")]


def _refuse(invocation: Context, names: tuple[str, ...], reason: str) -> None:
    for name in names:
        if (source := invocation.get_parameter_source(name)) and source.name == "COMMANDLINE":
            raise BadParameter(f"--{name.replace('_', '-')} {reason}")
