"""Fits the modelled GPU's prefill rate to the white paper's figures without offload.

No store takes part, so nothing that the store does can reach the fit.
"""

from dataclasses import replace

from benchmarks.report import print_table
from kvstore_cli.load import paper
from kvstore_cli.load.figures import step_figures
from kvstore_cli.load.gpu import GpuModel
from kvstore_cli.load.modelled import WithoutStore

MEMORY_BYTES_PER_S = 3.9e12  # an H100 NVL's
LONG_STEP = replace(paper.WORKLOAD, step_s=1000, settle_s=200)


def held(model, users, workload=LONG_STEP):
    (window,) = WithoutStore(workload, model, paper.GPUS).steps([users])
    return step_figures(window, workload.latency_s)


def levels_off_at(model, workload=LONG_STEP):
    """The users whose replies an overloaded server puts out."""
    tokens_per_s = held(model, paper.COMPARED_USERS, workload)["tokens_per_s"]
    return tokens_per_s / workload.reply_tokens * workload.interval_s


def fit(model, workload=LONG_STEP):
    low, high = 10_000.0, 200_000.0
    while high - low > 50:
        model = replace(model, prefill_tokens_per_s=(low + high) / 2)
        if levels_off_at(model, workload) < paper.LEVELS_OFF_USERS:
            low = model.prefill_tokens_per_s
        else:
            high = model.prefill_tokens_per_s
    return replace(model, prefill_tokens_per_s=round(high, -2))


def ceiling(model, workload):
    """The users that the GPUs could serve, in full batches, if every history loaded at once."""
    context = workload.context_tokens
    batch = model.memory_bytes // (model.token_bytes * context)
    decode_s = workload.reply_tokens * model.decode_s(batch * context) / batch
    prefill_s = model.prefill_s(context - workload.turn_tokens, context)
    return paper.GPUS * workload.interval_s / (prefill_s + decode_s)


def main() -> None:
    rows = []
    for share, reply in (0.7, 256), (0.6, 256), (0.8, 256), (0.7, 128), (0.7, 384):
        workload = replace(LONG_STEP, reply_tokens=reply)
        model = fit(GpuModel(decode_bytes_per_s=share * MEMORY_BYTES_PER_S), workload)
        times_s = (held(model, users, workload)["first_token"]["p50_s"] for users in (140, 160))
        rows.append(
            [
                f"{share}",
                f"{reply}",
                f"{model.prefill_tokens_per_s:,.0f}",
                *(f"{seconds:.2f} s" for seconds in times_s),
                f"{ceiling(model, workload):.0f}",
            ]
        )
    header = "share of memory bandwidth", "reply tokens", "fitted prefill, tokens/s"
    print_table([*header, "first token at 140 users", "at 160", "most users with any store"], rows)


if __name__ == "__main__":
    main()
