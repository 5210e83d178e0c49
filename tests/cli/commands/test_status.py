import contextlib
import json
import re
import socket
import time

import psutil

from kvstore import Namespace
from kvstore_cli import store
from kvstore_cli.errors import CommandError
from kvstore_client import Client
from kvstore_server.flash.device.files import Files
from tests.blocks import eventually
from tests.nodes import break_drive, frozen


def test_it_shows_tiers_hits_and_a_failed_drive(invoke, start_node, connect, drives, tmp_path):
    node = start_node(*drives(1), f"--drive={tmp_path}/[red]\x1b:8MiB")
    client, keys = connect(node), Namespace("model", "uint8", 1).keys(range(4))
    client.put(keys[:3], [bytes(1 << 20)] * 3)
    client.get(keys)
    break_drive(tmp_path / "[red]\x1b")
    while client.stats()[node.address]["drives"][1]["state"] != "failed":
        time.sleep(0.05)

    text = invoke("status", "--target", node.address).stdout
    assert re.search(rf"{node.address}  up .* lane shm, 3 blocks", text)
    assert re.search(r"RAM +64.0 MiB +3.0 MiB +5% +3 +75.0%", text)
    assert re.search(r"missed +1 +25.0%", text)
    assert " ok " in text and " failed " in text and "kvstore.data has been removed" in text
    assert r"[red]\x1b" in text.replace("\n", "")
    assert max(map(len, text.splitlines())) <= 80

    figures = json.loads(invoke("status", "--target", node.address, "--json").stdout)
    assert figures[node.address]["ram_hits"] == 3
    assert [drive["state"] for drive in figures[node.address]["drives"]] == ["ok", "failed"]
    assert invoke("status", "--target", node.address).exit_code == 0


def test_a_node_with_no_working_drive_is_degraded(invoke, start_node, connect, tmp_path):
    node = start_node(f"--drive={tmp_path}/drive:8MiB")
    break_drive(tmp_path / "drive")
    assert not connect(node).flush()
    for target in node.address, f"{node.address},{start_node().address}":
        result = invoke("status", "--target", target)
        assert re.search(rf"{node.address} +degraded", result.stdout) and result.exit_code == 1
        assert f"{node.address} has no working drive" in str(result.exception)


def test_a_node_is_degraded_while_a_shard_is_away(invoke, start_node, connect, drives, tmp_path):
    node, other = start_node("--shards=2", *drives(2, "8MiB")), start_node()
    client = connect(node)
    assert "\n2 shards\n" in invoke("status", "--target", node.address).stdout
    assert "shard" not in invoke("status", "--target", other.address).stdout

    children = psutil.Process(node.process.pid).children()
    (shard,) = (child for child in children if child.cmdline()[-2] == "1")
    with contextlib.closing(Files(tmp_path / "drive1")) as files:
        with frozen(node):
            shard.kill()
            eventually(lambda: shard.status() == psutil.STATUS_ZOMBIE and shard.num_threads() == 1)
            files.claim()  # so that the shard cannot start again
        eventually(lambda: client.stats()[node.address].get("shards_away"))
        alone = invoke("status", "--target", node.address)
        assert "2 shards (1 away, 1 restart)" in alone.stdout
        assert re.search(r"  restarting +8.0 MiB", alone.stdout)
        for result in alone, invoke("status", "--target", f"{node.address},{other.address}"):
            assert re.search(rf"{node.address} +degraded", result.stdout) and result.exit_code == 1
            assert f"{node.address} is restarting 1 of its 2 shards" in str(result.exception)
            assert not re.search("failed|replace", f"{result.stdout}{result.exception}")

    back = invoke("status", "--target", node.address, "--wait=30")
    assert back.exit_code == 0 and "2 shards (1 restart)" in back.stdout


def test_figures_that_it_does_not_know_are_shown_by_their_units(invoke, start_node, monkeypatch):
    stats = Client.stats
    more = {"shed_bytes": 2048, "demand_bytes_per_s": 3e9, "wait_s": 0.25, "pools": [{"n": 7}]}
    monkeypatch.setattr(
        Client, "stats", lambda *a, **k: {name: n | more for name, n in stats(*a, **k).items()}
    )
    text = invoke("status", "--target", start_node().address).stdout
    for line in "shed +2.0 KiB", "demand +3.00 GB/s", "wait +250.0 ms", "pools +n: 7":
        assert re.search(line, text)


def test_no_node_is_one_line(kvstore):
    with socket.socket() as unserved:
        unserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unserved.getsockname()[1]}"
        line = kvstore.refusal("status", "--json", "--target", address)
    assert line.startswith(f"kvstore: no node answers at {address}")


def test_the_target_is_the_flag_then_the_variable_then_the_default(invoke, monkeypatch):
    def refuse(target):
        raise CommandError(target)

    monkeypatch.setattr(store, "connect", refuse)
    assert str(invoke("status").exception) == "127.0.0.1:7400"
    monkeypatch.setenv("KVSTORE_TARGET", "variable:1")
    assert str(invoke("status").exception) == "variable:1"
    assert str(invoke("status", "--target=flag:1").exception) == "flag:1"
