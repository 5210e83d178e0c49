"""`kvstore trace` on real nodes, and what a replay makes of its file."""

import gzip
import json
import signal
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from benchmarks.traffic import generate
from kvstore import Namespace, protocol
from kvstore.events import Event, Kind, pack
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_cli.commands import trace as command
from kvstore_cli.traffic.recording import Recording
from kvstore_cli.traffic.trace import read_trace
from kvstore_client.deadline import Deadline
from kvstore_client.node.dialer import Dialer
from kvstore_client.routing.broadcast import open_membership
from kvstore_client.routing.tracing import Tracer, TraceRefusedError
from kvstore_server.store.recorder import MAX_LOG_BYTES
from tests.blocks import chain

pytestmark = pytest.mark.long

SPACE = Namespace("secret-model", "uint8", 1, salt="secret-salt")


def chained(blocks):
    return SPACE.keys(blocks)


def named(blocks):
    return SPACE.named(map(str, blocks))


def put(client, keys, size=1):
    assert client.put(keys, np.zeros((len(keys), size), np.uint8)).all()


def run_engine(client, prompts, keys_of, at_once):
    """Every third request waits, and matches again. Puts go in chunks."""
    computing = deque()

    def finish():
        keys = computing.popleft()
        for start in range(0, len(keys), 16):
            put(client, keys[start : start + 16], 4096)

    for number, prompt in enumerate(prompts):
        stored = client.match(keys := keys_of(prompt))
        if number % 3 == 0:
            client.match(keys)
            stored = client.match(keys)
        client.get(keys[:stored])
        computing.append(keys[stored:])
        if len(computing) == at_once:
            finish()
    while computing:
        finish()


def match_counts(client):
    nodes = client.stats().values()
    return np.array([(n["matched_blocks"], n["unmatched_blocks"]) for n in nodes]).sum(axis=0)


@pytest.fixture
def record(invoke, monkeypatch, tmp_path):
    """Runs the command in this process, for as long as some traffic takes."""
    real = command._record

    def record(target, traffic, *flags, keeping_up=True):
        def beside_the_traffic(tracers, recording, duration_s, stops):
            with ThreadPoolExecutor() as threads:
                (running := threads.submit(traffic)).add_done_callback(stops.append)
                if not keeping_up:
                    running.result()
                elapsed_s = real(tracers, recording, duration_s, stops)
            running.result()
            return elapsed_s

        monkeypatch.setattr(command, "_record", beside_the_traffic)
        path = tmp_path / "recorded.jsonl"
        result = invoke("trace", path, "--target", target, "--json", "--force", *flags)
        lines = [json.loads(line) for line in path.read_text().splitlines()]
        times = [line.pop("timestamp") for line in lines]
        assert times == sorted(times)
        return json.loads(result.stdout) | {"exit_code": result.exit_code}, lines

    return record


def replayed(invoke, report, policy):
    flags = "--simulate", "--block-size=4096", "--capacities=4MiB", "--json"
    simulated = json.loads(invoke("replay", report["trace"], *flags).stdout)
    assert simulated["recorded_hit_rate"] == report["prefix_hit_rate"]
    rate = simulated["capacities"][0]["prefix_hit_rate"][policy]
    assert 0.1 < rate < simulated["unlimited_hit_rate"] - 0.02  # so eviction matters
    return rate


@pytest.mark.parametrize(("nodes", "keys_of"), [(1, named), (2, chained)])
def test_a_replay_hits_what_the_warm_and_full_store_did(
    record, invoke, start_node, connect, nodes, keys_of
):
    target = ",".join(start_node("--ram=4MiB", "--eviction=lru").address for _ in range(nodes))
    client, prompts = connect(target, replicas=nodes, timeout=30), generate("recent", 220)
    run_engine(client, prompts[:80], keys_of, at_once=3)
    before = match_counts(client)
    assert all(node["evicted_blocks"] for node in client.stats().values())

    report, lines = record(target, lambda: run_engine(client, prompts[80:], keys_of, at_once=3))
    matched, unmatched = match_counts(client) - before
    assert report["prefix_hit_rate"] == matched / (matched + unmatched)
    assert (report["gaps"], report["exit_code"], report["block_bytes"]) == ([], 0, 4096)
    assert report["capacity_blocks"] == pytest.approx(1024, rel=0.05)
    assert any(line.get("matches") == 3 for line in lines)
    assert replayed(invoke, report, "lru") == pytest.approx(report["prefix_hit_rate"], abs=0.01)


@pytest.mark.parametrize(("shape", "at_once"), [("documents", 1), ("turns", 6)])
def test_a_replay_hits_what_the_default_policy_did(
    record, invoke, start_node, connect, shape, at_once
):
    client = connect(node := start_node("--ram=4MiB"), timeout=30)
    prompts = generate(shape, 600)
    report, _ = record(node.address, lambda: run_engine(client, prompts, chained, at_once))
    assert replayed(invoke, report, "default") == pytest.approx(report["prefix_hit_rate"], abs=0.01)


def test_requests_come_out_whole_once_and_in_order_though_no_node_sees_one(
    record, start_node, connect
):
    target = ",".join(start_node("--ram=2MiB").address for _ in range(6))
    clients = [connect(target, replicas=2, timeout=30) for _ in range(2)]
    prompts = [list(range(40 * n, 40 * n + length)) for n in range(6) for length in (20, 40)]

    def traffic():
        for number, prompt in enumerate(prompts):
            client, keys = clients[number % 2], named(prompt)
            put(client, keys[client.match(keys) :])

    report, lines = record(target, traffic)
    assert lines == [{"hash_ids": ids, "hits": len(ids) - 20} for ids in prompts]
    assert (report["gaps"], len(report["nodes"])) == ([], 6)


@pytest.mark.parametrize(("shards", "lane"), [(1, "auto"), (2, "auto"), (2, "grpc")])
def test_what_engines_do_besides_a_match_and_a_put(
    record, invoke, start_node, connect, shards, lane
):
    client = connect(node := start_node(f"--shards={shards}"), lane=lane, timeout=30)
    put(client, chained([7, 7]))

    def traffic():
        client.match(chained([7, 7, 8]))  # it begins with blocks from before the trace
        client.match(chained([7, 7, 8]), cached=1)  # it waits
        client.match(chained([7, 7, 8, 9]))  # this one comes before the first has stored
        put(client, chained([7, 7, 8, 9, 10])[2:4])
        put(client, chained([7, 7, 8, 9, 10])[4:])  # its reply
        client.match(chained([7, 7, 8, 9, 10, 11]))
        put(client, named("abc"))  # nobody has asked for these
        client.match(named("bcd"), held=np.zeros(3, bool))  # the engine has the first block itself

    report, lines = record(node.address, traffic)
    assert lines == [
        {"hash_ids": [0, 1, 2], "hits": 2, "matches": 2, "delay": 1},
        {"hash_ids": [0, 1, 2, 3], "hits": 2, "pending": True, "output_ids": [4]},
        {"hash_ids": [0, 1, 2, 3, 4, 5], "hits": 5},
        {"hash_ids": [6, 7, 8], "hits": 0, "matches": 0},
        {"hash_ids": [7, 8, 9], "hits": 2},
    ]
    replayed = json.loads(invoke("replay", report["trace"], "-t", node.address, "--json").stdout)
    assert replayed["prefix_hit_rate"] == replayed["unlimited_hit_rate"] == 13 / 19
    assert report["prefix_hit_rate"] == 13 / 19


def test_ctrl_c_ends_with_a_whole_file_that_gives_nothing_away(
    kvstore, start_node, connect, tmp_path
):
    node, path = start_node(), tmp_path / "secret-name.jsonl.gz"
    process = kvstore.start("trace", path, "--target", node.address)
    assert process.stderr.readline().startswith("Recording")
    client = connect(node, timeout=30)
    client.match(keys := chained([123456, 654321]))
    put(client, keys, 512)
    client.match(keys)
    process.send_signal(signal.SIGINT)
    out, _ = process.communicate()
    assert process.returncode == 0 and "2 requests" in out and "50.0%" in out
    assert kvstore.run(*out.splitlines()[-1].split()[2:]).returncode == 0  # the next command
    assert b"secret" not in path.read_bytes()
    lines = [json.loads(line) for line in gzip.decompress(path.read_bytes()).splitlines()]
    assert [line | {"timestamp": 0} for line in lines] == [
        {"timestamp": 0, "hash_ids": [0, 1], "hits": hits} for hits in (0, 2)
    ]
    assert read_trace(path).recorded_hit_rate == 0.5


def test_a_file_is_replaced_only_if_asked_and_once_the_trace_has_begun(
    invoke, start_node, tmp_path
):
    (path := tmp_path / "trace.jsonl").write_text("mine")
    flags = "trace", path, "--target", (node := start_node()).address, "--duration=1"
    assert "exists; choose another name" in str(invoke(*flags).exception)
    assert "cannot write" in str(invoke("trace", tmp_path / "no/file", *flags[2:]).exception)
    assert "not a time" in invoke(*flags, "--duration=soon").output
    assert path.read_text() == "mine"
    assert "nothing to replay" in invoke(*flags, "--force").stdout
    node.kill()
    path.write_text("mine")
    assert "no node answers" in str(invoke(*flags, "--force").exception)
    assert path.read_text() == "mine"


def test_tenants_need_the_admin_token_and_share_no_blocks(
    record, invoke, start_node, connect, secrets, monkeypatch, tmp_path
):
    node = start_node(*secrets.tenants)
    clients = [connect(node, token=token, timeout=30) for token in (secrets.a, secrets.b)]
    monkeypatch.setenv("KVSTORE_TOKEN", secrets.a)
    refused = invoke("trace", tmp_path / "refused", "--target", node.address)
    assert "needs the admin token" in str(refused.exception)
    assert not (tmp_path / "refused").exists()

    def traffic():
        for length, client in enumerate(clients, 1):
            client.match(chain(length))

    monkeypatch.setenv("KVSTORE_TOKEN", secrets.admin)
    assert [line["hash_ids"] for line in record(node.address, traffic)[1]] == [[0], [1, 2]]
    assert record(node.address, traffic, "--tenant=b")[1] == [{"hash_ids": [0, 1], "hits": 0}]


def test_a_reader_that_falls_behind_costs_bounded_memory_and_is_told(record, start_node, connect):
    client, keys = connect(node := start_node(), timeout=30), chain(protocol.MAX_KEYS)
    fit = MAX_LOG_BYTES // (8 * len(keys)) - 1
    report, lines = record(
        node.address, lambda: [client.match(keys) for _ in range(fit + 3)], keeping_up=False
    )
    assert report["gaps"] == [f"{node.address} dropped 3 calls that were not read in time"]
    assert (report["exit_code"], lines[0]["matches"]) == (1, fit)


def test_matches_that_went_to_nodes_outside_the_target_are_a_gap(
    record, start_node, connect, monkeypatch
):
    monkeypatch.setattr(command, "_REPORTS_S", 0)
    nodes = [start_node() for _ in range(2)]
    client = connect(",".join(node.address for node in nodes), timeout=30)
    monkeypatch.setattr("kvstore_client.routing.probed.ProbedNode.note_traced", lambda *_: None)
    report, _ = record(nodes[0].address, lambda: client.match(chain(3)))
    assert report["exit_code"] == 1 and "never reported whole" in report["gaps"][0]


def test_a_second_trace_is_refused_and_a_lost_log_or_node_is_a_gap(start_node):
    node, dialer = start_node(), Dialer.of()
    with open_membership(node.address, dialer, always_probe=True) as membership:
        first, second = Tracer(membership), Tracer(membership)
        first.begin()
        with pytest.raises(TraceRefusedError, match="another trace is being recorded"):
            second.begin()
        second.close()
        first.read()
        assert not list(first.gaps())
        first.close()  # as the node does when nobody reads
        first.read()
        node.kill()
        first.read()
        lost, last = first.gaps()
    assert "lost what it had noted once" in lost and "did not give its last calls" in last


def test_a_report_is_left_out_unless_it_is_sound_and_of_this_trace(start_node):
    with open_membership(start_node().address, Dialer.of(), always_probe=True) as membership:
        earlier = time.time()
        (tracer := Tracer(membership)).begin()
        now = time.time()
        reports = (earlier, 1), (now + 1000, 1), (np.nan, 1), (now, 4), (now, 3)
        page = pack([(chain(3).digests, Kind.MATCH, at, hits, 1, 0, 0) for at, hits in reports])
        hello = pb.HelloRequest(protocol=protocol.VERSION, traced=page)
        assert membership.up[0].call(protocol.HELLO, hello, Deadline(30))
        assert [event.hits for event in tracer.read()] == [3]


def test_a_replay_on_a_cluster_keeps_its_number_of_copies(invoke, start_node, connect, write_trace):
    target = ",".join(start_node("--ram=4MiB").address for _ in range(2))
    put(connect(target, replicas=2, timeout=30), chained([1]))
    flags = "--target", target, "--block-size=4096", "--json"
    report = json.loads(invoke("replay", write_trace([[1, 2, 3]]), *flags).stdout)
    assert (report["capacity_blocks"], report["blocks_after"]) == (1024, 2 * 4)


def test_a_long_recording_writes_as_it_goes_and_puts_late_events_in_their_place():
    lines = []
    recording = Recording(lambda text: lines.append(json.loads(text)), began=1000)

    def match(key, time):
        return Event(np.array([key], np.uint64), Kind.MATCH, time)

    recording.add([match(5, 1002)])
    recording.advance(1003)
    recording.add([match(6, 1001)])
    recording.advance(1020)
    recording.add([match(5, 1030)])
    assert not lines
    recording.advance(1100)
    recording.add([match(5, 1001)])  # too late for its place, and for the line that it repeats
    assert len(lines) == 2
    recording.advance()
    assert lines == [
        {"timestamp": 1000, "hash_ids": [0], "hits": 0},
        {"timestamp": 2000, "hash_ids": [1], "hits": 0, "matches": 2},
        {"timestamp": 30_000, "hash_ids": [1], "hits": 0, "pending": True},
    ]
