"""The connector's `codec`. The stand-in's forward pass checks every byte that it reads."""

import pytest

from kvstore_client.buffers import staging
from kvstore_client.engines.warming import Prefix, keep_once_saved
from tests.blocks import eventually
from tests.engines.vllm_models import new_prompt

pytestmark = pytest.mark.usefixtures("one_thread")

CODEC = {"codec": "lossless"}
WIDE = {"ranks": 2, "engine_options": {"block_size": 64}}


@pytest.fixture
def start(stand_in, store):
    def start(settings, **options):
        settings = {"always_load": True, **settings}
        return stand_in(store.address, "kv_both", settings, kv_heads=2, head_size=64, **options)

    return start


@pytest.mark.parametrize("on_device", [False, True], ids=["host", "as on a GPU"])
@pytest.mark.parametrize("window", [None, 40])
def test_the_same_kv_comes_back_from_fewer_bytes(start, store, monkeypatch, on_device, window):
    def serve(engine):
        with store.traffic() as traffic:
            answer = engine.generate(prompt)
            engine.settle()
        assert engine.stats["failed_self_tests"] == engine.stats["failed_loads"] == 0
        return answer.computed_tokens, traffic.stored

    monkeypatch.setattr(staging, "needs_staging", lambda _: on_device)
    prompt = new_prompt(5 * 64 + 3)
    _, plain_bytes = serve(start({}, window=window))
    computed, coded_bytes = serve(start(CODEC, window=window))
    assert computed == len(prompt), "blocks without the codec must miss"
    assert 0 < coded_bytes < plain_bytes
    assert serve(start(CODEC, window=window, **WIDE)) == (3, 0)


def test_a_prefiller_hands_over_only_to_a_decoder_with_its_codec(start):
    prompt = new_prompt(3 * 64 + 8)
    promise = start(CODEC).generate(prompt, 1, {"do_remote_decode": True}).kv_transfer_params
    for decoder, computed in (start(CODEC, **WIDE), 8), (start({}), len(prompt)):
        assert decoder.generate(prompt, 1, promise).computed_tokens == computed
        decoder.settle()
        assert decoder.stats["failed_handovers"] == (computed > 8)


def test_a_prompt_is_kept_by_its_request_and_by_its_keys(start, store):
    engine, prompt = start(CODEC | {"allow_keep": True}), new_prompt(161)
    asked = {"kvstore_keys": True, "kvstore_keep": {"name": "asked", "seconds": 60}}
    reply = engine.generate(prompt, 1, asked).kv_transfer_params
    prefix = Prefix.from_json(reply["kvstore_keys"])
    engine.forget()
    with store.client() as client:
        eventually(client.keeps)
        keep_once_saved(client, prefix, 60, "warmed", 20)
        kept = {keep.name: keep.kept_blocks for keep in client.keeps()}
        assert kept == {"asked": 20, "warmed": 20}
        store.keep_only(prefix.keys)
        assert engine.generate(prompt).computed_tokens == 1
        engine.settle()


@pytest.mark.parametrize("codec", ["zstd", "", True, ["lossless"]], ids=repr)
def test_another_codec_is_refused_at_the_start(start, codec):
    with pytest.raises(ValueError, match="codec must be 'lossless'"):
        start({"codec": codec})
