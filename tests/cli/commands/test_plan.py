import contextlib
import http.server
import itertools
import json
import math
import os
import random
import shlex
import socket
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
from pytest import approx

from kvstore import Namespace
from kvstore_cli.plan import launch, node
from kvstore_client import Client
from kvstore_client.local import LocalNode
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


def test_a_small_hot_cache_is_kept_in_ram_and_a_large_cool_one_on_flash(plan):
    hot = plan("--gpus", 8)
    assert (hot["medium"], hot["nodes"], hot["drives_to_buy"]) == ("ram", 2, 0)
    assert 1 < hot["nodes"] * hot["ram_bytes_per_node"] / hot["capacity_bytes"] < 1.2
    assert plan("--medium=flash")["drive_bytes"] < 4e12
    assert plan("--users=5000", "--interval=1800")["medium"] == "flash"
    assert plan("--ram-price=100")["medium"] == "flash"


def test_the_store_is_compared_with_sticky_routing_and_host_ram(plan):
    r = plan("--gpus", 8)
    cases = [r[case] for case in ("without_offload", "sticky_routing", "host_ram", "with_offload")]
    assert all(a["hit_rate"] < b["hit_rate"] for a, b in itertools.pairwise(cases))
    assert all(a["gpus_needed"] >= b["gpus_needed"] for a, b in itertools.pairwise(cases))
    assert r["host_ram"]["cache_price"] == approx(720 / 0.9 * 10, rel=0.001)
    assert r["cheapest"] == "host_ram"
    assert plan("--gpus=8", "--users=340", "--most-ram=256GiB")["cheapest"] == "with_offload"
    assert plan("--users=10")["cheapest"] == "without_offload"


def test_the_codec_shrinks_the_store_and_leaves_the_gpus_as_they_are(plan, invoke, model):
    plain, coded = plan(), plan("--codec=lossless")
    for name in "capacity_bytes", "read_bytes_per_s", "write_bytes_per_s":
        assert coded[name] == approx(plain[name] / 1.45)
    assert coded["drives"] < plain["drives"]
    assert coded["gpu"] == plain["gpu"]
    assert plain["codec_cores"] == 0 < coded["codec_cores"]
    assert plan("--codec=lossless", "--kv-dtype=fp8")["compression"] < 1.2
    assert "1.45x" in invoke("plan", *model(), *PAPER, "--codec=lossless").stdout


def test_a_model_that_needs_the_tier_gets_the_codec_there(plan):
    command = plan("--codec=lossless", config=configs.COMPRESSED)["engine_command"]
    (tier,) = json.loads(shlex.split(command)[-1])["kv_connector_extra_config"]["secondary_tiers"]
    assert (tier["type"], tier["codec"]) == ("KVStoreTier", "lossless")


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
    r = plan("--drive-size=15.36TB", *flags)
    assert (r["drives_set_by"], r["drives"]) == (cause, drives)
    assert r["drive_life_years"] >= 3
    assert all(resource["most_users"] >= 240 for resource in r["resources"].values())


def test_what_multiplies_the_bytes(plan):
    plain, twice = plan(), plan("--replicas=2")
    capacity = plain["capacity_bytes"]
    assert plan("--kv-dtype=fp8")["capacity_bytes"] == capacity / 2
    assert plan("--tensor-parallel=8")["capacity_bytes"] == capacity
    assert plan("--tensor-parallel=16")["capacity_bytes"] == capacity == twice["capacity_bytes"] / 2
    assert twice["read_bytes_per_s"] == plain["read_bytes_per_s"]
    assert twice["write_bytes_per_s"] == 2 * plain["write_bytes_per_s"]


def test_a_latent_cache_is_on_every_gpu_but_stored_once(plan):
    r = plan("--gpu=h200", config=configs.DEEPSEEK_V3)
    assert r["gpu"]["tensor_parallel"] == 8
    assert r["gpu"]["conversation_bytes"] == r["conversation_bytes"] == 22_888 * 70_272
    assert r["readers"] == 8


def test_near_caches_spare_the_nodes_where_gpus_load_the_same_bytes(plan):
    load = "--gpu=h200", "--users=1000", "--context=32000"
    near, far = (plan(*load, *more, config=configs.DEEPSEEK_V3) for more in ([], ["--no-near"]))
    assert far["sent_bytes_per_s"] == approx(8 * far["read_bytes_per_s"])
    assert near["near_caches"] * near["near_ram_bytes"] > near["capacity_bytes"]
    assert near["nodes"] <= 10 and far["nodes"] > 40
    assert not plan(*load, "--sticky=0", config=configs.DEEPSEEK_V3)["near_caches"]
    assert not plan()["near_caches"]


@pytest.mark.parametrize(
    ("flags", "limit"),
    [
        (["--node-cores=7", "--no-tls", "--drive-bandwidth=100GB/s"], "shards"),
        (["--node-cores=1"], "cores"),
        (["--drive-bandwidth=1GB/s", "--medium=flash"], "drives"),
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
    r = plan("--node-bandwidth=25GB/s", "--node-cores=1", "--drive-size=15.36TB")
    assert (r["nodes"], r["drives_to_buy"], r["node_limit"]) == (3, 6, "--node-bandwidth")
    assert r["inputs"]["store"]["node_bytes_per_s"] == r["node_bytes_per_s"] == 25e9


@pytest.mark.parametrize("seed", range(40))
def test_every_line_follows_from_those_above_it(plan, invoke, model, seed):
    pick = random.Random(seed).choice
    config = pick(
        [
            configs.LLAMA_8B,
            configs.DEEPSEEK_V3,
            configs.GEMMA_3_4B,
            configs.DELTA_NET,
            configs.COMPRESSED,
        ]
    )
    flags = "--gpu=h200", f"--node-cores={pick([1, 4, 8, 20, 64])}", f"--replicas={pick([1, 2])}"
    flags += f"--users={pick([1, 30, 240, 5000])}", f"--interval={pick([5, 20, 3600])}"
    flags += (pick(["--drive-size=100GB", "--medium=ram", "--medium=flash", "--no-tls"]),)
    r = plan(*flags, config=config)
    assert invoke("plan", *model(config), *PAPER, *flags).exit_code == 0
    assert all(resource["load"] <= 1 + 1e-6 for resource in r["resources"].values())
    sent = r["read_bytes_per_s"] * r["cluster_share"] * r["readers"]
    assert r["peak_bytes_per_s"] == approx(2 * (sent + r["write_bytes_per_s"]))
    assert r["nodes"] == max(r["node_needs"].values())
    assert r["node_needs"]["bandwidth"] == math.ceil(
        r["peak_bytes_per_s"] / r["fastest_node_bytes_per_s"]
    )
    assert r["nodes"] * r["node_bytes_per_s"] >= r["peak_bytes_per_s"] * (1 - 1e-6)
    room = r["drives_to_buy"] * r["drive_bytes"] or r["nodes"] * r["ram_bytes_per_node"]
    assert room > r["room_bytes"] >= r["capacity_bytes"] * (1 - 1e-6)
    assert r["drives_per_node"] <= 24 and r["drives_per_node"] % r["shards_per_node"] == 0
    assert r["with_offload"]["cache_price"] == sum(r["store_prices"].values())
    assert r["command"].count("--drive ") == r["drives_per_node"]


def test_the_store_pays_from_the_break_even_on(plan):
    free = (
        "--gpus=8",
        "--medium=flash",
        "--ram-price=0",
        "--node-cores=4",
        "--link-speed=800Gbit/s",
        "--node-price=0",
        "--node-watts=0",
        "--drive-bandwidth=100GB/s",
    )
    free += "--drive-dwpd=10", "--drive-price=50000", "--node-bandwidth=100GB/s"  # always one drive
    even = plan(*free)["break_even_users"]
    for users, pays in (even - 1, False), (even, True):
        r = plan(*free, "--users", users)
        costs = [r[case]["cost_per_million_tokens"] for case in ("with_offload", "without_offload")]
        assert (costs[0] < costs[1]) == pays
    assert plan("--node-price=1000000")["break_even_users"] is None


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
        ("--address=a", "--address"),
        ("--address=a:7400", "only 1 have an --address"),
        ("--most-ram=1GiB", "--most-ram"),
    ],
)
def test_bad_flags_are_named(invoke, model, flag, named):
    result = invoke("plan", *model(), *PAPER, flag)
    assert result.exit_code and named in f"{result.stderr}{result.exception}"


def free_addresses(count):
    """On loopback, each with the port after it free too."""
    with contextlib.ExitStack() as held:
        while count:
            port = held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            with contextlib.suppress(OSError):
                held.enter_context(socket.create_server(("127.0.0.1", port + 1)))
                count -= 1
                yield f"127.0.0.1:{port}"


@pytest.mark.parametrize(
    ("more", "nodes", "shards"),
    [
        (["--medium=ram", "--replicas=2", "--near"], 2, 1),
        (["--drive-size=16MB", "--drive-dwpd=1e9", "--interval=0.01", "--no-tls"], 1, 2),
    ],
)
def test_the_printed_commands_start_the_planned_cluster(
    invoke, model, tmp_path, monkeypatch, more, nodes, shards
):
    near, *addresses = free_addresses(nodes + 1)
    monkeypatch.setattr(launch, "NEAR_ADDRESS", near)
    flags = *model(), "--users=2", "--context=100", *more, *(f"--address={a}" for a in addresses)
    flags += "--mount", tmp_path / "it's $HOME [b]", "--secrets", tmp_path / "a b"
    r = json.loads(invoke("plan", *flags, "--json").stdout)
    assert (r["nodes"], r["shards_per_node"]) == (nodes, shards)
    script = invoke("plan", *flags).stdout.partition("# Once")[2].splitlines()[1:]
    make_secrets, *servers, export, status, engine = (s for s in script if s[0] != "#")

    def shell(command):
        path = os.environ | {"PATH": str(Path(sys.executable).parent)}
        return subprocess.check_output(command, shell=True, env=path)

    shell(make_secrets)
    with contextlib.ExitStack() as running:
        started = [running.enter_context(LocalNode(*shlex.split(s)[1:])) for s in servers]
        assert len(psutil.Process(started[0].process.pid).children()) == shards * (shards > 1)
        assert list(json.loads(shell(f"{export}; {status} --json"))) == sorted(addresses)
        for setting in shlex.split(export)[1:]:
            monkeypatch.setenv(*setting.split("=", 1))
        settings = json.loads(shlex.split(engine)[-1])["kv_connector_extra_config"]
        store = running.enter_context(Client(**settings, timeout=20))
        keys = Namespace("m", "uint8", 1).keys(range(8))
        assert store.put(keys, [b"a"] * 8).all() and store.get(keys) == [b"a"] * 8
        stats = store.stats()
    assert stats.keys() == {*addresses, *[near] * r["near_caches"]}
    for address in addresses:
        assert stats[address]["blocks"] == 8
        assert len(stats[address]["drives"]) == r["drives_per_node"]


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        name, file = self.path.split("/")[2], self.path.rpartition("/")[2]
        quantised = {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}
        self.body = json.dumps(configs.LLAMA_8B if file == "config.json" else quantised).encode()
        if name == "open" and file != "config.json":
            name = "EntryNotFound"
        self.send_response({"open": 200, "small": 200, "GatedRepo": 401}.get(name, 404))
        for header in {"X-Error-Code": name, "X-Repo-Commit": "0" * 40, "ETag": len(file)}.items():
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
            "PYTHONPATH": os.environ.get("PYTHONPATH", ""),
        }
        assert kvstore.report("plan", "--model=a/open", *PAPER)["kv_bytes_per_token"] == 131_072
        assert kvstore.report("plan", "--model=a/small", *PAPER)["kv_bytes_per_token"] == 65_536
        assert "is gated" in kvstore.refusal("plan", "--model=a/GatedRepo", *PAPER)
        assert "is not a path" in kvstore.refusal("plan", "--model=a/RepoNotFound", *PAPER)
        hub.shutdown()
