"""`kvstore clear` and `kvstore mode`."""

import json
import socket

import pytest

from kvstore import Namespace
from kvstore.names import UNKNOWN
from tests.blocks import KIB, contents, eventually, holds
from tests.client.cluster.nodes import free_port
from tests.nodes import ForkedNode

ODD = "[b]org/模型[/b]\x1b[2J"


@pytest.fixture(scope="module")
def node():
    with ForkedNode("--ram=16MiB") as node:
        yield node


@pytest.fixture
def run(invoke, node):
    assert invoke("clear", "--all", "-t", node.address).exit_code == 0
    return lambda *arguments: invoke(arguments[0], "-t", node.address, *arguments[1:])


def store(client, model, salt=""):
    keys = Namespace(model, "uint8", 1, salt=salt).keys(range(3))
    assert client.put(keys, contents(3, KIB)).all()
    return keys


def words(result):
    return " ".join(result.stdout.split())


def test_clearing_by_salt_writer_and_model(run, node, connect):
    client, faulty = connect(node), connect(node, writer="gpu-3")
    keys = store(client, "a", "alice") + store(client, "b", "alice") + store(faulty, "a", "bob")
    keys += store(client, ODD)
    listed = json.loads(run("clear", "--list", "--json").stdout)["sources"]
    host = socket.gethostname()
    assert {(row["model"], row["writer"], row["blocks"]) for row in listed} == {
        *(("a", host, 3), ("b", host, 3), ("a", "gpu-3", 3), (ODD, host, 3))
    }
    assert "[b]org/模型[/b]\\x1b[2J" in run("clear", "--list").stdout
    for arguments, left in [
        (["--salt=alice", "--model=a"], [0, 1, 1, 1]),
        (["--writer=gpu-3", "--writer=gpu-4"], [0, 1, 0, 1]),
        (["--model", ODD], [0, 1, 0, 0]),
        (["--all"], [0, 0, 0, 0]),
    ]:
        result = run("clear", *arguments)
        assert result.exit_code == 0 and "Cleared 3 blocks (3.0 KiB) on 1 node" in words(result)
        assert client.contains(keys).tolist() == [held for held in left for _ in range(3)]
    result = run("clear", "--model=A")
    assert result.exit_code == 0 and "No block matches" in result.stdout


def test_a_clear_by_salt_fails_beside_blocks_that_hide_theirs(run, node, connect):
    keys = Namespace("sglang", "uint8", 1).named(["page"])
    keys.lineage["salt"] = UNKNOWN
    assert connect(node).put(keys, [b"page"]).all()
    assert run("clear", "--salt=alice", "--list").exit_code == 0
    result = run("clear", "--salt=alice", "--json")
    assert result.exit_code == 1 and not json.loads(result.stdout)["erased"]
    assert "kvstore clear --model sglang" in str(result.exception)
    assert run("clear", "--model=sglang").exit_code == run("clear", "--salt=alice").exit_code == 0


def test_a_clear_fails_while_a_view_keeps_the_bytes(run, node, connect):
    keys = store(client := connect(node, lane="shm"), "viewed")
    with client.view(keys):
        result = run("clear", "--model=viewed", "--json")
    assert result.exit_code == 1 and not json.loads(result.stdout)["erased"]
    assert "open views still hold 3 blocks" in str(result.exception)
    assert run("clear", "--model=viewed").exit_code == 0


@pytest.mark.parametrize(
    "arguments",
    [[], ["--salt="], ["--tenant="], ["--tenant=typo"], ["--all", "--model=a"], ["--salt=\udcff"]],
)
def test_nothing_is_cleared_by_accident(run, node, connect, arguments):
    keys = store(client := connect(node), "a")
    assert run("clear", *arguments).exit_code and client.contains(keys).all()


@pytest.mark.parametrize("arguments", [["clear", "--model=down"], ["mode", "down", "off"]])
def test_a_node_that_is_down_is_named_and_the_others_obey(kvstore, run, node, connect, arguments):
    keys, down = store(client := connect(node), "down"), f"127.0.0.1:{free_port()}"
    result = kvstore.run(*arguments, "--json", f"--target={node.address},{down}")
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and f"could not reach {down}" in line
    assert list(json.loads(result.stdout)["unreachable"]) == [down]
    assert not client.contains(keys).any()
    run("mode", "down", "on")


def test_modes_are_set_and_listed(run, node, connect):
    keys = store(client := connect(node), "listed")
    assert "listed is off on 1 node" in words(run("mode", "listed", "OFF"))
    assert not client.contains(keys).any() and "listed off all" in words(run("mode"))
    assert "No node has seen" in words(run("mode", "lsited", "read-only"))
    assert run("mode", "listed", "on").exit_code == 0 and client.contains(keys).all()
    assert json.loads(run("mode", "listed", "--json").stdout)["models"] == [
        {"tenant": "", "model": "listed", "mode": "on", "nodes": [node.address]}
    ]
    assert run("mode", "off").exit_code == run("mode", "listed", "of").exit_code == 2


def test_names_and_ages_outlive_a_restart(invoke, start_node, drives, connect):
    node = start_node(*drives(1, "256MiB"))
    keys = store(client := connect(node, writer="gpu-3"), "a")
    assert client.flush() and node.stop() == 0
    node.start()
    (row,) = json.loads(invoke("clear", "--list", "--json", "-t", node.address).stdout)["sources"]
    assert (row["model"], row["writer"]) == ("a", "gpu-3")
    node.stop()
    node.flags += ("--max-age=1s",)
    node.start()
    eventually(lambda: client.stats()[node.address].get("expired_blocks") == 3)
    assert not holds(client, keys, contents(3, KIB)).any()


def test_tenants_are_cleared_and_switched_apart(invoke, start_node, connect, secrets, monkeypatch):
    node, tokens = start_node(*secrets.tenants), {"a": secrets.a, "admin": secrets.admin}
    clients = [connect(node, token=token) for token in (secrets.a, secrets.b)]
    keys, _ = (store(client, "shared") for client in clients)

    def after(token, *arguments):
        monkeypatch.setenv("KVSTORE_TOKEN", tokens[token])
        result = invoke(*arguments, "-t", node.address)
        return result.exit_code, [client.match(keys) for client in clients]

    assert after("a", "clear", "--all") == after("a", "mode", "shared", "off") == (1, [3, 3])
    assert after("admin", "mode", "shared", "off", "--tenant=b") == (0, [3, 0])
    assert after("admin", "mode", "shared", "off") == (0, [0, 0])
    assert after("admin", "mode", "shared", "on") == (0, [3, 3])
    assert after("admin", "clear", "--tenant=a") == (0, [0, 3])
    assert after("admin", "clear", "--model=shared") == (0, [0, 0])


def test_a_folder_that_is_no_tenants_is_named(invoke, start_node, secrets, tmp_path, monkeypatch):
    drive = f"--drive={tmp_path}/drive:64MiB"
    start_node(drive).stop()
    monkeypatch.setenv("KVSTORE_TOKEN", secrets.admin)
    result = invoke("clear", "--all", "--target", start_node(drive, *secrets.tenants).address)
    assert result.exit_code == 1 and f"folder {tmp_path}/drive of" in str(result.exception)


@pytest.mark.parametrize("replaced", [False, True])
def test_a_clear_waits_for_an_absent_drive_until_it_is_forgotten(
    invoke, start_node, connect, tmp_path, replaced
):
    def restart(*folders):
        node.kill()
        node.flags = ["--ram=8MiB", *(f"--drive={folder}:8MiB" for folder in folders)]
        node.start()

    kept, absent, aside = tmp_path / "kept", tmp_path / "absent", tmp_path / "aside"
    node = start_node("--ram=8MiB", f"--drive={kept}:8MiB", f"--drive={absent}:8MiB")
    client, keys = connect(node), Namespace("model", "uint8", 1).keys(range(4))
    assert client.put(keys, contents(4, 64 * KIB)).all() and client.flush()
    node.stop()
    absent.rename(aside)
    restart(*(folders := [kept, absent] if replaced else [kept]))
    clear = "clear", "--salt=any", "--json", "-t", node.address
    report = json.loads((result := invoke(*clear)).stdout)
    assert report["absent_drives"] == [{"node": node.address, "path": str(absent)}]
    assert result.exit_code == 1 and not report["erased"]
    assert f"`kvstore forget {node.address} --drive {absent}`" in str(result.exception)

    refusal = invoke("forget", node.address, "--drive", str(kept))
    assert refusal.exit_code == 1 and f"it lacks {absent}." in str(refusal.exception)
    assert invoke("forget", node.address, "--drive", f"{absent}/").exit_code == 0
    restart(*folders)
    assert invoke(*clear).exit_code == 0
    if not replaced:  # if it does return, it is emptied, and counts again
        restart(kept, aside)
        assert connect(node).contains(keys).sum() == 2
        restart(kept)
        assert json.loads(invoke(*clear).stdout)["absent_drives"][0]["path"] == str(aside)


def test_a_drive_is_forgotten_for_every_tenant(invoke, start_node, secrets, tmp_path, monkeypatch):
    kept, absent = (f"--drive={tmp_path}/{name}:64MiB" for name in ("kept", "absent"))
    start_node(kept, absent, *secrets.tenants).stop()
    monkeypatch.setenv("KVSTORE_TOKEN", secrets.admin)
    address = start_node(kept, *secrets.tenants).address
    assert invoke("clear", "--all", "-t", address).exit_code == 1
    forget = invoke("forget", address, f"--drive={tmp_path}/absent", "--json")
    assert len(json.loads(forget.stdout)["forgotten_drives"]) == 2
    assert invoke("clear", "--all", "-t", address).exit_code == 0
