import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from typer.testing import CliRunner

from kvstore_cli.main import build_app


class Command:
    """Runs the installed `kvstore`, and can tell what it left behind."""

    def __init__(self, scratch):
        self.scratch = scratch
        self.started = []
        self.environment = {k: v for k, v in os.environ.items() if not k.startswith("KVSTORE_")}
        self.environment |= {"KVSTORE_SCRATCH": str(scratch), "COLUMNS": "80"}

    def start(self, *arguments, **environment):
        process = subprocess.Popen(
            [Path(sys.executable).with_name("kvstore"), *map(str, arguments)],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=self.environment | environment,
            start_new_session=True,
        )
        self.started.append(process)
        return process

    def run(self, *arguments, **environment):
        process = self.start(*arguments, **environment)
        out, err = process.communicate()
        return subprocess.CompletedProcess(arguments, process.returncode, out, err)

    def report(self, *arguments, **environment):
        result = self.run(*arguments, "--json", **environment)
        assert (result.returncode, result.stderr) == (0, "")
        return json.loads(result.stdout)

    def refusal(self, *arguments):
        result = self.run(*arguments)
        assert result.returncode and not result.stdout
        (line,) = result.stderr.splitlines()
        return line

    def leftovers(self):
        sessions = {process.pid for process in self.started}
        processes = [pid for pid in psutil.pids() if _session(pid) in sessions]
        return processes + list(self.scratch.iterdir())


def _session(pid):
    try:
        return os.getsid(pid)
    except ProcessLookupError:
        return None


@pytest.fixture
def kvstore(tmp_path):
    (tmp_path / "scratch").mkdir()
    command = Command(tmp_path / "scratch")
    yield command
    for process in command.started:
        process.terminate()
        process.wait()


@pytest.fixture
def invoke(monkeypatch):
    """Runs a command in this process, which is quicker, and lets a test put a fault in."""
    monkeypatch.delenv("KVSTORE_TARGET", raising=False)
    return lambda *arguments: CliRunner().invoke(
        build_app(), list(map(str, arguments)), env={"COLUMNS": "80"}
    )


@pytest.fixture
def write_trace(tmp_path):
    def write(prompts):
        path = tmp_path / "trace.jsonl"
        path.write_text("".join(json.dumps({"hash_ids": ids}) + "\n" for ids in prompts))
        return path

    return write
