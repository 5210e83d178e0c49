"""Checks and times the store on one GPU. Exits with status 1 if a check fails."""

import argparse
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.gpu import copies, engines
from benchmarks.gpu.report import Report
from benchmarks.gpu.workload import ON_A_CPU, ON_A_GPU, Workload
from kvstore_cli.errors import PlanError

LOGS = Path("build/bench-gpu")


def measure(workload: Workload, logs: Path) -> Report:
    # In a process of its own, so that the GPU is empty again for the engines.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        copied = process.submit(copies.measure, workload).result()
    return Report(
        workload,
        copied,
        engines.alone(workload, logs),
        engines.with_store(workload, logs),
        {
            name: engines.with_offloading(workload, config, logs / f"offloading-{name}.log")
            for name, config in engines.offloading_configs(workload).items()
        },
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--model", help="a name on the Hugging Face hub, or a folder")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device")
    workload = ON_A_GPU if options.device == "cuda" else ON_A_CPU
    workload = replace(workload, model=options.model or workload.model)
    try:
        if not workload.has_full_attention:
            parser.error("the model must have full attention in every layer")
    except PlanError as error:
        parser.error(str(error))

    # The clients are to have default settings, and not the token of the user's own store.
    for name in [name for name in os.environ if name.startswith("KVSTORE_")]:
        del os.environ[name]
    LOGS.mkdir(parents=True, exist_ok=True)
    report = measure(workload, LOGS)
    report.show()
    sys.exit(0 if all(report.checks().values()) else 1)


if __name__ == "__main__":
    main()
