"""A ramp with the prompts of a trace."""

import json

import pytest

from kvstore_cli.load import paper
from kvstore_cli.load.gpu import Gpu, GpuModel
from kvstore_cli.load.report import ReportFiles
from kvstore_cli.load.traced import TracedWorkload
from kvstore_cli.load.users import Request
from tests.blocks import figures

QUICK = "load", "--interval=0.3", "--reply=2", "--hold=0", "--users=4", "--max-users=4"


@pytest.fixture
def trace(tmp_path):
    lines = [{"hash_ids": ids} for ids in ([1, 2], [], [1, 2, 3], [1, 4, 5, 6])]
    lines.append({"hash_ids": [9], "matches": 0})
    (path := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return path


def test_prompts_share_what_the_traces_ids_share_and_each_lap_is_new(trace):
    workload = TracedWorkload.of(trace, 16, None, paper.WORKLOAD)
    first, second, third, again = (workload.prompt(Request(0, 0, n, n)).tolist() for n in range(4))
    assert list(map(len, (first, second, third, again))) == [33, 49, 65, 33]
    assert first[:32] == second[:32] and first[:16] == third[:16] and first[16:32] != third[16:32]
    assert again[:16] != first[:16] != workload.prompt(Request(0, 0, 0, 0), seed=1)[:16].tolist()
    assert TracedWorkload.of(trace, 16, 48, paper.WORKLOAD).longest_tokens == 33 + 256


@pytest.mark.parametrize(
    ("room_tokens", "hits"), [(10_000, [0, 512, 256, 0]), (1100, [0, 512, 0, 0])]
)
def test_a_modelled_gpu_keeps_the_blocks_that_it_has_room_for(trace, room_tokens, hits):
    workload, jobs = TracedWorkload.of(trace, 256, None, paper.WORKLOAD), []
    model = GpuModel(memory_bytes=room_tokens * GpuModel.token_bytes)
    gpu = Gpu(model, workload, jobs.append, lambda _: None)
    for turn in range(4):
        gpu.submit(Request(turn * 100, 0, turn, turn), turn * 100)
    gpu.advance(400)
    assert [job.gpu_hit_tokens for job in jobs] == hits


def test_modelled_gpus_store_a_traces_prompts_and_leave_none(
    invoke, trace, start_node, connect, tmp_path, monkeypatch
):
    monkeypatch.setattr(ReportFiles, "write_page", lambda *_: None)  # it takes seconds
    client = connect(node := start_node(), timeout=30)
    flags = "--gpus=1", "--latency=30", "--target", node.address, "--json", "-o", tmp_path / "run"
    ran = json.loads(invoke(*QUICK, "--trace", trace, *flags).stdout)
    assert ran["workload"]["trace"] == str(trace) and "next prompt of" in ran["scenario"]
    assert ran["workload"]["context_tokens"] == 3 * 512 + 1
    assert (ran["complete"], ran["wrong_blocks"], ran["paper"]) == (True, 0, [])
    assert ran["steps"][0]["with_store"]["requests"] == 4
    assert ran["steps"][0]["without_store"]["hit_rate"]["gpu"] > 0
    assert figures(client)["unmatched_blocks"] > figures(client)["blocks"] == 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--block-tokens=16", "needs --trace"),
        ("--trace={} --turn=5", "not for --trace"),
        ("--trace={} --context=512", "more than --block-tokens"),
        ("--trace={}.absent", "No such file"),
    ],
)
def test_a_mistake_is_named(invoke, trace, flags, cause):
    result = invoke("load", *flags.format(trace).split())
    assert result.exit_code and cause in f"{result.output} {result.exception}"
