import os
import signal
import time

import psutil
import pytest


@pytest.fixture(autouse=True)
def interruptible():
    """A shell starts background jobs with SIGINT ignored, and their children inherit that."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("children", "stop", "send"),
    [
        (1, signal.SIGTERM, os.kill),  # while the node starts
        (3, signal.SIGINT, os.killpg),  # with the workers too; Ctrl-C reaches the whole group
    ],
)
def test_a_stopped_command_leaves_nothing_behind(kvstore, children, stop, send):
    process = kvstore.start("demo")
    wait_until(lambda: len(psutil.Process(process.pid).children()) >= children, process)
    send(process.pid, stop)
    assert process.communicate() == ("", "")
    assert process.returncode == 128 + stop
    assert not kvstore.leftovers()


def test_a_stopped_replay_deletes_its_blocks(kvstore, start_node, connect, write_trace):
    node = start_node()
    client, trace = connect(node), write_trace([[number] for number in range(20_000)])
    process = kvstore.start("replay", trace, "--target", node.address, "--block-size=64")
    wait_until(lambda: client.stats()[node.address]["blocks"], process)
    process.terminate()
    assert process.wait() == 128 + signal.SIGTERM
    assert client.stats()[node.address]["blocks"] == 0
