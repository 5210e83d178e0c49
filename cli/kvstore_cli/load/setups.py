"""Sets up the two sides of a ramp, describes them in the report, and takes them down."""

import contextlib
import secrets
import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from time import sleep
from typing import Any

from kvstore import AccessError
from kvstore_cli import store
from kvstore_cli.erasure import erase
from kvstore_cli.errors import CommandError
from kvstore_cli.load import modelled, paper
from kvstore_cli.load.gpu import GpuModel
from kvstore_cli.load.ramp import OpenSide, Progress, Side
from kvstore_cli.load.users import Workload
from kvstore_cli.output import Report
from kvstore_cli.signals import guarded

_MIN_TIER_BYTES = 16 << 20
_CLEARS, _SAVE_S = 10, 1.0
_NOT_FOUND = (
    "No block in the store had this run's salt. The engines use another store or tenant, or hide "
    "the salt from it, so their blocks stay until they are evicted."
)


@dataclass(frozen=True)
class ModelledGpus:
    model: GpuModel
    gpus: int
    scale: int
    target: str | None
    ram_bytes: int
    drives: int
    drive_bytes: int
    drive_bytes_per_s: int
    scratch: Path

    @contextlib.contextmanager
    def running(self, workload: Workload, report: Report, progress: Progress) -> Iterator[OpenSide]:
        ram_bytes, drive_bytes = (
            max(size // self.scale, _MIN_TIER_BYTES) for size in (self.ram_bytes, self.drive_bytes)
        )
        rate = max(self.drive_bytes_per_s // self.scale, 1)
        limit = f"--drive-limit={rate}"
        node = store.Throwaway(ram_bytes, self.drives, drive_bytes, self.scratch, flags=(limit,))
        throwaway = {
            "ram_bytes": ram_bytes,
            "drives": self.drives,
            "drive_bytes": drive_bytes,
            "drive_bytes_per_s": rate,
        }
        report |= {
            "gpus_modelled": True,
            "gpus": self.gpus,
            "gpu_model": asdict(self.model),
            "scale": self.scale,
            "block_bytes": modelled.block_bytes(self.model, self.scale),
            "target": self.target,
            "throwaway": throwaway if self.target is None else None,
            "paper_scenario": paper.is_scenario(workload, self.gpus),
        }

        def on_left_behind(salt: str) -> None:
            if self.target is not None:
                _note_left_behind(self.target, salt, report)

        @contextlib.contextmanager
        def open_side(name: str, workload: Workload) -> Iterator[Side]:
            if name == "without_store":
                yield modelled.WithoutStore(workload, self.model, self.gpus)
                return
            with (
                store.open_store(self.target, node) as address,
                modelled.with_store(
                    address, workload, self.model, self.gpus, self.scale, progress, on_left_behind
                ) as side,
            ):
                yield side
                report["problems"] = dict(side.problems() + Counter(report["problems"]))

        yield open_side


@dataclass(frozen=True)
class RealEngines:
    """With no engines of its own, the baseline asks the same ones not to save its blocks.

    The store then never has them, while the engines' own caches work as usual.
    """

    urls: list[str]
    baseline_urls: list[str]
    model: str | None
    target: str | None

    @contextlib.contextmanager
    def running(self, workload: Workload, report: Report, progress: Progress) -> Iterator[OpenSide]:
        from kvstore_cli.load import real  # late, since aiohttp is slow to import

        model = real.choose_model(self.urls + self.baseline_urls, self.model, workload)
        salt = f"load-{secrets.token_hex(8)}"
        report |= {
            "gpus_modelled": False,
            "endpoints": self.urls,
            "baseline_endpoints": self.baseline_urls,
            "model": model,
            "salt": salt,
            "target": self.target,
        }

        def open_side(name: str, workload: Workload) -> contextlib.AbstractContextManager[Side]:
            urls, fields = self.urls, dict[str, Any](model=model, cache_salt=salt)
            if name == "without_store" and self.baseline_urls:
                urls = self.baseline_urls
            elif name == "without_store":
                fields["kv_transfer_params"] = {"kvstore_save": False}

            def show(doing: str, done: int, total: int) -> None:
                progress(f"{doing}, {name.replace('_', ' the ')}", done, total)

            return real.open_side(urls, fields, workload, client, show)

        with guarded(contextlib.ExitStack()) as stack:
            client = None
            if self.target is not None:
                store.live_stats(client := stack.enter_context(store.connect(self.target)))
                stack.callback(_clear, self.target, salt, report)
            _note_left_behind(self.target, salt, report)
            yield open_side


def _note_left_behind(target: str | None, salt: str, report: Report) -> None:
    command = shlex.join(["kvstore", "clear", "--salt", salt, "--target", target or "THE_STORE"])
    report["left_behind"] = f"To remove the run's blocks, with any admin token: {command}"


def _clear(target: str, salt: str, report: Report) -> None:
    """Clears the run's blocks until a clear finds none, since engines may still be saving.

    If that cannot be done, the report keeps its note on how to remove them.
    """
    report["removed_blocks"] = 0
    with contextlib.suppress(AccessError, CommandError):
        for number in range(_CLEARS):
            sleep(_SAVE_S * bool(number))
            cleared = erase(target, salts=[salt], wait_s=0)
            report["removed_blocks"] += cleared["blocks"]
            if cleared["unreachable"]:
                return
            if number and not cleared["blocks"]:
                found = report["removed_blocks"] or not report["steps"]
                report["left_behind"] = None if found else _NOT_FOUND
                return
