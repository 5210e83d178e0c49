"""Systems that cannot run a node. Each is Linux in disguise."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.cli.plan.configs import LLAMA_8B

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
ROUND_TRIP = """
from kvstore import Namespace
from kvstore_client import Client

keys = Namespace("m", "uint8", 1).keys([1, 2])
with Client(sys.argv[1]) as store:
    store.put(keys, [b"a", b"b"])
    print(store.get(keys), *{node["lane"] for node in store.stats().values()})
Client(sys.argv[1], lane="tcp")
"""


def run_on(system, code, *arguments):
    disguise = Path(__file__).with_name("disguise.py")
    command = [sys.executable, disguise, system, code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def command_on(system, name, *arguments):
    module, function = PROJECT["scripts"][name].split(":")
    return run_on(system, f"from {module} import {function}; {function}()", *arguments)


@pytest.mark.parametrize(
    ("system", "command"),
    [
        *((system, "kvstore-server") for system in ("macOS", "Windows", "memfd", "eventfd")),
        ("Windows", "kvstore demo"),
        ("memfd", "kvstore bench"),
        ("macOS", "kvstore doctor"),
    ],
)
def test_what_needs_a_node_says_so_in_one_line(system, command):
    result = command_on(system, *command.split())
    (line,) = result.stderr.splitlines()
    assert result.returncode and "a node needs" in line and system in line


@pytest.mark.parametrize(("system", "nodes"), [("macOS", 1), ("Windows", 2)])
def test_the_client_works_over_grpc(system, nodes, start_node):
    result = run_on(system, ROUND_TRIP, ",".join(start_node().address for _ in range(nodes)))
    assert result.stdout == "[b'a', b'b'] grpc\n", result.stderr
    assert "ValueError: the tcp lane needs Linux" in result.stderr


def test_help_and_plan_work(tmp_path):
    assert "secrets" in command_on("Windows", "kvstore", "--help").stdout
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    flags = "--model", tmp_path, "--users=240", "--context=22888", "--json"
    result = command_on("Windows", "kvstore", "plan", *flags)
    assert json.loads(result.stdout)["kv_bytes_per_token"] == 131_072


def test_the_simulator_works_though_it_runs_the_policies_of_a_node(tmp_path):
    (trace := tmp_path / "trace.jsonl").write_text('{"hash_ids": [1, 2]}\n' * 2)
    result = command_on("Windows", "kvstore", "replay", trace, "--simulate", "--json")
    assert (result.returncode, result.stderr) == (0, "")


def test_status_works_and_bench_says_why_not(start_node):
    target = f"--target={start_node().address}"
    assert "lane grpc" in command_on("Windows", "kvstore", "status", target).stdout
    (line,) = command_on("Windows", "kvstore", "bench", target, "--sizes=512").stderr.splitlines()
    assert "do not run on Windows" in line


def test_windows_is_not_asked_for_uvloop():
    (uvloop,) = (r for r in map(Requirement, PROJECT["dependencies"]) if r.name == "uvloop")
    assert uvloop.marker.evaluate() and not uvloop.marker.evaluate({"sys_platform": "win32"})
