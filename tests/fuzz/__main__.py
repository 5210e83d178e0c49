"""`python -m tests.fuzz TARGET [libFuzzer's flags] [CORPUS or INPUT...]`; see `make fuzz`."""

import importlib
import logging
import sys

import atheris

with atheris.instrument_imports(
    include=["kvstore", "kvstore_cli", "kvstore_client", "kvstore_server", "tests"]
):
    target = importlib.import_module(f"tests.fuzz.{sys.argv.pop(1)}")

logging.disable(logging.ERROR)
atheris.Setup(sys.argv, target.run)
atheris.Fuzz()
