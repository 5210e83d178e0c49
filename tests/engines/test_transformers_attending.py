"""`AttendingModel` against real nodes. Every answer is compared with the model's own `generate`."""

import contextlib
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import peft
import pytest
import torch
from transformers.models.llama import modeling_llama

from examples import demo_llm
from kvstore import cgroups
from kvstore_client import Client
from kvstore_client.engines.transformers import AttendingModel, UnsupportedModelError, Usage, costs
from kvstore_client.engines.transformers.caches import PrefillCache
from kvstore_client.engines.transformers.layer_blocks import LayerBlocks
from kvstore_client.local import LocalNode
from tests.blocks import figures
from tests.client.cluster.nodes import sees, start_nodes, target
from tests.engines.transformers_models import prompt, tiny
from tests.nodes import frozen

pytestmark = pytest.mark.usefixtures("one_thread")

BLOCK, CHUNK = 16, 64
GREEDY = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}


@pytest.fixture(scope="module")
def client():
    with LocalNode("--ram", "128MiB") as node, Client(node.address, timeout=20) as client:
        yield client


class Checked:
    """Calling it generates with and without the store, and returns what the store did."""

    def __init__(self, model, client, salt="", **options):
        self.model, self._salt = model, salt
        options = {"kv": "store", "block_tokens": BLOCK, "chunk_tokens": CHUNK} | options
        self.attending = AttendingModel(model, client, **options)

    def __call__(self, ids, save=True, streamer=None, tolerance=1e-4, **arguments):
        arguments = GREEDY | arguments
        torch.manual_seed(0)
        got = self.attending.generate(
            ids, salt=self._salt, save=save, streamer=streamer, **arguments
        )
        torch.manual_seed(0)
        expected = self.model.generate(ids, **arguments)
        torch.testing.assert_close(got.logits[0], expected.logits[0], atol=tolerance, rtol=0)
        if tolerance <= 1e-3:
            torch.testing.assert_close(got.logits, expected.logits, atol=tolerance, rtol=0)
            assert torch.equal(got.sequences, expected.sequences)
        return self.attending.last


@pytest.fixture
def checked(client, request):
    return lambda model, **options: Checked(model, client, request.node.name, **options)


class MidAnswer:
    """A streamer that does something once the first new token is out."""

    def __init__(self, action):
        self._action, self.calls = action, 0

    def put(self, _):
        self.calls += 1
        if self.calls == 2:
            self._action()

    def end(self):
        pass


@pytest.fixture
def keys_seen(monkeypatch):
    """The keys of each match."""
    seen, match = [], Client.match
    monkeypatch.setattr(Client, "match", lambda c, k, **o: seen.append(k) or match(c, k, **o))
    return seen


def left(tokens, saved=0):
    return Usage(0, saved, remote_tokens=tokens)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "qwen3_moe", "phi3", "gpt2"])
def test_a_prompt_left_in_the_store_gives_the_same_logits(checked, family):
    first, second = checked(tiny(family)), checked(tiny(family))
    assert first(prompt(150)) == left(144, saved=144)
    assert second(prompt(150)) == left(144)
    assert second(prompt(200)) == left(192, saved=48)
    assert first(torch.cat([prompt(40), prompt(30, seed=1)], 1)) == left(64, saved=32)
    assert first(prompt(300), save=False) == left(192)
    assert first(prompt(BLOCK)) == Usage(0, 0)


def test_loading_and_leaving_share_their_blocks(checked):
    loading, leaving = checked(tiny(), kv="engine"), checked(tiny())
    assert loading(prompt(70)) == Usage(0, 64)
    assert leaving(prompt(150)) == left(144, saved=80)
    assert loading(prompt(170)) == Usage(144, 16)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.1), (torch.float16, 0.01)])
def test_sixteen_bit_models(checked, dtype, tolerance):
    assert checked(tiny().to(dtype))(prompt(150), tolerance=tolerance) == left(144, saved=144)


def test_other_ways_to_generate(checked):
    model = checked(tiny())
    assert model(prompt(100), num_beams=3) == left(96, saved=96)
    assert model(prompt(100), do_sample=True, num_return_sequences=2) == left(96)
    assert model(prompt(100), guidance_scale=2.0) == Usage(96, 0)
    lora = peft.LoraConfig(target_modules=["k_proj"], init_lora_weights=False)
    assert checked(peft.get_peft_model(tiny(), lora).eval())(prompt(100)) == left(96, saved=96)


@pytest.mark.parametrize("kv", ["store", "auto"])
def test_under_autocast(checked, kv):
    plain = tiny()
    with torch.autocast("cpu"):
        model = checked(plain, kv=kv)
        assert model(prompt(150), tolerance=0.1).saved_tokens == 144
        assert 144 in model(prompt(150), tolerance=0.1)


def test_a_reply_in_which_the_model_would_drop_its_cache_is_loaded(checked):
    model = checked(tiny("phi3", original_max_position_embeddings=60))
    assert model(prompt(50)) == left(48, saved=48)
    assert model(prompt(58), max_new_tokens=6) == Usage(48, 0)


def test_the_engine_never_holds_more_than_a_chunk(checked, monkeypatch):
    model = checked(tiny(max_position_embeddings=2048), chunk_tokens=320)
    ids = torch.cat([prompt(500, seed) for seed in range(3)], 1)
    cached, read, update, read_blocks = [], [], PrefillCache.update, LayerBlocks.read

    def noting_update(*arguments):
        cached.append((pair := update(*arguments))[0].shape[2])
        return pair

    def noting_read(*arguments):
        read.append(len(blocks := read_blocks(*arguments)) * BLOCK)
        return blocks

    monkeypatch.setattr(PrefillCache, "update", noting_update)
    monkeypatch.setattr(LayerBlocks, "read", noting_read)
    assert model(ids) == left(1488, saved=1488)
    assert max(cached) == max(read) == 320
    del cached[:], read[:]
    assert model(ids) == left(1488)
    assert max(cached) == 1500 - 1488 + 3 and not read


def test_a_long_pass_has_no_large_array_of_scores(checked):
    """The heap keeps such arrays' holes, so the engine would grow with the document."""
    model = checked(tiny(max_position_embeddings=2048), chunk_tokens=960)
    ids = torch.cat([prompt(500, seed) for seed in range(4)], 1)
    sizes = []

    class Noting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            if torch.is_tensor(result := function(*arguments, **options or {})):
                sizes.append(result.nbytes)
            return result

    with Noting():
        model.attending.generate(ids, max_new_tokens=1)
    assert max(sizes) <= 4 << 20
    assert model(ids) == left(1984, saved=1984)


def test_its_cache_cannot_be_used_again_and_the_model_is_left_as_it_was(checked):
    model = checked(plain := tiny())
    output = model.attending.generate(prompt(50), **GREEDY)
    with pytest.raises(ValueError, match="lacks its prompt"):
        plain.generate(output.sequences, past_key_values=output.past_key_values, max_new_tokens=1)
    with pytest.raises(ZeroDivisionError):
        model(prompt(50), streamer=MidAnswer(lambda: 1 / 0))
    with ThreadPoolExecutor() as threads, pytest.raises(RuntimeError, match="busy on another"):
        model(prompt(50), streamer=MidAnswer(lambda: threads.submit(model, prompt(50)).result()))
    assert plain.config._attn_implementation == "sdpa"


def test_a_pass_on_another_thread_never_runs_without_its_mask(checked):
    model, ids = checked(plain := tiny()), prompt(20)
    inputs = {"input_ids": ids, "attention_mask": (torch.arange(20) > 5).long()[None]}
    masked, ended, passes = threading.Event(), threading.Event(), []

    def pause(*_):
        if threading.current_thread() is not threading.main_thread():
            masked.set()
            ended.wait(10)

    def begin_a_pass():
        plain.model.layers[0].register_forward_pre_hook(pause)
        passes.append(threads.submit(plain, **inputs))
        passes[0].add_done_callback(lambda _: masked.set())
        masked.wait(10)

    with ThreadPoolExecutor() as threads:
        model(prompt(50), streamer=MidAnswer(begin_a_pass))
        ended.set()
    with pytest.raises(RuntimeError, match="busy on another"):
        passes[0].result()


@pytest.mark.parametrize("lost", [[0], [9], [3, 22], [23]])
def test_blocks_that_go_in_the_middle_of_an_answer_are_computed_again(
    checked, client, keys_seen, lost
):
    model = checked(tiny())
    model(prompt(200))
    streamer = MidAnswer(lambda: client.delete(keys_seen[0][lost]))
    assert model(prompt(200), streamer=streamer) == left(192, saved=BLOCK * len(lost))
    assert streamer.calls == 1 + GREEDY["max_new_tokens"]
    assert client.contains(keys_seen[0]).all()


@pytest.mark.parametrize("lost", [0, 1, 9])
def test_a_block_that_goes_while_the_others_load(checked, client, keys_seen, monkeypatch, lost):
    model, restore = checked(tiny(), kv="engine"), LayerBlocks.restore
    model(prompt(200))

    def lose_and_restore(*arguments):
        client.delete(keys_seen[0][[lost]])
        return restore(*arguments)

    monkeypatch.setattr(LayerBlocks, "restore", lose_and_restore)
    assert model(prompt(200)) == Usage(lost // 2 * BLOCK, 192 - lost // 2 * BLOCK)


@pytest.mark.parametrize("fault", ["dies", "freezes"])
def test_the_only_node_fails_in_the_middle_of_an_answer(start_node, connect, fault):
    model = Checked(tiny(), connect(node := start_node(), timeout=1))
    assert model(prompt(200)) == left(192, saved=192)
    with contextlib.ExitStack() as stack:
        action = node.kill if fault == "dies" else lambda: stack.enter_context(frozen(node))
        assert model(prompt(200), streamer=MidAnswer(action)) == left(0)


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_node_of_a_cluster_dies_in_the_middle_of_an_answer(connect, replicas):
    with contextlib.ExitStack() as stack:
        nodes = start_nodes(stack, [[]] * 3)
        sees(store := connect(target(nodes), replicas=replicas, timeout=20), nodes)
        model = Checked(tiny(), store, block_tokens=2)
        assert model(prompt(200)) == left(198, saved=198)
        fullest = max(nodes, key=lambda node: store.stats()[node.address]["blocks"])
        usage = model(prompt(200), streamer=MidAnswer(fullest.kill))
    assert usage.remote_tokens == 198 and (usage.saved_tokens > 0) == (replicas == 1)


def test_a_store_that_is_too_small_for_the_prompt(start_node, connect):
    store = connect(start_node("--max-blocks=16"), timeout=20)
    assert Checked(tiny(), store)(prompt(400)).remote_tokens <= 8 * BLOCK


def test_nodes_that_will_not_attend_are_read_from(checked, monkeypatch, caplog):
    (model := checked(tiny()))(prompt(200))
    monkeypatch.setattr(Client, "attend", lambda *_, **__: None)
    with caplog.at_level(logging.WARNING):
        assert model(prompt(200)) == left(192)
    assert "the blocks are read instead" in caplog.text


def test_the_choice_follows_the_rates_the_reply_and_the_memory(checked, monkeypatch):
    model = checked(tiny(), kv="auto")
    assert model(prompt(200)) == Usage(0, 192)  # there is nothing to leave yet
    assert 192 in model(prompt(200))  # either way, by real measurements
    measured = model.attending._rates
    assert min(measured.trip_s, measured.on_device.one_token_s) > 0

    def rates(read_s):
        scan, device = costs.PassCost(1.0, 0.0), costs.PassCost(0.1, 0.0)
        model.attending._rates = replace(measured, read_s=read_s, on_nodes=scan, on_device=device)

    rates(read_s=10)
    assert model(prompt(200)) == left(192)
    assert model(prompt(200), max_new_tokens=20) == Usage(192, 0)
    model.attending.reply_tokens = 5
    assert model(prompt(200), max_new_tokens=20) == left(192)
    rates(read_s=2)
    assert model(prompt(200)) == Usage(192, 0)
    cache_bytes = 204 * 2 * 2 * 2 * 16 * 4
    assert checked(tiny(), kv="auto", max_cache_bytes=cache_bytes - 1)(prompt(200)) == left(192)
    monkeypatch.setattr(cgroups, "memory_limits", lambda: [cgroups.Limit(cache_bytes, 1 << 30)])
    assert model(prompt(200)) == left(192)


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("mistral", {}, "full attention in every layer"),
        ("qwen3_next", {}, "full attention in every layer"),
        ("llava", {}, "only for models of text"),
        ("deepseek_v3", {}, "one shape|other than what it caches"),
        ("bloom", {}, "attention interface"),
        ("gemma2", {"layer_types": ["full_attention"] * 2}, "takes softcap"),
        ("gpt_oss", {"layer_types": ["full_attention"] * 2}, "takes s_aux"),
    ],
)
def test_models_with_another_attention_are_refused(client, family, changes, reason):
    model = tiny(family, **changes)
    own = model.config._attn_implementation
    with pytest.raises(UnsupportedModelError, match=reason):
        AttendingModel(model, client)
    assert model.config._attn_implementation == own


def test_an_attention_that_only_its_numbers_give_away_is_refused(client, monkeypatch):
    own = modeling_llama.eager_attention_forward
    monkeypatch.setattr(
        modeling_llama, "eager_attention_forward", lambda m, q, *a, **o: own(m, -q, *a, **o)
    )
    (model := tiny()).set_attn_implementation("eager")
    with pytest.raises(UnsupportedModelError, match="not the plain, causal kind"):
        AttendingModel(model, client)


def test_bad_settings_are_named(client):
    for options, message in [
        ({"kv": "node"}, "kv must be one of auto, store, engine"),
        ({"block_tokens": 0}, "from 1 to chunk_tokens"),
        ({"block_tokens": 2048, "chunk_tokens": 2048}, "past the limit"),
    ]:
        with pytest.raises(ValueError, match=message):
            AttendingModel(tiny(), client, **options)
    with pytest.raises(UnsupportedModelError, match="not 'float64'"):
        AttendingModel(tiny().double(), client)


def test_smollm2_answers_about_a_document_that_it_does_not_hold(client):
    tokenizer, model = demo_llm.load(demo_llm.MODEL)
    ids = demo_llm.question(tokenizer, crates=40)["input_ids"]
    stored, answer = (
        (ids.shape[1] - 1) // 64 * 64,
        Checked(model, client, block_tokens=64, chunk_tokens=320),
    )
    before = figures(client)["stored_bytes"]
    assert answer(ids, tolerance=1e-3, max_new_tokens=12) == left(stored, saved=stored)
    assert figures(client)["stored_bytes"] - before == stored * 46_080
