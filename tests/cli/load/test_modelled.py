"""The command, with real nodes and worker processes."""

import base64
import contextlib
import json
import os
import re
import signal
import time
from xml.etree import ElementTree

import numpy as np
import psutil
import pytest

from kvstore_cli.load import figures, paper, report, text
from kvstore_cli.load.gpu import GpuModel
from kvstore_cli.load.gpu_sender import GpuSender
from kvstore_cli.load.modelled import WithoutStore, with_store
from kvstore_cli.load.ramp import Ramp
from kvstore_cli.load.records import Log
from kvstore_cli.load.users import Request
from kvstore_cli.store import fresh_namespace
from kvstore_cli.traffic.content import Content

pytestmark = pytest.mark.long

QUICK = "load", "--gpus=2", "--interval=0.5", "--context=6400", "--reply=4", "--hold=0"


def test_a_ramp_reads_what_the_other_gpu_computed(kvstore, tmp_path):
    flags = "--users=4,6", "--max-users=6", "--latency=30", "--drives=2", "--scale=4096"
    result = kvstore.run(*QUICK, *flags, "--json", "-o", tmp_path / "run.html")
    assert result.returncode == 0, result.stderr
    ran = json.loads(result.stdout)
    assert ran == json.loads((tmp_path / "run.json").read_text())
    assert (ran["complete"], ran["gpus_modelled"], ran["wrong_blocks"]) == (True, True, 0)
    assert [step["with_store"]["requests"] for step in ran["steps"]] == [4, 6]
    assert sum(step["with_store"]["hit_rate"]["store"] for step in ran["steps"]) > 0
    assert ran["most_users"]["p50"]["with_store"]["limit"] == "not reached"
    assert "6 users on modelled GPUs" in result.stderr
    assert not kvstore.leftovers()

    page = (tmp_path / "run.html").read_text()
    assert "The GPUs are modelled" in page and "at least 6" in page
    links = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert len(links) == 6 and "<script" not in page
    for link in links:
        svg = base64.b64decode(link.removeprefix("data:image/svg+xml;base64,"), validate=True)
        assert "modelled GPUs" in "".join(ElementTree.fromstring(svg).itertext())


def longest_wait_s(ran):
    return max((s["with_store"]["first_token"]["max_s"] or 99 for s in ran["steps"][1:]), default=0)


def test_a_stall_is_the_generators_and_ctrl_c_keeps_the_steps_but_no_blocks(
    kvstore, start_node, connect, tmp_path, interruptible
):
    node = start_node()
    client, others = connect(node), fresh_namespace("other").keys([1])
    client.put(others, [b"kept"])
    flags = "--users=4:400:1", "--scale=65536", "--target", node.address
    process = kvstore.start(*QUICK, *flags, "--json", "-o", tmp_path / "run")
    assert process.stderr.readline().startswith("4 users")
    workers = psutil.Process(process.pid).children()
    for worker in workers:
        worker.suspend()
    time.sleep(1.5)
    for worker in workers:
        worker.resume()
    # Counted from when they were due, the requests that were sent late show the stall.
    while longest_wait_s(json.loads((tmp_path / "run.json").read_text())) < 0.8:
        assert "users" in process.stderr.readline()
    os.killpg(process.pid, signal.SIGINT)
    ran = json.loads(process.communicate()[0])
    assert process.returncode == 130
    assert not ran["complete"] and len(ran["steps"]) >= 2 and not ran["left_behind"]
    assert "did not keep up" in " ".join(ran["warnings"])
    assert "cut short" in (tmp_path / "run.html").read_text()
    assert client.stats()[node.address]["blocks"] == 1
    assert client.get(others) == [b"kept"]
    assert not kvstore.leftovers()


def test_a_node_that_missed_the_clean_up_is_reported(start_node):
    node, salts = start_node(), []
    with with_store(node.address, paper.WORKLOAD, GpuModel(), 0, 1024, print, salts.append) as side:
        side.longest[0, 0] = Request(0, 0, 0, 0)
        node.kill()
    assert len(salts) == 1


def test_a_wrong_block_is_counted(start_node, connect):
    node, space = start_node(), fresh_namespace("load", 256)
    request = Request(time.monotonic(), 0, 0, 0)
    keys = space.keys(paper.WORKLOAD.prompt(request))[:10]
    blocks = Content(512).make(keys)
    blocks[3, 100] ^= 1
    connect(node).put(keys, blocks)
    sender, log = GpuSender(node.address, space, 512, GpuModel(), paper.WORKLOAD), Log()
    sender.submit([request])
    while len(log.transfers) < 2:  # its load, and its save
        time.sleep(0.01)
        log.add(sender.collect())
    sender.loop.call_soon_threadsafe(sender.loop.stop)
    assert (log.wrong_blocks, log.samples[0].reused_tokens) == (1, 2560)


@pytest.mark.parametrize("place", [0, 262_143, 262_144, 600_002])
def test_one_wrong_bit_is_found_anywhere_in_a_large_block(place):
    content, keys = Content(600_003), fresh_namespace("load").keys([1, 2])
    blocks = content.make(keys)
    blocks[1, place] ^= 1
    assert content.count_wrong(keys, blocks, np.ones(2, bool)) == 1


def test_the_papers_rows_follow_the_run():
    """With the baseline on both sides there is no gain, and the report must show none."""
    ramp = Ramp(paper.WORKLOAD, [140, 240], 240, 0, overload=True)
    side = lambda _, workload: contextlib.nullcontext(WithoutStore(workload, GpuModel(), 8))  # noqa: E731
    ran = report.begin(ramp) | {"steps": list(ramp.run(side)), "scale": 1}
    ran["most_users"] = figures.verdict(ran["steps"])
    here = {row["figure"]: row["here"] for row in paper.compare(ran)}
    assert here["users under 1 s, with"] == "140 (1.0x)"
    assert here["tokens a second at 240 users"] == "1.00x"


@pytest.mark.parametrize(("missed_at", "gain"), [(160, "over 1.5x"), (240, "unknown")])
def test_the_papers_row_and_the_verdict_give_one_gain(missed_at, gain):
    without = {"users": 140, "limit": "latency", "missed_at": missed_at}
    ours = {"users": 240, "limit": "not reached", "missed_at": None}
    most = {"without_store": without, "with_store": ours, "ratio": 240 / 140}
    light = {"users": 140, "with_store": {"first_token": {"p50_s": None}}}
    ran = {"steps": [light], "most_users": {"p50": most}}
    here = {row["figure"]: row["here"] for row in paper.compare(ran)}
    assert text.show_gain(most) == gain
    assert here["users under 1 s, with"] == f"at least 240 ({gain})"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--users=40,20", "rising counts"),
        ("--users=1:5:0", "rising counts"),
        ("--users=0:9999999999999:1", "rising counts"),
        ("--max-users=5", "below the first step"),
        ("--latency=nan", "number of seconds"),
        ("--step-time=5", "at least --interval"),
        ("--turn=20000", "--turn must be"),
        ("--context=1000000", "does not fit"),
        ("--drive-bandwidth=fast", "not a rate"),
        ("--model=x", "needs --endpoint"),
        ("--target=127.0.0.1:0 --drives=2", "for a throwaway node"),
        ("--endpoint=http://127.0.0.1:0 --scale=2", "for modelled GPUs"),
        ("--endpoint=127.0.0.1:0", "not an engine's URL"),
        ("--endpoint=http://me:secret@127.0.0.1:0", "not in the URL"),
        ("stray", "URLs follow --endpoint"),
        ("--output=/dev/null/report", "cannot write"),
    ],
)
def test_a_mistake_is_named_before_anything_starts(invoke, flags, cause):
    result = invoke("load", *flags.split())
    assert result.exit_code and cause in " ".join(f"{result.output} {result.exception}".split())
