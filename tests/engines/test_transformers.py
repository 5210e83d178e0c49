"""Real models against a real node. Every answer is compared with the model's own `generate`."""

import functools
import mmap
import shutil
import signal
import sys
import types

import accelerate
import peft
import pytest
import torch
import transformers
from torch.nn.modules import module as torch_module
from transformers.models.llama import modeling_llama

from examples import demo_llm
from kvstore import Namespace
from kvstore_client import Client
from kvstore_client.engines import common
from kvstore_client.engines.transformers import (
    StoredModel,
    UnsupportedModelError,
    Usage,
    naming,
    unsupported,
)
from kvstore_client.engines.transformers.caches import Layout, PrefillCache
from kvstore_client.local import LocalNode
from tests.blocks import figures
from tests.client.test_caches import wait_until_described
from tests.engines.transformers_models import ATTENTION, RECURRENT, prompt, tiny, with_image

pytestmark = pytest.mark.usefixtures("one_thread")

BLOCK = 16
GREEDY = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}


@pytest.fixture(scope="module")
def shared_client():
    with LocalNode("--ram", "64MiB") as node, Client(node.address) as client:
        yield client


class Checked:
    """Calling it generates with and without the store, and returns what the store did."""

    def __init__(self, model, client, salt="", **options):
        self.model, self._salt = model, salt
        self._stored = StoredModel(model, client, block_tokens=BLOCK, **options)

    def __call__(self, *ids, salt="", save=True, tolerance=1e-4, **arguments):
        arguments = GREEDY | arguments
        torch.manual_seed(0)
        got = self._stored.generate(*ids, salt=self._salt + salt, save=save, **arguments)
        torch.manual_seed(0)
        expected = self.model.generate(*ids, **arguments)
        torch.testing.assert_close(got.logits[0], expected.logits[0], atol=tolerance, rtol=0)
        if tolerance <= 1e-4:
            torch.testing.assert_close(got.logits, expected.logits, atol=tolerance, rtol=0)
            assert torch.equal(got.sequences, expected.sequences)
        return self._stored.last


@pytest.fixture
def checked(shared_client, request):
    return lambda model, **options: Checked(model, shared_client, request.node.name, **options)


@pytest.mark.parametrize("family", ATTENTION)
def test_any_stored_prefix_gives_the_same_logits(checked, family):
    first, second = checked(tiny(family)), checked(tiny(family))
    assert first(prompt(70)) == Usage(0, 64)
    assert second(prompt(70)) == Usage(64, 0)
    assert second(prompt(100)) == Usage(64, 32)
    assert first(prompt(100)) == Usage(96, 0)
    assert first(prompt(17)) == Usage(16, 0)  # within a window
    assert first(torch.cat([prompt(40), prompt(30, seed=1)], 1)) == Usage(32, 32)


@pytest.mark.parametrize("family", ["llama", "qwen3_next"])
def test_the_codec_gives_the_same_logits_from_fewer_bytes(start_node, connect, family):
    store, model = connect(start_node(), timeout=20), tiny(family).to(torch.bfloat16)
    logits, stored_bytes = [], [0]
    for codec in None, "lossless":
        stored = StoredModel(model, store, codec=codec)
        for usage in Usage(0, 192), Usage(192, 0):
            output = stored.generate(prompt(200), **GREEDY)
            assert stored.last == usage
        logits.append(torch.stack(output.logits))
        stored_bytes.append(figures(store)["stored_bytes"] - stored_bytes[-1])
    _, plain, coded = stored_bytes
    assert torch.equal(*logits) and coded < 0.9 * plain
    with pytest.raises(ValueError, match="codec must be 'lossless' or else left out, not 'zstd'"):
        StoredModel(model, store, codec="zstd")


def test_a_block_is_each_layers_keys_and_then_its_values(shared_client):
    """Other versions of the adapter read these bytes under the same keys."""
    cache, keys = PrefillCache(), Namespace("order", "any", 1).keys(range(2))
    cache.attended, tensors = {}, torch.randn(3, 2, 1, 4, 3 * BLOCK, 8)
    for layer, pair in enumerate(tensors):
        cache.update(*pair, layer)
    layout = Layout(cache, BLOCK)
    assert shared_client.put(keys, layout.last_blocks(layout.in_order(cache.attended), 2)).all()
    blocks = tensors.split(BLOCK, dim=4)[1:]
    assert shared_client.get(keys) == [block.numpy().tobytes() for block in blocks]


@pytest.mark.parametrize("family", unsupported.RECURRENT_FAMILIES)
def test_recurrent_layers_go_on_from_a_stored_state(checked, family):
    assert family in RECURRENT
    first, second = checked(tiny(family)), checked(tiny(family))
    assert first(prompt(70)) == Usage(0, 64)
    assert second(prompt(100)) == Usage(64, 32)
    assert first(prompt(97)) == Usage(96, 0)
    assert first(prompt(90)) == Usage(64, 16)  # it has those keys and values, but no state there

    def branch(seed):
        return torch.cat([prompt(40), prompt(30, seed)], 1)

    assert first(branch(1)) == Usage(0, 64)
    assert second(branch(2)) == Usage(32, 32)


@pytest.mark.parametrize("family", unsupported.IMAGE_FAMILIES)
def test_another_image_misses_from_its_block_on(checked, family):
    model = checked(tiny(family))
    before = 0 if family == "gemma3" else 32  # its images are always computed from the start

    def call(length, image_seed):
        return model(**with_image(family, prompt(length), at=40, seed=image_seed))

    assert call(90, 0) == Usage(0, 80)
    assert call(90, 0) == Usage(80, 0)
    assert call(110, 0) == Usage(80, 16)
    assert call(90, 1) == Usage(before, 80 - before)
    assert call(60, 0) == Usage(before, 0)  # the last full block ends inside the image
    assert model(prompt(40)).restored_tokens == before


def test_only_full_blocks_count_and_one_token_is_left_to_compute(checked):
    model = checked(tiny())
    assert model(prompt(BLOCK)) == Usage(0, 0)
    assert model(prompt(2 * BLOCK)) == Usage(0, BLOCK)
    assert model(input_ids=prompt(50), save=False) == Usage(BLOCK, 0)
    assert model(prompt(50), attention_mask=torch.ones(1, 50)) == Usage(BLOCK, 2 * BLOCK)


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_next"])
def test_sampling_and_beams(checked, family):
    model = checked(tiny(family))
    assert model(prompt(70), num_beams=3) == Usage(0, 64)
    assert model(prompt(70), num_beams=2) == Usage(64, 0)
    assert model(prompt(70), do_sample=True, num_return_sequences=2) == Usage(64, 0)
    with torch.inference_mode():
        assert model(prompt(70)) == Usage(64, 0)


def test_tokens_and_tls_come_from_the_environment(secure_store, connect, caplog):
    caplog.set_level("DEBUG")
    model = Checked(tiny(), connect(secure_store, lane="tcp"))
    assert model(prompt(40)) == Usage(0, 32)
    with secure_store.refusing():
        assert model(prompt(70)) == Usage(0, 0)
    assert model(prompt(70)) == Usage(32, 32)
    assert "refused the token" in caplog.text
    assert secure_store.token not in caplog.text


def test_a_salt_or_the_model_can_be_cleared_with_its_states(secure_store, connect, tmp_path):
    tiny("lfm2").save_pretrained(folder := tmp_path / "model")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model, ids = Checked(loaded, connect(secure_store)), prompt(40)
    assert model(ids, salt="alice") == model(ids, salt="bob") == Usage(0, 32)
    both = secure_store.figure("blocks")
    assert secure_store.as_admin("clear", "--salt", "alice")["blocks"] == both / 2 > 2
    assert (model(ids, salt="alice"), model(ids, salt="bob")) == (Usage(0, 32), Usage(32, 0))
    assert secure_store.as_admin("clear", "--model", folder)["blocks"] == both


def test_models_that_differ_share_nothing(checked, monkeypatch):
    ids, model = prompt(40), checked(tiny())
    assert model(ids) == Usage(0, 32)
    assert model(ids, salt="alice") == Usage(0, 32)
    for other in (
        tiny(seed=1),
        tiny().bfloat16(),
        tiny().half(),
        tiny(rope_parameters={"rope_type": "default", "rope_theta": 500.0}),
        tiny(quantization_config={"quant_method": "fp8"}),
        tiny(attn_implementation="eager"),
    ):
        assert checked(other)(ids, tolerance=0.1) == Usage(0, 32)
    with torch.autocast("cpu"):
        assert model(ids, tolerance=0.1) == Usage(0, 32)
    with monkeypatch.context() as patch:
        patch.setattr(naming.transformers, "__version__", "99")
        assert model(ids) == Usage(0, 32)
    assert model(ids) == Usage(32, 0)


def test_a_copy_of_a_model_shares_under_the_same_name(checked, tmp_path):
    def load(folder, **options):
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / folder)
        return checked(model, **options)(prompt(40))

    tiny(seed=1).save_pretrained(tmp_path / "first")
    shutil.copytree(tmp_path / "first", tmp_path / "copy")
    (tmp_path / "copy/README.md").write_text("One more file.")
    tiny(seed=2).save_pretrained(tmp_path / "tuned")
    assert load("first") == load("copy") == Usage(0, 32)
    assert load("copy", name=str(tmp_path / "first")) == Usage(32, 0)
    assert load("tuned", name=str(tmp_path / "first")) == Usage(0, 32)


def test_new_weights_at_the_same_path_or_in_place_miss(checked, tmp_path):
    def load():
        return checked(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))

    ids = prompt(40)
    tiny(seed=1).save_pretrained(tmp_path)
    assert [load()(ids), load()(ids)] == [Usage(0, 32), Usage(32, 0)]
    tiny(seed=2).save_pretrained(tmp_path)
    model = load()
    assert model(ids) == Usage(0, 32)

    weight = model.model.model.layers[0].self_attn.k_proj.weight
    original = weight.detach().clone()
    weight.data[3, 5] += 1  # which torch does not count as a write
    assert model(ids) == Usage(0, 32)
    with torch.no_grad():
        weight.copy_(weight.flip(0))  # which leaves its sum as it was
    assert model(ids) == Usage(0, 32)
    weight.data.copy_(original)
    assert model(ids) == Usage(32, 0)


def lora(**changes):
    targets = ["k_proj", "v_proj"]
    return peft.LoraConfig(
        target_modules=targets, init_lora_weights=False, task_type="CAUSAL_LM", **changes
    )


@pytest.mark.parametrize("wrapped", [True, False])
def test_a_lora_is_known_by_its_content_and_state(checked, wrapped):
    def adapted(seed, **changes):
        model = tiny()
        torch.manual_seed(seed)
        if wrapped:
            return peft.get_peft_model(model, lora(**changes)).eval()
        model.add_adapter(lora(**changes))
        return model.eval()

    miss, hit, model = Usage(0, 32), Usage(32, 0), adapted(1)
    layers = [module for module in model.modules() if hasattr(module, "lora_A")]

    def use(which):
        return checked(which)(input_ids=prompt(40))

    assert [use(tiny()), use(model), use(adapted(1))] == [miss, miss, hit]
    assert [use(adapted(2)), use(adapted(1, lora_alpha=32))] == [miss, miss]

    running = checked(model)
    for change in (
        lambda layer: layer.enable_adapters(False),
        lambda layer: (layer.enable_adapters(True), layer.set_scale("default", 0.5)),
        lambda layer: layer.lora_B["default"].weight.data.normal_(std=0.1),
        lambda layer: layer.merge(),
    ):
        for layer in layers:
            change(layer)
        assert [running(input_ids=prompt(40)) for _ in range(2)] == [miss, hit]


def test_switching_between_loaded_adapters(checked):
    model = peft.get_peft_model(tiny(), lora())
    model.add_adapter("second", lora())
    running = checked(model.eval())
    for name, restored in ("default", 0), ("second", 0), ("default", 32):
        model.set_adapter(name)
        assert running(input_ids=prompt(40)).restored_tokens == restored


PADDED = torch.cat([torch.zeros(1, 5, dtype=torch.long), prompt(35)], 1)


@pytest.mark.parametrize(
    ("reason", "arguments"),
    [
        ("exactly one prompt", {"input_ids": torch.cat([prompt(40), prompt(40, 1)])}),
        ("padded", {"input_ids": PADDED}),
        ("padded", {"attention_mask": (PADDED != 0).long()}),
        ("position_ids", {"position_ids": torch.arange(40)[None] * 2}),
        ("inputs_embeds", {"input_ids": None, "inputs_embeds": torch.ones(1, 40, 64)}),
        ("output_hidden_states", {"output_hidden_states": True}),
        ("default cache", {"cache_implementation": "static"}),
        ("default cache", {"use_cache": False}),
        ("prefill_chunk_size", {"prefill_chunk_size": 8}),
        ("assisted", {"prompt_lookup_num_tokens": 2}),
    ],
)
def test_other_calls_run_without_the_store_and_say_why(checked, caplog, reason, arguments):
    model = checked(tiny())
    model(prompt(40))
    assert reason in model(**{"input_ids": prompt(40)} | arguments).bypassed
    assert reason in caplog.text


def doubled(function):
    return functools.wraps(function)(lambda *args: function(*(*args[:-1], 2 * args[-1])))


def double_input(module, args):
    return (2 * args[0],) if isinstance(module, modeling_llama.LlamaMLP) else None


def double_output(module, _, output):
    return 2 * output if isinstance(module, modeling_llama.LlamaMLP) else None


class Steering(accelerate.hooks.ModelHook):
    def post_forward(self, module, output):
        return 2 * output


def hook_of_accelerate(mlp, _):
    accelerate.hooks.add_hook_to_module(mlp, accelerate.hooks.AlignDevicesHook("cpu"))
    accelerate.hooks.add_hook_to_module(mlp, Steering(), append=True)


def patch_under_accelerate(mlp, _):
    mlp.forward = doubled(mlp.forward)
    accelerate.hooks.add_hook_to_module(mlp, accelerate.hooks.AlignDevicesHook("cpu"))


ADDED_CODE = {
    "hook": lambda mlp, _: mlp.register_forward_hook(double_output),
    "pre-hook": lambda mlp, _: mlp.register_forward_pre_hook(double_input),
    "global hook": lambda _, patch: patch.setitem(
        torch_module._global_forward_hooks, -1, double_output
    ),
    "global pre-hook": lambda _, patch: patch.setitem(
        torch_module._global_forward_pre_hooks, -1, double_input
    ),
    "forward": lambda mlp, patch: patch.setattr(mlp, "forward", doubled(mlp.forward)),
    "another's forward": lambda mlp, patch: patch.setattr(
        mlp, "forward", tiny(seed=1).model.layers[0].mlp.forward
    ),
    "class": lambda mlp, patch: patch.setattr(type(mlp), "forward", doubled(type(mlp).forward)),
    "function": lambda _, patch: patch.setattr(
        modeling_llama, "apply_rotary_pos_emb", lambda q, k, *_: (q, k)
    ),
    "accelerate": hook_of_accelerate,
    "under accelerate": patch_under_accelerate,
}


@pytest.mark.parametrize("kind", ADDED_CODE)
def test_a_call_with_a_hook_or_a_patch_runs_without_the_store(checked, monkeypatch, kind):
    model, ids = checked(tiny()), prompt(40)
    assert model(ids) == Usage(0, 32)
    ADDED_CODE[kind](model.model.model.layers[0].mlp, monkeypatch)
    assert model(ids).bypassed
    trusting = checked(model.model, trust_hooks=True)
    assert [trusting(ids, salt=kind) for _ in range(2)] == [Usage(0, 32), Usage(32, 0)]


def test_hooks_that_change_nothing_do_not_end_sharing(checked):
    model, ids = checked(tiny()), prompt(40)
    assert model(ids) == Usage(0, 32)
    mlp = model.model.model.layers[0].mlp
    for harmless in (
        lambda: model.model(ids, output_hidden_states=True),
        model.model.enable_input_require_grads,
        lambda: mlp.register_forward_hook(double_output).remove(),
        lambda: setattr(mlp, "forward", torch.compile(mlp.forward, backend="eager")),
        lambda: accelerate.dispatch_model(model.model, {"": "cpu"}, force_hooks=True),
        lambda: accelerate.hooks.remove_hook_from_submodules(model.model),
    ):
        harmless()
        assert model(ids) == Usage(32, 0)


def test_a_change_to_a_module_that_no_weight_shows_misses(checked):
    model, ids = checked(tiny()), prompt(40)
    layer = model.model.model.layers[0]
    assert model(ids) == Usage(0, 32)
    layer.mlp.act_fn = torch.nn.Tanh().eval()
    assert model(ids) == Usage(0, 32)
    layer.self_attn.scaling *= 2
    assert [model(ids), model(ids)] == [Usage(0, 32), Usage(32, 0)]


@pytest.mark.parametrize("in_a_file", [True, False])
def test_an_edit_to_a_class_of_your_own_misses(checked, monkeypatch, tmp_path, in_a_file):
    model, ids = checked(tiny()), prompt(40)
    monkeypatch.setitem(sys.modules, "mine", mine := types.ModuleType("mine"))
    file = tmp_path / "mine.py"
    if in_a_file:
        mine.__file__ = str(file)

    def usage_with(scale):
        code = f"class Scale(Module):\n    def forward(self, x): return {scale} * x"
        file.write_text(code)
        exec(code, namespace := {"Module": torch.nn.Module, "__name__": "mine"})
        model.model.model.layers[0].mlp.act_fn = namespace["Scale"]().eval()
        return model(ids)

    assert usage_with(1) == usage_with(2.5) == Usage(0, 32)
    assert usage_with(1) == (Usage(32, 0) if in_a_file else Usage(0, 32))


def test_a_model_in_training_runs_without_the_store(checked):
    assert "training" in checked(tiny(attention_dropout=0.5).train())(prompt(40)).bypassed


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 60},
        {
            "rope_parameters": {
                "rope_type": "longrope",
                "short_factor": [1.0] * 8,
                "long_factor": [4.0] * 8,
                "original_max_position_embeddings": 60,
            }
        },
    ],
)
def test_rope_that_depends_on_the_length_is_stored_only_where_it_does_not(checked, changes):
    model = checked(tiny(**changes))
    assert [model(prompt(40)), model(prompt(50))] == [Usage(0, 32), Usage(32, 16)]
    assert "RoPE" in model(prompt(70), max_new_tokens=1).bypassed


@pytest.mark.parametrize(
    ("reason", "make"),
    [
        ("an encoder", lambda: tiny("t5")),
        ("no cache|LinearAttentionLayer", lambda: tiny("mamba")),
        ("LinearAttentionLayer", lambda: tiny("jamba")),
        ("Dynamic(Indexed|Compressed)Layer", lambda: tiny("deepseek_v32")),
        ("part of a prompt", lambda: tiny("moshi")),
        ("a key and a value for each token", lambda: tiny("cpmant")),
        ("several inputs", lambda: tiny("paligemma")),
        ("later ones", lambda: tiny("bert")),
        ("later ones", lambda: tiny("gemma3_text", use_bidirectional_attention=True)),
        ("later ones", lambda: peft.get_peft_model(tiny(), lora(alora_invocation_tokens=[5]))),
        ("offloaded", lambda: tiny().to("meta")),
        (
            "tokens of its own",
            lambda: peft.get_peft_model(
                tiny(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
            ),
        ),
    ],
)
def test_other_models_are_refused_with_the_reason(checked, reason, make):
    with pytest.raises(UnsupportedModelError, match=reason):
        checked(make())


@pytest.mark.parametrize("block_tokens", [0, 1 << 20])
def test_an_impossible_block_is_refused(shared_client, block_tokens):
    with pytest.raises(ValueError, match="block_tokens"):
        StoredModel(tiny(), shared_client, block_tokens=block_tokens)


def test_a_cache_with_state_that_a_block_lacks_is_refused(checked, monkeypatch):
    def forward_and_remember(*args, **kwargs):
        output = forward(*args, **kwargs)
        output.past_key_values.layers[1].memory = torch.ones(3)
        return output

    model = tiny()
    forward = model.model.forward
    monkeypatch.setattr(model.model, "forward", forward_and_remember)
    with pytest.raises(UnsupportedModelError, match="'memory', which would not be restored"):
        checked(model)


@pytest.mark.parametrize("family", ["gemma2", "qwen3_next"])
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_node_that_fails_during_a_load_costs_only_the_hit(
    start_node, connect, monkeypatch, family, fault
):
    node = start_node()
    model = Checked(tiny(family), connect(node, lane="tcp"))
    client = model._stored._store
    get_into = client.get_into
    assert model(prompt(70)) == Usage(0, 64)

    def fail_after_a_call(keys, out):
        hit = get_into(keys, out)
        node.process.send_signal(fault)
        patch.setattr(client, "_timeout", 0.2)
        return hit

    with monkeypatch.context() as patch:
        patch.setattr(common, "CALL_BYTES", 1)  # a block a call
        patch.setattr(client, "get_into", fail_after_a_call)
        assert model(prompt(70)) == Usage(0 if family in RECURRENT else BLOCK, 0)
        assert model(prompt(70)) == Usage(0, 0)
    node.kill()
    node.start()
    assert [model(prompt(70)), model(prompt(70))] == [Usage(0, 64), Usage(64, 0)]


def test_a_corrupt_block_is_recomputed_and_replaced(start_node, connect, drives, tmp_path):
    node = start_node(*drives(1))
    client = connect(node)
    model = Checked(tiny(), client)
    assert model(prompt(70)) == Usage(0, 64)
    assert client.flush()
    node.stop()
    in_third_block = model.model(prompt(64)).past_key_values.layers[0].keys[0, 0, 2 * BLOCK]
    with (
        (tmp_path / "drive0/kvstore.data").open("r+b") as file,
        mmap.mmap(file.fileno(), 0) as data,
    ):
        place = data.find(in_third_block.detach().numpy().tobytes())
        assert place >= 0
        data[place] ^= 1
    node.start()
    assert [model(prompt(70)), model(prompt(70))] == [Usage(32, 32), Usage(64, 0)]
    assert client.stats()[node.address]["client"]["corrupt"] == 1


def test_a_new_process_answers_from_anothers_prefill_of_smollm2(start_node, connect, monkeypatch):
    node, answers = start_node(), []
    for hash_seed in "12":
        monkeypatch.setenv("PYTHONHASHSEED", hash_seed)
        monkeypatch.setenv("OMP_NUM_THREADS", "1")
        answers.append(demo_llm.in_a_new_process(node.address, demo_llm.MODEL, crates=25))
    first, second = answers

    tokenizer, model = demo_llm.load(demo_llm.MODEL)
    inputs = demo_llm.question(tokenizer, crates=25)
    length = inputs["input_ids"].shape[1]
    plain = model.generate(**inputs, **demo_llm.GREEDY)[0, length:]
    assert first.text == second.text == tokenizer.decode(plain, skip_special_tokens=True) != ""

    shared = (length - 1) // 64 * 64
    assert (first.usage, second.usage) == (Usage(0, shared), Usage(shared, 0))
    figures = connect(node).stats()[node.address]
    assert figures["stored_bytes"] == figures["read_bytes"] == shared * 46_080 > 0


def test_the_store_shows_why_two_models_do_not_share(start_node, connect):
    client, ids = connect(start_node()), prompt(2 * BLOCK + 1)
    models = [Checked(model, client) for model in (tiny(), tiny(), tiny(seed=1))]
    assert [each(ids).restored_tokens for each in models] == [0, 2 * BLOCK, 0]
    wait_until_described(client, 2)
    caches = sorted(figures(client)["caches"], key=lambda cache: cache["hits"])
    assert [(cache["blocks"], cache["hits"]) for cache in caches] == [(2, 0), (2, 2)]
    first, second = (cache["descriptions"][0]["fields"] for cache in caches)
    assert [name for name in first if first[name] != second[name]] == ["weights"]
    assert first["engine"] == f"transformers {transformers.__version__}"
    assert client.cache_tag == 0  # the caller's own puts are not the model's
