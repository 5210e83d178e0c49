"""A Hugging Face config, checked, in one spelling, and completed with its family's defaults."""

import re
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, ValidationError

from kvstore_cli.errors import PlanError
from kvstore_cli.plan.families import ALIASES, FAMILIES, UNSUPPORTED, WRAPPERS

Count = Annotated[int, Field(gt=0, lt=1 << 32)]
Whole = Annotated[int, Field(ge=0, lt=1 << 32)]

_ESSENTIAL = "num_hidden_layers", "num_attention_heads", "hidden_size"
_NESTS = "text_config", "llm_config", "language_config"
# In a family of FAMILIES, one of these counts only if the family has a default for it. Engines
# ignore it otherwise.
_FAMILY_KEYS = "attention_chunk_size", "max_window_layers", "mlp_matrices", "sliding_window"
_UNGATED = "relu", "relu2", "gelu", "gelu_new", "gelu_fast"
# A key that no rule reads may change the cache if it is like the first, and unlike the second.
_OF_THE_CACHE = re.compile(
    r"(^|_)(kv|swa|ssm|mamba|conv|linear|window|sparse|index|indexer|compress|recurrent|hybrid"
    r"|local|state|head_dim|head_size|attn_type|attention_types?|layers)(_|$)"
)
_HARMLESS = re.compile(
    r"bias|rope|theta|_act$|norm|kernels|mtp|nextn|chunk_size|dt_|token|hash|scale|qk_head_dim"
    r"|multiplier|moe|expert|mlp|dropout|sliding_window_size|dense"
)


class DeltaAttention(BaseModel):
    """Kimi's recurrent layers."""

    kda_layers: list[int]  # counted from 1
    num_heads: Count
    head_dim: Count
    short_conv_kernel_size: Count = 4


class BlockSparseAttention(BaseModel):
    """MiniMax's layers that choose which blocks of tokens to attend to."""

    sparse_attention_freq: list[int]  # 1 for each such layer
    sparse_index_dim: Count
    sparse_num_index_heads: Count
    sparse_block_size: Count
    sparse_topk_blocks: Count


class Config(BaseModel):
    model_type: str
    multimodal: bool
    unsupported: list[str]  # what it has that no rule here can size
    unread: list[str]  # keys that no rule here reads, but that may change the cache
    dtype: str | None = None
    quantization_config: dict[str, Any] | None = None
    expert_dtype: str | None = None
    max_position_embeddings: Count | None = None

    vocab_size: Count
    hidden_size: Count
    intermediate_size: Whole | None = None
    mlp_matrices: Count = 3
    tie_word_embeddings: bool = False
    vocab_size_per_layer_input: Whole = 0
    hidden_size_per_layer_input: Whole = 0

    num_hidden_layers: Annotated[Count, Field(le=10_000)]
    per_layer_config: dict[int, dict[str, Any]] = {}
    num_kv_shared_layers: Whole = 0

    # Attention, and how windowed or full layers differ from the rest.
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    v_head_dim: Whole = 0
    attn_output_gate: bool | None = None
    attention_k_eq_v: bool = False
    global_head_dim: Count | None = None
    num_global_key_value_heads: Count | None = None
    swa_num_attention_heads: Count | None = None
    swa_num_key_value_heads: Count | None = None
    swa_head_dim: Count | None = None
    swa_v_head_dim: Count | None = None

    # Latent, sparse and compressed attention.
    kv_lora_rank: Count | None = None
    q_lora_rank: Count | None = None
    o_lora_rank: Whole = 0
    o_groups: Count = 1
    qk_rope_head_dim: Whole = 0
    qk_nope_head_dim: Whole = 0
    index_topk: Count | None = None
    index_head_dim: Count = 128
    index_n_heads: Count = 64
    index_topk_freq: Count = 1
    index_skip_topk_offset: Whole = 2
    index_topk_pattern: str | list[str] | None = None
    indexer_types: list[str] | None = None
    sparse_attention_config: BlockSparseAttention | None = None
    compress_ratios: list[Whole] | None = None

    # Recurrent layers.
    mamba_ssm_dtype: str | None = None
    mamba_d_state: Count | None = None
    mamba_d_conv: Count = 4
    mamba_expand: Count = 2
    mamba_d_ssm: Count | None = None
    mamba_n_heads: Count | None = None
    mamba_d_head: Count | None = None
    mamba_n_groups: Count = 1
    linear_num_value_heads: Count | None = None
    linear_num_key_heads: Count = 16
    linear_key_head_dim: Count = 128
    linear_value_head_dim: Count = 128
    linear_conv_kernel_dim: Count = 4
    linear_attn_config: DeltaAttention | None = None
    conv_L_cache: Count | None = None

    # The ways to say which layer is of which kind.
    layer_types: list[str] | None = None
    hybrid_override_pattern: str | None = None
    hybrid_layer_pattern: list[int] | None = None
    attn_type_list: list[int] | None = None
    attn_layer_indices: list[int] | None = None
    full_attn_idxs: list[int] | None = None
    attn_layer_period: Count | None = None
    attn_layer_offset: Whole = 0
    full_attention_interval: Count = 4
    sliding_window: Whole | None = None
    sliding_window_pattern: Count | str | None = None
    use_sliding_window: bool | None = None
    max_window_layers: Whole = 0
    attention_chunk_size: Count | None = None
    no_rope_layers: list[int] | None = None
    no_rope_layer_interval: Count = 4

    num_experts: Whole = 0
    num_experts_per_tok: Whole | None = None
    moe_intermediate_size: Whole | None = None
    moe_latent_size: Count | None = None
    n_shared_experts: Whole | None = None
    shared_expert_intermediate_size: Whole = 0
    intermediate_size_mlp: Count | None = None
    enable_moe_block: bool = False  # the experts stand beside a dense MLP
    first_k_dense_replace: Whole = 0
    decoder_sparse_step: Count = 1
    expert_layer_period: Count = 1
    expert_layer_offset: Whole = 0
    moe_layer_freq: int | list[int] = 1
    mlp_layer_types: list[str] | None = None
    mlp_only_layers: list[int] | None = None
    moe_layers: list[int] | None = None

    @classmethod
    def checked(cls, values: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problem = error.errors()[0]
            key = problem["loc"][0]
            if key not in values:
                raise PlanError(f"the config has no {key}") from None
            raise PlanError(
                f"the config's {key} is {problem['input']!r:.80}: {problem['msg'].lower()}"
            ) from None

    def of_layer(self, number: int) -> Self:
        own = self.per_layer_config.get(number)
        return self.checked(dict(self) | _renamed(own)) if own else self


def complete(raw: dict[str, Any]) -> Config:
    name = raw.get("model_type")
    if not isinstance(name, str):
        raise PlanError("the config has no model_type, so its architecture is unknown")
    nested = next((raw[key] for key in _NESTS if isinstance(raw.get(key), dict)), None)
    outer = _renamed(raw)
    text = _respelled(outer if nested is None else _renamed(nested))
    family = str(text.get("model_type") or name)
    family = WRAPPERS.get(family, family)
    defaults = FAMILIES.get(family, {})
    # Only a nested config is saved without the values that equal its defaults.
    if nested is None and (missing := [key for key in _ESSENTIAL if key not in text]):
        raise PlanError(f"the config of this {name!r} has no {missing[0]}")

    ignored = set(_FAMILY_KEYS) - set(defaults) if defaults and not text.get("layer_types") else ()
    values = defaults | {key: value for key, value in text.items() if key not in ignored}
    values |= {key: outer[key] for key in ("dtype", "quantization_config") if outer.get(key)}
    unread = [] if defaults else _unread(text)
    if not defaults:
        if (values.get("mlp_hidden_act") or values.get("hidden_act")) in _UNGATED:
            values["mlp_matrices"] = 2
        if values.get("sliding_window") and not _says_which_layers_slide(values):
            values["sliding_window"] = None
            unread.append("sliding_window")
    unsupported = [
        f"{what} ({key})" for key, what in UNSUPPORTED.items() if (outer | text).get(key)
    ]
    if text.get("use_bidirectional_attention") in (True, "all"):
        unsupported.append("attention to later tokens (use_bidirectional_attention)")
    # Null stands for the default, in all but the keys that may be null.
    fields = Config.model_fields
    values = {k: v for k, v in values.items() if v is not None or k not in fields}
    return Config.checked(
        values
        | {"model_type": family, "multimodal": nested is not None or name in WRAPPERS}
        | {"unsupported": unsupported, "unread": unread}
    )


def _renamed(raw: dict[str, Any]) -> dict[str, Any]:
    return {ALIASES[key]: value for key, value in raw.items() if key in ALIASES} | {
        key: value for key, value in raw.items() if value is not None or key not in ALIASES.values()
    }


def _respelled(text: dict[str, Any]) -> dict[str, Any]:
    """Translates what takes more than a new name."""
    text = dict(text)
    kinds = text.get("layer_types") or text.get("hybrid_override_pattern")
    if isinstance(kinds, list | str):
        text.setdefault("num_hidden_layers", len(kinds))
    if "num_layers" in text and "kv_lora_rank" not in text:  # LongCat's have two attentions each
        text.setdefault("num_hidden_layers", text.pop("num_layers"))
    if text.get("multi_query") and not text.get("new_decoder_architecture"):
        text["num_key_value_heads"] = 1
    if text.get("mamba_d_state") and "num_attention_heads" not in text:  # Mamba alone
        text |= {"num_attention_heads": 1, "attn_layer_indices": [], "intermediate_size": 0}
        text |= {"mamba_n_heads": text.get("num_heads"), "mamba_d_head": text.pop("head_dim", None)}
    if text.get("mamba_d_head") == "auto":
        del text["mamba_d_head"]
    if "mamba_hidden_act" in text:  # Nemotron-H, whose states vLLM keeps in float32 by default
        text.setdefault("mamba_ssm_dtype", "float32")
    try:
        if isinstance(sizes := text.get("intermediate_size"), list):
            text["intermediate_size"] = sum(sizes) // len(sizes)
        if rates := text.pop("compress_rates", None):
            text["compress_ratios"] = [rates.get(kind, 0) for kind in text.pop("layer_types")]
        if blocks := text.pop("block_configs", None):
            text |= _from_blocks(blocks, text["num_attention_heads"], text["hidden_size"])
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        raise PlanError("the config lists its layers in a form that is not understood") from None
    return text


def _from_blocks(blocks: list[dict[str, Any]], heads: int, width: int) -> dict[str, Any]:
    """The layers of a pruned model, such as Llama-Nemotron. Some have no attention."""
    groups = [block["attention"].get("n_heads_in_group") for block in blocks]
    inner = [int(2 * (block["ffn"].get("ffn_mult") or 0) * width / 3) for block in blocks]
    return {
        "layer_types": ["full_attention" if group else "mlp" for group in groups],
        "per_layer_config": {
            n: {"num_key_value_heads": heads // (group or 1), "intermediate_size": inner[n]}
            for n, group in enumerate(groups)
        },
    }


def _says_which_layers_slide(values: dict[str, Any]) -> bool:
    keys = "layer_types", "hybrid_layer_pattern", "sliding_window_pattern", "compress_ratios"
    return "use_sliding_window" in values or any(values.get(key) for key in keys)


def _unread(text: dict[str, Any]) -> list[str]:
    known = {*Config.model_fields, *ALIASES}
    return [
        key
        for key, value in text.items()
        if value and key not in known and _OF_THE_CACHE.search(key) and not _HARMLESS.search(key)
    ]
