import json
import os
import pty
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from kvstore import Namespace
from tests.blocks import KIB, chain, contents

MODEL = "[red]model\x1b"


def test_json_lines_add_up_to_the_traffic_and_outlast_a_restart(kvstore, start_node, connect):
    node = start_node()
    watch = kvstore.start("status", "--watch", "--json", "--interval=0.1", "-t", node.address)
    looks = (json.loads(line)["nodes"][node.address] for line in watch.stdout)
    last = next(looks)
    assert not any(last["per_s"].values())

    assert connect(node).put(chain(8), contents(8, KIB)).all()
    stored = by_model = 0
    while last["stored_bytes"] < 8 * KIB:
        elapsed_s = (look := next(looks))["uptime_s"] - last["uptime_s"]
        stored += look["per_s"]["stored_bytes"] * elapsed_s
        by_model += sum(model["per_s"]["stored_bytes"] for model in look["models"]) * elapsed_s
        last = look
    assert stored == pytest.approx(8 * KIB) == by_model

    node.kill()
    assert next(look for look in looks if not look["up"])["error"]
    node.start()
    assert not any(next(look for look in looks if look["up"])["per_s"].values())
    watch.stdout.close()  # as `| head` does
    watch.wait()
    assert watch.stderr.read() == ""


def test_a_terminal_is_redrawn_and_left_as_it_was(start_node, connect, drives, kvstore):
    node = start_node(*drives(1))
    client, keys = connect(node), Namespace(MODEL, "uint8", 1).keys(range(4))
    assert client.put(keys, contents(4, 64 * KIB)).all()
    screen, terminal = pty.openpty()
    command = [Path(sys.executable).with_name("kvstore"), "status", "-w", "--interval=0.1"]
    environment = kvstore.environment | {"TERM": "xterm", "KVSTORE_TARGET": node.address}
    kvstore.started.append(watch := subprocess.Popen(command, stdout=terminal, env=environment))
    text = b""
    while text.count(b"admission") < 3 or not re.search(rb"model\\x1b .* 100%", text):
        client.match(keys)
        text += os.read(screen, 1 << 16)
    watch.send_signal(signal.SIGINT)
    while b"\x1b[?25h" not in text:  # the cursor is shown again
        text += os.read(screen, 1 << 16)
    assert watch.wait() == 128 + signal.SIGINT
    os.close(screen), os.close(terminal)
    assert b"\x1b[2K" in text and rb"[red]model\x1b" in text


def test_models_are_listed_and_summed_over_a_cluster(invoke, start_node, connect):
    nodes, keys = [start_node(), start_node()], Namespace(MODEL, "uint8", 1).keys(range(4))
    for client in map(connect, nodes):
        client.put(keys[:3], contents(3, KIB))
        client.match(keys), client.get(keys)
    text = invoke("status", "-t", nodes[0].address).stdout
    assert re.search(r"\[red\]model\\x1b +on +75% +3 +0 +1 +3.0 KiB", text)
    text = invoke("status", "-t", ",".join(node.address for node in nodes)).stdout
    assert re.search(r"\[red\]model\\x1b +on +75% +6 +0 +2 +6.0 KiB", text)


def test_a_bad_interval_is_one_line(kvstore):
    assert "--interval" in kvstore.refusal("status", "--watch", "--interval=nan")


def test_the_admin_sees_every_tenant_and_a_tenant_only_itself(
    invoke, start_node, connect, secrets, monkeypatch
):
    def status(token, *flags):
        monkeypatch.setenv("KVSTORE_TOKEN", token)
        return invoke("status", "-t", node.address, *flags)

    node = start_node(*secrets.tenants)
    assert connect(node, token=secrets.b).put(chain(3), contents(3, KIB)).all()
    everyone = json.loads(status(secrets.admin, "--json").stdout)
    blocks = {name: figures["blocks"] for name, figures in everyone.items()}
    assert blocks == {f"{node.address}/a": 0, f"{node.address}/b": 3}
    assert re.search(
        rf"{node.address}/b +up +shm +3 (?s:.*)\nb: test +on", status(secrets.admin).stdout
    )
    assert "1 of 1 up" in status(secrets.admin).stdout  # nodes, however many tenants they have
    assert re.search("3 blocks(?s:.*)tenant +b", status(secrets.admin, "--tenant=b").stdout)

    assert "test" not in (own := status(secrets.a).stdout) and re.search("tenant +a", own)
    assert "no tenant 'b'" in str(status(secrets.a, "--tenant=b").exception)
