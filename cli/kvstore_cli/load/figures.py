"""Turns what was noted down into each step's figures, and those into a verdict."""

import math
from collections import Counter

import numpy as np

from kvstore_cli.load.records import Sample, StepRecord, TimedTransfer
from kvstore_cli.output import Report, percentiles, ratio

SIDES = "without_store", "with_store"
PERCENTILES = "p50", "p99"

# A step with a larger share of failed requests misses the target. Otherwise one dead engine among
# several would not move the median.
_MAX_FAILED = 0.01
# Beyond these, the load generator itself may have been the limit.
_MAX_DELAY = 0.1  # the delay that it added, as a share of the latency target
_MAX_CPU = 0.9  # its host's busy share


def step_figures(record: StepRecord, latency_s: float) -> Report:
    samples = record.log.samples
    first_token = _times([sample.first_token_s for sample in samples])
    failures = Counter(sample.failure for sample in samples if sample.failure)
    answered = failures.total() <= _MAX_FAILED * len(samples)
    snapshots = record.snapshots
    gained = snapshots[-1].counters - snapshots[0].counters if snapshots else Counter[str]()
    return {
        "requests": len(samples),
        "failures": dict(failures),
        "first_token": first_token,
        "met": {
            percentile: answered and (first_token[percentile + "_s"] or math.inf) < latency_s
            for percentile in PERCENTILES
        },
        "tokens_per_s": record.tokens_per_s,
        "hit_rate": _hit_rates(samples, gained),
        "load": _times([sample.load_s for sample in samples if sample.load_s]),
        "traffic": _traffic(record, gained) if record.log.transfers else None,
        "wrong_blocks": record.log.wrong_blocks,
        "generator": _generator(samples, gained, latency_s) if snapshots else None,
    }


def most_users(steps: list[Report], side: str, percentile: str) -> Report:
    """The users in the last step before the first miss.

    Unless `limit` is "latency", that is only a floor: no step missed, or the generator fell behind.
    """
    run = [step for step in steps if step[side]]
    misses = [step for step in run if not step[side]["met"][percentile]]
    miss = min(misses, key=lambda step: step["users"], default=None)
    met = [step for step in run if not miss or step["users"] < miss["users"]]
    users = max((step["users"] for step in met), default=0)
    limit = "not reached"
    if miss:
        limit = "latency" if kept_up(miss[side]) else "load generator"
    held = any(step["hold"] and step["users"] >= users for step in met)
    return {"users": users, "limit": limit, "held": held, "missed_at": miss and miss["users"]}


def kept_up(figures: Report) -> bool:
    return not figures["generator"] or bool(figures["generator"]["kept_up"])


def verdict(steps: list[Report]) -> Report:
    result = {}
    for percentile in PERCENTILES:
        without, ours = (most_users(steps, side, percentile) for side in SIDES)
        known = without["users"] and without["limit"] == "latency"
        gain = ours["users"] / without["users"] if known else None
        result[percentile] = {"without_store": without, "with_store": ours, "ratio": gain}
    return result


def _times(times_s: list[float]) -> Report:
    """A percentile is None where it falls on a request that got no answer."""
    return {name: None if t == math.inf else t for name, t in percentiles(times_s).items()}


def _hit_rates(samples: list[Sample], gained: Counter[str]) -> Report:
    """Shares of the answered prompts' tokens. The nodes' counters split the store's by tier."""
    rates: Report = dict.fromkeys(("all", "gpu", "store", "ram", "flash"))
    answered = [sample for sample in samples if not sample.failure]
    tokens = sum(sample.prompt_tokens for sample in answered)
    if answered and all(sample.reused_tokens is not None for sample in answered):
        rates["all"] = sum(sample.reused_tokens or 0 for sample in answered) / tokens
    if answered and all(sample.gpu_hit_tokens is not None for sample in answered):
        rates["gpu"] = sum(sample.gpu_hit_tokens or 0 for sample in answered) / tokens
        rates["store"] = rates["all"] - rates["gpu"]
        if (blocks := gained["ram_hits"] + gained["flash_hits"]) or not rates["store"]:
            for tier in "ram", "flash":
                rates[tier] = rates["store"] * ratio(gained[f"{tier}_hits"], blocks)
    return rates


def _traffic(record: StepRecord, gained: Counter[str]) -> Report:
    transfers, seconds = record.log.transfers, record.end - record.start
    edges = np.linspace(record.start, record.end, max(round(seconds), 1) + 1)
    read, written = np.zeros((2, len(edges) - 1))
    for each in transfers:
        shares = np.diff(np.interp(edges, (each.start, each.end), (0, 1)))
        read += shares * each.read_bytes
        written += shares * each.written_bytes
    moved = float(read.sum() + written.sum())
    return {
        "read_share": ratio(float(read.sum()), moved),
        "write_share": ratio(float(written.sum()), moved),
        "average_bytes_per_s": moved / seconds,
        "peak_bytes_per_s": float(((read + written) / np.diff(edges)).max()),
        "outstanding_blocks": _outstanding(transfers, record),
        "peak_queued_reads": max(
            (snapshot.queued_reads for snapshot in record.snapshots), default=0
        ),
        **{name: gained[name] for name in ("ram_hits", "flash_hits", "drive_read_bytes")},
        **{name: gained[name] for name in ("refused_blocks", "cut_blocks", "node_silences")},
    }


def _outstanding(transfers: list[TimedTransfer], record: StepRecord) -> Report | None:
    """How many blocks are in transit. Each counts for as long as the call that moves it."""
    changes = sorted(
        change
        for each in transfers
        if each.blocks
        for change in (
            (max(each.start, record.start), each.blocks),
            (min(each.end, record.end), -each.blocks),
        )
    )
    if not changes:
        return None
    times, counts = np.array(changes).T
    levels = counts.cumsum()
    average = float(levels[:-1] @ np.diff(times)) / (record.end - record.start)
    return {"average": average, "peak": int(levels.max())}


def _generator(samples: list[Sample], gained: Counter[str], latency_s: float) -> Report:
    delay_s = percentiles([sample.delay_s for sample in samples])["p99_s"] or 0.0
    cpu = ratio(gained["cpu_busy_ms"], gained["cpu_busy_ms"] + gained["cpu_idle_ms"])
    # Real engines may rightly fill this host's CPUs. Under modelled ones, only the test does.
    starved = cpu > _MAX_CPU and any(sample.load_s for sample in samples)
    return {
        "delay_p99_s": delay_s,
        "host_cpu_share": cpu,
        "kept_up": delay_s <= _MAX_DELAY * latency_s and not starved,
    }
