"""A report in words and tables, for the terminal and the page alike."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kvstore.units import show_size
from kvstore_cli.load.figures import PERCENTILES, SIDES, kept_up
from kvstore_cli.load.records import GAVE_UP
from kvstore_cli.output import Report, ratio, show_rate, show_time

SIDE_NAMES = {"without_store": "Without the store", "with_store": "With the store"}
PERCENTILE_NAMES = {"p50": "median", "p99": "p99"}


class Table(NamedTuple):
    title: str
    headers: list[str]
    rows: list[list[str]]
    labels: int = 0  # how many columns are words


def scenario(report: Report) -> str:
    workload = report["workload"]
    users = (
        f"Each user sends a prompt of about {workload['context_tokens']:,} tokens every "
        f"{workload['interval_s']:g} s, of which {workload['turn_tokens']:,} are new, and gets "
        f"{workload['reply_tokens']:,} back. A step measures {workload['step_s']:g} s."
    )
    if trace := workload.get("trace"):
        users = (
            f"Every {workload['interval_s']:g} s each user sends the next prompt of {trace}, and "
            f"gets {workload['reply_tokens']:,} tokens back. Its mean prompt has "
            f"{workload['context_tokens']:,} tokens. A step measures {workload['step_s']:g} s."
        )
    if not report["gpus_modelled"]:
        return f"Real engines serve {report['model']} at {', '.join(report['endpoints'])}. {users}"
    scale, node = report["scale"], report["throwaway"]
    store = (
        f"a throwaway node with {show_size(node['ram_bytes'])} of RAM and {node['drives']} drives "
        f"of {show_size(node['drive_bytes'])}, held to {show_rate(node['drive_bytes_per_s'])} each"
        if node
        else f"the store at {report['target']}"
    )
    return (
        f"The GPUs are modelled: {report['gpus']} of them, each an H100 NVL with Llama-3.1-8B. "
        f"The bytes are real, and all that are read are checked: blocks of "
        f"{show_size(report['block_bytes'])} (1/{scale:,} of full size), through {store}. {users}"
    )


def show_most(most: Report) -> str:
    if most["limit"] == "latency":
        return f"{most['users']:,}" if most["users"] else "no step"
    return f"at least {most['users']:,}" if most["users"] else "unknown"


def show_gain(most: Report) -> str:
    if not most["ratio"]:
        return "-"
    if most["with_store"]["limit"] == "latency":
        return f"{most['ratio']:.1f}x"
    # The users with the store are only a floor. To keep the gain a floor too, divide by the most
    # that the other side could have served: the step that it missed.
    tenths = 10 * most["with_store"]["users"] // most["without_store"]["missed_at"]
    return f"over {tenths / 10}x" if tenths > 10 else "unknown"


def step_line(step: Report, modelled: bool) -> str:
    sides = "; ".join(
        f"{_first_token(step[side], 'p50')} {SIDE_NAMES[side].lower()}"
        for side in SIDES
        if step[side]
    )
    return f"{_users(step).capitalize()} users{' on modelled GPUs' * modelled}: first token {sides}"


def verdict(report: Report) -> Table:
    modelled = " (modelled GPUs)" * report["gpus_modelled"]
    return Table(
        f"Most users with the first token under {report['workload']['latency_s']:g} s{modelled}",
        ["by the", "without the store", "with the store", "gain"],
        [
            [
                PERCENTILE_NAMES[percentile],
                *(show_most(most[side]) for side in SIDES),
                show_gain(most),
            ]
            for percentile, most in report["most_users"].items()
        ],
        labels=1,
    )


def step_tables(report: Report) -> Iterator[Table]:
    modelled = report["gpus_modelled"]
    for side in SIDES:
        tiers = ["gpu", "ram", "flash"][: 3 if side == "with_store" else 1] if modelled else ["all"]
        names = {"gpu": "GPU hits", "ram": "RAM hits", "flash": "flash hits", "all": "reused"}
        yield Table(
            SIDE_NAMES[side] + " (modelled GPUs)" * modelled,
            ["users", "first p50", "p99", "tokens/s", *(names[t] for t in tiers), "failed"],
            [
                [
                    _users(step),
                    *(_first_token(figures, percentile) for percentile in PERCENTILES),
                    f"{figures['tokens_per_s']:,.{0 if figures['tokens_per_s'] >= 100 else 1}f}",
                    *(_share(figures["hit_rate"][tier]) for tier in tiers),
                    f"{sum(figures['failures'].values()):,}/{figures['requests']:,}",
                ]
                for step in every_step(report)
                if (figures := step[side])
            ],
        )
    rows = [
        _traffic_row(_users(step), traffic)
        for step in every_step(report)
        if step["with_store"] and (traffic := step["with_store"]["traffic"])
    ]
    if rows:
        headers = ["users", "read/write", "from flash", "average", "peak", "I/Os, peak", "refused"]
        yield Table("The store's traffic, as measured", headers, rows)


def _traffic_row(users: str, traffic: Report) -> list[str]:
    blocks = traffic["outstanding_blocks"]
    return [
        users,
        f"{traffic['read_share']:.0%}/{traffic['write_share']:.0%}",
        _share(ratio(traffic["flash_hits"], traffic["flash_hits"] + traffic["ram_hits"])),
        show_rate(traffic["average_bytes_per_s"]),
        show_rate(traffic["peak_bytes_per_s"]),
        f"{blocks['average']:,.0f}, {blocks['peak']:,}"
        if blocks
        else f"{traffic['peak_queued_reads']:,} queued",
        f"{traffic['refused_blocks'] + traffic['cut_blocks']:,}",
    ]


def warnings(report: Report) -> Iterator[str]:
    """What makes this run's figures less than they seem."""
    if not report["complete"]:
        yield "The ramp was cut short. These are the steps that finished."
    steps = every_step(report)
    run = [(step["users"], side, step[side]) for step in steps for side in SIDES if step[side]]
    if slow := {n: f["generator"] for n, _, f in run if not kept_up(f)}:
        yield (
            f"The load generator's host did not keep up at {_listed(slow)} users: it added up to "
            f"{show_time(max(each['delay_p99_s'] for each in slow.values()))} to a request, with "
            f"its CPUs up to {max(each['host_cpu_share'] for each in slow.values()):.0%} busy. "
            "Those steps do not show the store's limit. "
            + ("Raise --scale, or use" if report["gpus_modelled"] else "Use")
            + " a host with more idle cores."
        )
    traffic = [(users, side, f["traffic"]) for users, side, f in run if f["traffic"]]
    if silent := sorted({users for users, _, each in traffic if each["node_silences"]}):
        yield f"A node did not always answer at {_listed(silent)} users."
    hits = Counter[str]()
    for _, side, each in traffic:
        hits[side] += each["ram_hits"] + each["flash_hits"]
    if hits["without_store"]:
        yield (
            "The store served reads during the steps without it. Unless they were another "
            "client's, the engines ignore kvstore_save: give --baseline-endpoint."
        )
    if traffic and not hits["with_store"]:
        yield "Nothing was read from the store during the steps with it."
    causes = sum((Counter(figures["failures"]) for _, _, figures in run), Counter[str]())
    for cause, count in causes.most_common(4):
        if cause != GAVE_UP:
            yield f"{count:,} requests failed: {cause}"
    if report["problems"]:
        named = (f"{name.replace('_', ' ')}: {n:,}" for name, n in report["problems"].items())
        yield f"The store's clients noted {', '.join(named)}."
    if report["wrong_blocks"]:
        yield f"The store gave wrong bytes for {report['wrong_blocks']:,} blocks."
    if report["left_behind"]:
        yield report["left_behind"]


def notes(report: Report) -> Iterator[str]:
    """How to read any run of this kind."""
    if report["gpus_modelled"]:
        yield (
            "No GPU ran. The side without the store is all model. On the other, what was hit and "
            "how long it took to load are measured."
        )
        if report["scale"] > 1 and report["throwaway"]:
            ram = show_size(report["throwaway"]["ram_bytes"] * report["scale"])
            yield (
                f"Bytes and drive bandwidth are scaled alike, and time is not; the node's RAM "
                f"stands for {ram}. So the run shows "
                "queueing and admission, but not whether a host can copy the full-size traffic."
            )
        elif report["scale"] > 1:
            yield (
                f"Blocks are 1/{report['scale']:,} of full size, but this store's RAM and "
                "bandwidth were not scaled down, which flatters it. --scale 1 is the real test."
            )
    elif report["baseline_endpoints"]:
        yield f"The side without the store ran on {', '.join(report['baseline_endpoints'])}."
    else:
        yield (
            "The side without the store ran on the same engines, with prompts of its own that "
            "kvstore's vLLM connector was told not to save. Other connectors ignore that, and "
            "need --baseline-endpoint."
        )
    for side in SIDES:
        if (most := report["most_users"]["p50"][side])["limit"] == "latency":
            yield f"{SIDE_NAMES[side]}, " + (
                f"the limit lies between {most['users']:,} and {most['missed_at']:,} users."
                if most["users"]
                else "even the first step missed. Start --users lower, or raise --latency."
            )
    if all(most["held"] for side in SIDES if (most := report["most_users"]["p50"][side])["users"]):
        if report["holds"]:
            yield (
                f"Each side's best step was then held for {report['hold_s']:g} s from a fresh "
                "start, and judged on the end of that. A hold that missed moved one step down."
            )
    else:
        yield "The best steps were not held, so a slight overload may have had no time to show."


def every_step(report: Report) -> list[Report]:
    return [*report["steps"], *report["holds"]]


def _users(step: Report) -> str:
    return f"{'held ' * step['hold']}{step['users']:,}"


def _listed(users: Iterable[int]) -> str:
    return ", ".join(map(str, users))


def _first_token(figures: Report, percentile: str) -> str:
    seconds = figures["first_token"][f"{percentile}_s"]
    return "never" if seconds is None else f"{seconds:.2f} s"


def _share(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"
