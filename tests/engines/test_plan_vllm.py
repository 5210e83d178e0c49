"""The planner's sizes, against the cache that vLLM asks for once it has built the model."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

from kvstore_cli.plan.model import Model
from tests.cli.plan import configs

NO_EXPERTS = {"first_k_dense_replace": 4, "n_group": 1, "topk_group": 1}
QUANTISED = {
    "producer": {"name": "modelopt"},
    "quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"},
}
MODELS = {
    "DeepseekV3ForCausalLM": configs.LATENT | NO_EXPERTS | {"model_type": "deepseek_v3"},
    "DeepseekV32ForCausalLM": configs.SPARSE | NO_EXPERTS | {"model_type": "deepseek_v32"},
    "Qwen3NextForCausalLM": configs.DELTA_NET | {"num_experts": 4, "num_experts_per_tok": 2},
    "NemotronHForCausalLM": configs.MAMBA_HYBRID | {"head_dim": 64},
    "Gemma4ForCausalLM": configs.TWO_SHAPES | {"hidden_size_per_layer_input": 0},
}


def test_each_structure_takes_the_bytes_that_vllm_gives_it(tmp_path):
    ours = {}
    for name, raw in MODELS.items():
        (folder := tmp_path / name).mkdir()
        (folder / "config.json").write_text(json.dumps(raw | {"architectures": [name]}))
        cache = Model.read(str(folder), "auto", None, None).cache
        ours[str(folder)] = [cache.bytes_per_token, cache.state_bytes]
    # In a process of its own, since vLLM's process groups and patches outlast a model.
    output = subprocess.check_output([sys.executable, "-m", __name__, *ours], text=True)
    assert json.loads(output.splitlines()[-1]) == ours


def test_vllm_takes_the_kv_dtype_from_the_same_file(tmp_path):
    from vllm.transformers_utils.config import get_config
    from vllm.transformers_utils.model_arch_config_convertor import ModelArchConfigConvertorBase
    from vllm.utils.torch_utils import get_kv_cache_quant_algo_string

    (tmp_path / "config.json").write_text(json.dumps(configs.LLAMA_8B))
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(QUANTISED))
    config = get_config(str(tmp_path), trust_remote_code=False)
    settings = ModelArchConfigConvertorBase(config, config).get_quantization_config()
    assert get_kv_cache_quant_algo_string(settings) == "fp8_e4m3"
    assert Model.read(str(tmp_path), "auto", None, None).cache.dtype == "fp8"


def vllm_sizes(folder):
    """The bytes for a token and for a state. The model has no weights, and never runs."""
    import torch
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.model_executor.models import registry
    from vllm.platforms.cpu import CpuPlatform
    from vllm.utils.torch_utils import set_default_torch_dtype
    from vllm.v1.kv_cache_interface import MambaSpec

    choose = CpuPlatform.get_attn_backend_cls

    def dense_backend(selected, attn_selector_config, **more):  # the CPU has no sparse one
        return choose(selected, attn_selector_config._replace(use_sparse=False), **more)

    with (
        mock.patch.object(registry, "_run_in_subprocess", lambda work: work()),
        mock.patch.object(CpuPlatform, "get_attn_backend_cls", staticmethod(dense_backend)),
        tempfile.TemporaryDirectory() as scratch,
    ):
        config = EngineArgs(
            folder, skip_tokenizer_init=True, enforce_eager=True, max_model_len=256
        ).create_engine_config()
        with set_current_vllm_config(config):
            if not distributed.model_parallel_is_initialized():
                meeting = Path(scratch, "meeting").as_uri()
                distributed.init_distributed_environment(1, 0, meeting, 0, "gloo")
                distributed.ensure_model_parallel_initialized(1, 1)
            with set_default_torch_dtype(config.model_config.dtype), torch.device("meta"):
                initialize_model(config)
            layers = config.compilation_config.static_forward_context.values()
            specs = [x.get_kv_cache_spec(config) for x in layers if hasattr(x, "get_kv_cache_spec")]
    sizes = [0, 0]
    for spec in filter(None, specs):
        state = isinstance(spec, MambaSpec)
        sizes[state] += spec.page_size_bytes // (1 if state else spec.block_size)
    return sizes


if __name__ == "__main__":
    print(json.dumps({folder: vllm_sizes(folder) for folder in sys.argv[1:]}))
