"""The figures beside their targets, and the checks without which they mean nothing."""

from dataclasses import dataclass
from statistics import median

import numpy as np

from benchmarks.gpu.copies import Copies
from benchmarks.gpu.engines import Alone, WithStore
from benchmarks.gpu.traffic import WARM_UP_ARRIVALS, Restore
from benchmarks.gpu.workload import Workload
from benchmarks.report import print_table, verdict
from kvstore.units import show_size

RATE_TARGET = 0.8  # of a pinned copy's
GAP_TARGET = 0.03  # by which saves may lengthen the 99th percentile


@dataclass(frozen=True)
class Report:
    workload: Workload
    copies: Copies
    alone: Alone
    store: WithStore
    offloading: dict[str, list[Restore] | str]

    def checks(self) -> dict[str, bool]:
        workload, store = self.workload, self.store
        arrived_tokens = (WARM_UP_ARRIVALS + workload.arrivals) * workload.arrival_tokens
        return {
            "`get_into` gave the bytes that were put": self.copies.same_bytes,
            "the node sent the whole prompt for every restore": self._loaded(store.restores),
            "every restore gave the text that the engine's own cache gives": all(
                restore.same_text for restore in store.restores
            ),
            "that text depends on the restored part of the prompt": any(
                answer != store.answers[0] for answer in store.answers
            ),
            "the node stored every prompt that arrived": (
                store.saved_bytes >= arrived_tokens * workload.cache.bytes_per_token
            ),
        }

    def show(self) -> None:
        workload = self.workload
        print(
            f"\n{workload.model} in {workload.dtype} on {self.copies.device_name}. A prompt has"
            f" {workload.prompt_tokens:,} tokens and {show_size(workload.prompt_bytes)} of cache."
            f"\nThe first one goes on: {workload.tokenizer.decode(self.store.answers[0])!r}\n"
        )
        print_table(["check", "passed"], [[k, verdict(v)] for k, v in self.checks().items()])
        self._show_rates()
        self._show_first_tokens()
        self._show_gaps()

    def _show_rates(self) -> None:
        def row(name: str, rate: float, plain: float) -> list[str]:
            return [name, f"{rate / 1e9:.2f}", f"{plain / 1e9:.2f}", f"{rate / plain:.2f}"]

        def restore_row(name: str, rate: float, valid: bool) -> list[str]:
            plain = copies.plain_to_device
            if not valid:
                return [name, "a check failed", "", "", ""]
            return [*row(name, rate, plain), self._verdict(rate / plain >= RATE_TARGET)]

        copies, store = self.copies, self.store
        print_table(
            ["copy", "GB/s", "pinned copy, GB/s", "ratio", f"at least {RATE_TARGET}"],
            [
                restore_row("`get_into` a paged cache", copies.get_into, copies.same_bytes),
                restore_row("the engine's loads", store.load_rate, self._loaded(store.restores)),
                [*row("`put` from a paged cache", copies.put, copies.plain_from_device), ""],
            ],
        )

    def _show_first_tokens(self) -> None:
        offloading = {name: self._first_token(result) for name, result in self.offloading.items()}
        best = min((s for s in offloading.values() if not isinstance(s, str)), default=None)

        def row(name: str, seconds: float | str) -> list[str]:
            if isinstance(seconds, str):
                return [name, seconds, ""]
            return [name, f"{seconds * 1e3:,.1f} ms", f"{seconds / best:.2f}" if best else ""]

        print_table(
            ["prompt", "first token", "against the quicker offloading"],
            [
                row("computed", self.alone.computed_s),
                row("in the engine's own cache", self.alone.from_own_cache_s),
                row("from kvstore", self._first_token(self.store.restores)),
                *(row(f"from vLLM's CPU offloading, {k}", v) for k, v in offloading.items()),
            ],
        )

    def _show_gaps(self) -> None:
        rows = []
        for name, kind in ("all", "all"), ("just after a prefill", "after_prefill"):
            without, again, saving = (
                np.percentile(getattr(gaps, kind), 99)
                for gaps in (self.alone.gaps, self.alone.gaps_again, self.store.gaps)
            )
            change = saving / without - 1
            rows.append(
                [
                    f"{name} ({len(getattr(self.store.gaps, kind))})",
                    *(f"{seconds * 1e3:.2f} ms" for seconds in (without, saving)),
                    f"{change:+.1%}",
                    self._verdict(change <= GAP_TARGET),
                    f"{again / without - 1:+.1%}",
                ]
            )
        header = "gaps between tokens", "p99 without the store", "p99 while saving", "change"
        print_table([*header, f"at most {GAP_TARGET:+.0%}", "change in a repeat without"], rows)

    def _first_token(self, restores: list[Restore] | str) -> float | str:
        """The median in seconds, or else why there is none."""
        if isinstance(restores, str):
            return restores
        if not self._loaded(restores):
            asked = len(restores) * self.workload.prompt_bytes
            return f"loaded {sum(r.loaded_bytes for r in restores) / asked:.0%} of the bytes"
        if not all(restore.same_text for restore in restores):
            return "gave another text"
        return median(restore.first_token_s for restore in restores)

    def _loaded(self, restores: list[Restore]) -> bool:
        return all(restore.loaded_bytes == self.workload.prompt_bytes for restore in restores)

    def _verdict(self, met: bool) -> str:
        if self.workload.device == "cpu":
            return "not a GPU"
        return verdict(met) if all(self.checks().values()) else "a check failed"
