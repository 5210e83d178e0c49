"""What a request may have kept, under vLLM's own scheduler. See vllm_stand_in.py."""

import json
import time

import pytest

from kvstore_client.engines.warming import Prefix, keep_once_saved
from kvstore_client.local import LocalNode
from tests.blocks import eventually
from tests.engines.vllm_models import new_prompt
from tests.engines.vllm_stand_in import BLOCK_TOKENS

KEEP = {"kvstore_keep": {"name": "manual", "seconds": 3600}}


@pytest.fixture
def client(store):
    with store.client() as client:
        yield client
        client.release("manual")


def reply(engine, prompt, parameters):
    return json.loads(json.dumps(engine.generate(prompt, 1, parameters).kv_transfer_params))


@pytest.mark.parametrize("cached_in", ["nowhere", "the engine", "the store"])
@pytest.mark.parametrize("options", [{}, {"ranks": 2, "window": 40}], ids=str)
def test_the_kept_blocks_are_all_that_a_request_needs(stand_in, store, client, options, cached_in):
    engine = stand_in(store.address, "kv_both", {"always_load": True}, **options)
    prompt = new_prompt(20 * BLOCK_TOKENS + 1)
    if cached_in != "nowhere":
        engine.generate(prompt, 1, {"kvstore_save": cached_in == "the store"})
        engine.settle()
    if cached_in == "the store":
        engine.forget()
    prefix = Prefix.from_json(reply(engine, prompt, {"kvstore_keys": True})["kvstore_keys"])
    engine.forget()
    assert client.keeps() == []
    assert keep_once_saved(client, prefix, 3600, "manual", 0).tokens == 20 * BLOCK_TOKENS
    store.keep_only(prefix.keys)
    assert engine.generate(prompt[:-1] + new_prompt(5)).computed_tokens == 5
    engine.settle()


def test_a_request_keeps_nothing_by_default(stand_in, store, client):
    engine = stand_in(store.address)
    assert "allow_keep" in reply(engine, new_prompt(100), KEEP)["kvstore_keep"]["error"]
    engine.settle()
    assert client.keeps() == []


def test_a_request_keeps_its_prompt_where_that_is_allowed(stand_in, store, client):
    engine = stand_in(store.address, "kv_both", {"allow_keep": True}, ranks=2)
    for asked, length, cause in (
        ({"kvstore_keep": True}, 100, "must be like"),
        ({"kvstore_keep": {"name": 1, "seconds": 1}}, 100, "name"),
        ({"kvstore_keep": {"name": "a", "seconds": "1h"}}, 100, "seconds"),
        (KEEP | {"kvstore_save": False}, 100, "opted out"),
        (KEEP, BLOCK_TOKENS, "too short"),
    ):
        assert cause in reply(engine, new_prompt(length), asked)["kvstore_keep"]["error"]
    assert reply(engine, new_prompt(100), KEEP) == {
        "kvstore_keep": {"state": "pending", "tokens": 96}
    }
    engine.settle()
    (keep,) = eventually(client.keeps)
    assert (keep.name, keep.model, keep.kept_blocks) == ("manual", "stand-in", 4 * 6)  # KV heads


def test_the_next_request_of_a_name_is_told_how_the_last_one_ended(stand_in):
    def outcome(prompt, name):
        asked = {"kvstore_keep": {"name": name, "seconds": 3600}}
        previous = reply(engine, prompt, asked)["kvstore_keep"].get("previous", {})
        engine.settle()
        return previous.get("state") != "pending" and previous

    with LocalNode("--ram=64MiB", "--keep-quota=8KiB") as node:
        engine = stand_in(node.address, "kv_both", {"allow_keep": True})
        short, long = new_prompt(BLOCK_TOKENS + 1), new_prompt(60 * BLOCK_TOKENS)
        kept = eventually(lambda: outcome(short, "short"))
        assert kept.pop("until") == pytest.approx(time.time() + 3600, abs=60)
        assert kept == {"state": "kept", "tokens": BLOCK_TOKENS}
        assert "quota of 8.0 KiB" in eventually(lambda: outcome(long, "long"))["error"]
