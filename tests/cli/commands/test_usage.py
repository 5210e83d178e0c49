"""What someone who is new to the commands types first."""

import socket
import subprocess
from importlib.metadata import version

from kvstore_cli.store import client_problems
from kvstore_client.local import LocalNode


def test_both_commands_give_their_version(invoke):
    node = subprocess.check_output([*LocalNode.command, "--version"], text=True)
    assert invoke("--version").stdout == node == f"{version('llm-kvstore')}\n"


def test_no_summary_of_a_command_is_cut_short(invoke):
    commands = invoke("-h").stdout.partition("Commands:")[2]
    assert "status" in commands and "..." not in commands


def test_a_mistake_points_to_the_help_of_its_own_command(kvstore):
    assert kvstore.refusal("mode", "off") == (
        "kvstore: name the model first: kvstore mode MODEL off (see kvstore mode --help)"
    )


def test_a_wait_for_a_node_ends(invoke):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        result = invoke("status", "--wait=1", f"--target=127.0.0.1:{unheard.getsockname()[1]}")
    assert "Connection refused); start kvstore-server" in str(result.exception)
    assert "all addresses" not in str(result.exception)


def test_a_wrong_tls_name_and_a_missing_token_each_get_one_line(kvstore, start_node, secrets):
    status = "status", "--target", start_node(*secrets.tenants, *secrets.tls).address
    kvstore.environment["KVSTORE_CA"] = str(secrets.ca)
    assert "needs a token; set KVSTORE_TOKEN" in kvstore.refusal(*status)
    kvstore.environment["KVSTORE_TLS_NAME"] = "another"
    line = kvstore.refusal(*status)
    assert "KVSTORE_TLS_NAME" in line and "start kvstore-server" not in line


def test_the_hint_of_when_to_retry_is_not_a_problem():
    nodes = {name: {"client": {"refused": 2, "retry_after_s": 1.5}} for name in "ab"}
    assert client_problems(nodes) == {"refused": 4}
