"""The command against stand-in servers. tests/engines/test_load.py has real ones."""

import asyncio
import json
import time
from dataclasses import replace

import pytest

from kvstore import Keys, Namespace
from kvstore_cli.load import paper, setups
from kvstore_cli.load.http_sender import HttpSender, RequestTemplate
from kvstore_cli.load.records import GAVE_UP, Log
from kvstore_cli.load.users import Request
from tests.cli.load.fake_engine import event, whole_reply

QUICK = "load", "--interval=0.3", "--context=100", "--reply=5", "--hold=0", "--users=3"
KEY = "sk-only-for-the-engines"


def test_both_sides_run_on_the_same_engines(kvstore, start_engine, tmp_path):
    engines = [start_engine(model="<b>[red]tiny", key=KEY) for _ in range(2)]
    urls = engines[0].url, f"{engines[1].url}/v1/"
    flags = "--max-users=3", "--latency=30", "-o", tmp_path / "run", "--endpoint", *urls
    result = kvstore.run(*QUICK, *flags, KVSTORE_ENDPOINT_KEY=f"{KEY}\n")
    assert result.returncode == 0, result.stderr
    text, page = (tmp_path / "run.json").read_text(), (tmp_path / "run.html").read_text()
    ran = json.loads(text)
    assert not ran["gpus_modelled"] and "modelled" not in result.stdout + page
    assert "<b>[red]tiny" in result.stdout and "&lt;b&gt;[red]tiny" in page
    assert KEY not in text + page + result.stdout + result.stderr
    assert f"kvstore clear --salt {ran['salt']}" in ran["left_behind"]
    for side in "without_store", "with_store":
        figures = ran["steps"][0][side]
        assert (figures["requests"], figures["failures"]) == (3, {})
        assert figures["hit_rate"]["all"] == pytest.approx(0.08, rel=0.15)

    for engine in engines:
        bodies = [body for _, body in engine.requests]
        assert {body["cache_salt"] for body in bodies} == {ran["salt"]}
        unsaved, saved = (
            {tuple(b["prompt"][:50]) for b in bodies if b.get("kv_transfer_params") == params}
            for params in ({"kvstore_save": False}, None)
        )
        assert len(unsaved) == len(saved) == 3 and not unsaved & saved


@pytest.mark.parametrize("token", ["admin", "a"])
def test_the_runs_blocks_are_cleared_if_the_token_may(
    start_engine, start_node, connect, secrets, monkeypatch, token
):
    node = start_node(*secrets.tenants)
    monkeypatch.setenv("KVSTORE_TOKEN", getattr(secrets, token))
    monkeypatch.setattr(setups, "_SAVE_S", 0)
    client, report = connect(node, token=secrets.a), {"steps": [{}]}
    real = setups.RealEngines([f"{start_engine().url}/v1"], [], None, node.address)
    with real.running(replace(paper.WORKLOAD, context_tokens=100, turn_tokens=8), report, print):
        salts = report["salt"], "a user's"
        keys = Keys.join(Namespace("tiny", "uint8", 1, salt=salt).keys([1]) for salt in salts)
        assert client.put(keys, [b"the run's", b"another"]).all()
    assert client.contains(keys).tolist() == [token != "admin", True]
    assert bool(report["left_behind"]) == (token != "admin")


def ask(engine, count=1, latency_s=30):
    workload = replace(paper.WORKLOAD, context_tokens=100, turn_tokens=8, latency_s=latency_s)
    sender, log = HttpSender(RequestTemplate(workload, 0)), Log()
    sender.set_url(f"{engine.url}/v1")
    sender.submit([Request(time.monotonic(), 0, user, 0) for user in range(count)])
    while len(log.samples) < count:
        time.sleep(0.01)
        log.add(sender.collect())
    asyncio.run_coroutine_threadsafe(sender._session.close(), sender.loop).result()
    sender.loop.call_soon_threadsafe(sender.loop.stop)
    return log.samples


def test_no_request_waits_for_an_answer(start_engine):
    def after_all_have_come(body):
        while len(engine.requests) < 120:
            time.sleep(0.01)
        return whole_reply(body)

    engine = start_engine(reply=after_all_have_come)
    assert {(each.failure, each.reply_tokens) for each in ask(engine, 120)} == {("", 256)}


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (event({"choices": [{}]}), "ended early"),
        (event({"error": {"message": "out of\x1b memory"}}), "out of\\u001b memory"),
        ("data: [DONE]\n\n", "no tokens"),
        ("data: <html>\n\n", "not in the OpenAI format"),
        ("data: " + "x" * (1 << 21), "Got more than"),
    ],
    ids=range(5),
)
def test_a_broken_reply_is_a_failure_with_a_cause(start_engine, reply, cause):
    (sample,) = ask(start_engine(reply=lambda _: reply))
    assert cause in sample.failure and sample.first_token_s == float("inf")


def test_a_user_gives_up_on_a_silent_engine(start_engine):
    (sample,) = ask(start_engine(reply=lambda _: time.sleep(0.5) or ""), latency_s=0.01)
    assert sample.failure == GAVE_UP


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"key": KEY}, "status 401; put the engine's API key in KVSTORE_ENDPOINT_KEY"),
        ({"model": "other"}, "serves other, not 'tiny'"),
        ({"most_tokens": 64}, "lower --context"),
    ],
)
def test_an_engine_that_cannot_serve_the_run_is_named(
    invoke, start_engine, tmp_path, options, cause
):
    good, bad = start_engine(), start_engine(**options)
    result = invoke(*QUICK, "-o", tmp_path, "--endpoint", good.url, "--baseline-endpoint", bad.url)
    assert cause in str(result.exception) and bad.url in str(result.exception)
    assert not good.requests and not list(tmp_path.iterdir())
