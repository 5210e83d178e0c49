"""The scenario of Samsung's white paper on KV-cache offloading, and our figures beside its own."""

from collections.abc import Iterator
from dataclasses import replace

from kvstore_cli.load.text import show_gain, show_most
from kvstore_cli.load.users import Workload
from kvstore_cli.output import Report, ratio

USERS = range(20, 281, 20)
GPUS = 8
DRIVES = 10
WRITE_SHARE = 0.08
WORKLOAD = Workload(
    interval_s=20,
    context_tokens=22_888,  # 3 GB
    turn_tokens=round(22_888 * WRITE_SHARE),
    reply_tokens=256,  # not published
    latency_s=1,
    step_s=20,
    settle_s=4,
)
USERS_WITHOUT_STORE = 140
LEVELS_OFF_USERS = 160
COMPARED_USERS = 240


def is_scenario(workload: Workload, gpus: int) -> bool:
    timed_alike = replace(workload, step_s=WORKLOAD.step_s, settle_s=WORKLOAD.settle_s)
    return (timed_alike, gpus) == (WORKLOAD, GPUS)


def compare(report: Report) -> list[Report]:
    """Only the rows that this ramp has the steps for."""
    names = "figure", "paper", "here", "why"
    return [dict(zip(names, row, strict=True)) for row in _rows(report)]


def _rows(report: Report) -> Iterator[tuple[str, str, str, str]]:
    steps, most = report["steps"], report["most_users"]["p50"]
    without = most["without_store"]
    if without["limit"] == "latency":
        yield (
            "users under 1 s, without",
            f"{USERS_WITHOUT_STORE}",
            f"{without['users']}",
            "A check on the model, which was not fitted to this.",
        )
    if steps[-1]["users"] > LEVELS_OFF_USERS:
        replies_per_s = steps[-1]["without_store"]["tokens_per_s"] / WORKLOAD.reply_tokens
        yield (
            "output levels off at, without",
            f"{LEVELS_OFF_USERS} users",
            f"{replies_per_s * WORKLOAD.interval_s:.0f} users",
            "The prefill rate was fitted to this, over a long step.",
        )
    yield (
        "users under 1 s, with",
        f"{COMPARED_USERS} (1.7x)",
        show_most(most["with_store"]) + (f" ({show_gain(most)})" if most["ratio"] else ""),
        "The paper's GPUs were 49% busy at 240 users, so its limit lay in software that this model "
        "lacks. Here only the GPUs, the store and the copy to a GPU can set the limit.",
    )
    light = [step for step in steps if step["users"] <= USERS_WITHOUT_STORE]
    if times_s := [t for step in light if (t := step["with_store"]["first_token"]["p50_s"])]:
        yield (
            "first token up to 140 users, with",
            "about 0.5 s",
            f"at most {max(times_s):.2f} s",
            "The paper's time includes a real engine, and LMCache moving 3 GB through a host. "
            "--gpu-link 7GB/s models a load about that slow.",
        )
    for step in steps:
        if step["users"] == COMPARED_USERS:
            yield from _rows_at_240(step, report["scale"])


def _rows_at_240(step: Report, scale: int) -> Iterator[tuple[str, str, str, str]]:
    ours, traffic = step["with_store"], step["with_store"]["traffic"]
    yield (
        "tokens a second at 240 users",
        "1.5x",
        f"{ratio(ours['tokens_per_s'], step['without_store']['tokens_per_s']):.2f}x",
        "Over a long step it cannot pass 240 / 160, since users ask no faster for being served.",
    )
    if not traffic:
        return
    yield (
        "reads and writes",
        "92% and 8%",
        f"{traffic['read_share']:.0%} and {traffic['write_share']:.0%}",
        "A turn's length was chosen to give this, if every turn hits.",
    )
    average, peak = (scale * traffic[f"{name}_bytes_per_s"] for name in ("average", "peak"))
    yield (
        "bandwidth at 240 users, unscaled",
        "37 GB/s; peaks near 2x",
        f"{average / 1e9:.0f} GB/s; peak {ratio(peak, average):.1f}x",
        "The peak here is the busiest second. The paper's sampling time is not known.",
    )
    if outstanding := traffic["outstanding_blocks"]:
        yield (
            "I/Os outstanding at 240 users",
            "160; up to 800",
            f"{outstanding['average']:.0f}; up to {outstanding['peak']}",
            "Here an I/O is a whole block that a client waits for, and quicker loads overlap less.",
        )
