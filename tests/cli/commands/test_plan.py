import http.server
import json
import random
import re
import shlex
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
from pytest import approx

from kvstore import system
from kvstore_cli.plan import node
from kvstore_client.local import LocalNode
from kvstore_server.host import numa
from kvstore_server.security import tenants
from kvstore_server.settings import Settings
from kvstore_server.sharding import layout
from tests.cli.plan import configs

# 3 GB for each of 240 users
PAPER = "--users", 240, "--context", 22_888, "--interval", 20, "--drive-bandwidth", "14.5GB/s"


@pytest.fixture
def model(tmp_path):
    def write(config=configs.LLAMA_8B):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return "--model", tmp_path

    return write


@pytest.fixture
def plan(invoke, model):
    def run(*flags, config=configs.LLAMA_8B):
        result = invoke("plan", *model(config), *PAPER, *flags, "--json")
        assert result.exit_code == 0, (result.output, result.exception)
        return json.loads(result.stdout)

    return run


def test_the_white_papers_figures_follow_from_its_inputs(plan):
    r = plan("--gpus", 8)
    assert r["kv_bytes_per_token"] == 131_072
    assert r["capacity_bytes"] == approx(720e9, rel=0.001)
    assert r["average_bytes_per_s"] == approx(37e9, rel=0.03)
    assert r["provisioned_bytes_per_s"] == approx(74e9, rel=0.03)
    assert r["write_bytes_per_s"] / r["average_bytes_per_s"] == approx(0.08, rel=0.01)
    assert (r["drives"], r["drives_set_by"]) == (5, "drive bandwidth")
    assert r["with_offload"]["most_users"] >= 240 > r["without_offload"]["most_users"]


def test_the_codec_shrinks_the_store_and_leaves_the_gpus_as_they_are(plan, invoke, model):
    plain, coded = plan(), plan("--codec=lossless")
    for name in "capacity_bytes", "read_bytes_per_s", "write_bytes_per_s":
        assert coded[name] == approx(plain[name] / 1.45)
    assert coded["drives"] < plain["drives"]
    assert coded["gpu"] == plain["gpu"]
    assert plain["codec_cores"] == 0 < coded["codec_cores"]
    assert plan("--codec=lossless", "--kv-dtype=fp8")["compression"] < 1.2
    assert "1.45x" in invoke("plan", *model(), *PAPER, "--codec=lossless").stdout


def test_the_published_rules_for_a_server(plan):
    r = plan("--gpu-bandwidth=1790GB/s", "--gpu-memory=96GB", config=configs.LLAMA_70B_AWQ)
    assert r["gpu"]["weight_bytes"] == approx(40e9, rel=0.01)
    assert int(r["decode_tokens_per_s"]) == 31
    assert r["gpu"]["conversations"] == (96 - 40 - 4) // 7.5
    assert plan("--gpus=1", "--gpu-memory=80GB")["system_ram_bytes"] == 128 << 30


def test_in_the_small_rack_the_network_is_the_limit(plan):
    rack = "--gpu=RTX-4090", "--gpus=4", "--drive-bandwidth=4589MB/s", "--drive-size=2TB"
    load = "--users=16", "--context=16000", "--interval=60", "--new-tokens=100"
    r = plan(*rack, *load, "--link-speed=25Gbit/s", config=configs.LLAMA_70B_AWQ)
    assert (r["gpu"]["tensor_parallel"], r["drives"], r["limit"]) == (4, 1, "links")


@pytest.mark.parametrize(
    ("flags", "cause", "drives"),
    [
        (["--busy-hours=24"], "drive endurance", 11),
        (["--interval=3600", "--drive-size=100GB", "--drive-dwpd=10"], "drive capacity", 8),
        (["--headroom=4"], "drive bandwidth", 10),
    ],
)
def test_the_largest_demand_sets_the_drives(plan, flags, cause, drives):
    r = plan(*flags)
    assert (r["drives_set_by"], r["drives"]) == (cause, drives)
    assert r["drive_life_years"] >= 3
    assert all(resource["most_users"] >= 240 for resource in r["resources"].values())


def test_what_multiplies_the_bytes(plan):
    plain, twice = plan(), plan("--replicas=2")
    capacity = plain["capacity_bytes"]
    assert plan("--kv-dtype=fp8")["capacity_bytes"] == capacity / 2
    assert plan("--tensor-parallel=8")["capacity_bytes"] == capacity
    assert plan("--tensor-parallel=16")["capacity_bytes"] == 2 * capacity == twice["capacity_bytes"]
    assert twice["read_bytes_per_s"] == plain["read_bytes_per_s"]
    assert twice["write_bytes_per_s"] == 2 * plain["write_bytes_per_s"]


def test_a_latent_cache_is_on_every_gpu_but_stored_once(plan):
    r = plan("--gpu=h200", config=configs.DEEPSEEK_V3)
    assert r["gpu"]["tensor_parallel"] == 8
    assert r["gpu"]["conversation_bytes"] == r["conversation_bytes"] == 22_888 * 70_272
    assert r["nodes"] * r["node_bytes_per_s"] >= 2 * 8 * r["read_bytes_per_s"]
    # Seven of its eight loads come from RAM.
    shard_rate = r["node_limits"]["shards"] / r["shards_per_node"]
    flash, ram = node.SHARD_FLASH_BYTES_PER_S, node.SHARD_RAM_BYTES_PER_S
    assert (flash + ram) / 2 < shard_rate < ram


@pytest.mark.parametrize(
    ("flags", "limit"),
    [
        (["--node-cores=7", "--no-tls", "--drive-bandwidth=100GB/s"], "shards"),
        (["--node-cores=1"], "cores"),
        (["--drive-bandwidth=1GB/s"], "drives"),
        (["--users=2", "--link-speed=10Gbit/s"], "links"),
    ],
)
def test_a_node_moves_what_its_slowest_part_allows(plan, invoke, model, flags, limit):
    r = plan(*flags)
    assert (r["node_limit"], r["node_bytes_per_s"]) == (limit, min(r["node_limits"].values()))
    text = invoke("plan", *model(), *PAPER, *flags).stdout
    assert f"set by its {limit}" in " ".join(text.split())


def test_tls_takes_cores(plan):
    sealed, plain = plan("--node-cores=1"), plan("--node-cores=1", "--no-tls")
    assert sealed["node_limits"]["cores"] == approx(1e9 / node.TLS_CORE_S_PER_GB)
    assert plain["node_limits"]["cores"] == approx(1e9 / node.PLAIN_CORE_S_PER_GB)
    assert sealed["nodes"] > plain["nodes"]
    assert "--tls-cert" in sealed["command"] and "--tls-cert" not in plain["command"]


def test_a_measured_bandwidth_replaces_the_model(plan):
    r = plan("--node-bandwidth=25GB/s", "--node-cores=1")
    assert (r["nodes"], r["drives_to_buy"], r["node_limit"]) == (3, 6, "--node-bandwidth")
    assert r["inputs"]["store"]["node_bytes_per_s"] == r["node_bytes_per_s"] == 25e9


@pytest.mark.parametrize("seed", range(20))
def test_the_nodes_carry_the_load_with_the_shards_that_they_would_pick(plan, monkeypatch, seed):
    pick = random.Random(seed).choice
    cores, config = pick([1, 4, 8, 20, 64]), pick([configs.LLAMA_8B, configs.DEEPSEEK_V3])
    load = f"--users={pick([1, 30, 240, 5000])}", f"--interval={pick([5, 20, 3600])}"
    parts = f"--drive-size={pick(['100GB', '15TB'])}", f"--replicas={pick([1, 2])}"
    r = plan("--gpu=h200", f"--node-cores={cores}", *load, *parts, config=config)
    assert all(resource["load"] <= 1 + 1e-6 for resource in r["resources"].values())
    assert r["drives_per_node"] <= 12
    assert f" --shards {r['shards_per_node']} " in r["command"]

    monkeypatch.setattr(system, "usable_cores", lambda: cores)
    monkeypatch.setattr(numa, "nodes", list)
    drives = re.findall(r"--drive (\S+)", r["command"])
    settings = Settings(ram=r["ram_bytes_per_node"], drive=drives)
    assert len(layout.divide(settings, tenants.divide(settings, None))) == r["shards_per_node"]


def test_the_store_pays_from_the_break_even_on(plan):
    free = "--gpus=8", "--node-price=0", "--node-watts=0", "--drive-bandwidth=100GB/s"
    free += "--drive-dwpd=10", "--drive-price=50000", "--node-bandwidth=100GB/s"  # always one drive
    even = plan(*free)["break_even_users"]
    for users, pays in (even - 1, False), (even, True):
        r = plan(*free, "--users", users)
        costs = [r[case]["cost_per_million_tokens"] for case in ("with_offload", "without_offload")]
        assert (costs[0] < costs[1]) == pays
    assert plan("--drive-price=1000000")["break_even_users"] is None


def test_a_model_that_does_not_fit_still_gets_its_store(plan, invoke, model):
    flags = "--gpu=l40s", "--tensor-parallel=1"
    r = plan(*flags, config=configs.LLAMA_70B)
    assert (r["gpu"]["fits"], r["with_offload"]) == (False, None)
    assert r["capacity_bytes"] == 240 * 22_888 * 327_680
    assert "do not fit" in invoke("plan", *model(configs.LLAMA_70B), *PAPER, *flags).stdout


@pytest.mark.parametrize(
    ("flag", "named"),
    [
        ("--interval=nan", "--interval"),
        ("--users=0", "--users"),
        ("--drive-bandwidth=14.5", "--drive-bandwidth"),
        ("--new-tokens=99999", "--new-tokens"),
        ("--gpu=h900", "--gpu"),
        ("--tensor-parallel=3", "--tensor-parallel"),
    ],
)
def test_bad_flags_are_named(invoke, model, flag, named):
    result = invoke("plan", *model(), *PAPER, flag)
    assert result.exit_code and named in f"{result.stderr}{result.exception}"


@pytest.mark.parametrize(
    ("more", "shards"),
    [
        ([], 0),
        (
            [
                "--interval=0.01",
                "--users=4",
                "--no-tls",
                "--drive-dwpd=1e9",
                "--drive-bandwidth=3GB/s",
            ],
            4,
        ),
    ],
)
def test_the_printed_commands_start_a_node(kvstore, model, tmp_path, more, shards):
    places = "--mount", tmp_path / "it's $HOME [b]", "--secrets", tmp_path / "a b"
    small = "--users=2", "--context=100", "--drive-size=16MB", "--drive-dwpd=1000"
    text = kvstore.run("plan", *model(), *small, *places, *more).stdout
    make_secrets, start = text.splitlines()[-2:]
    path = {"PATH": str(Path(sys.executable).parent)}
    subprocess.run(make_secrets, shell=True, check=True, env=path, capture_output=True)
    program, *flags = shlex.split(start)
    assert program == "kvstore-server"
    with LocalNode(*flags, "--listen=127.0.0.1:0", "--tcp-port=0", "--ram=16MiB") as started:
        assert len(psutil.Process(started.process.pid).children()) == shards
        assert (tmp_path / "it's $HOME [b]0/kvstore/kvstore.data").exists()


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        name = self.path.split("/")[2]
        self.body = json.dumps(configs.LLAMA_8B).encode()
        self.send_response({"open": 200, "GatedRepo": 401}.get(name, 404))
        for header in {"X-Error-Code": name, "X-Repo-Commit": "0" * 40, "ETag": "1"}.items():
            self.send_header(*header)
        self.send_header("Content-Length", str(len(self.body)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.body)


def test_a_name_is_fetched_from_the_hub(kvstore, tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        kvstore.environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        assert kvstore.report("plan", "--model=a/open", *PAPER)["kv_bytes_per_token"] == 131_072
        assert "is gated" in kvstore.refusal("plan", "--model=a/GatedRepo", *PAPER)
        assert "is not a path" in kvstore.refusal("plan", "--model=a/RepoNotFound", *PAPER)
        hub.shutdown()
