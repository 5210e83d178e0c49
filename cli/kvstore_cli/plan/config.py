"""A Hugging Face config, checked, and completed with its family's defaults."""

from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from kvstore_cli.errors import PlanError
from kvstore_cli.plan.families import ALIASES, FAMILIES, UNSUPPORTED, WRAPPERS

Count = Annotated[int, Field(gt=0, lt=1 << 32)]
Whole = Annotated[int, Field(ge=0, lt=1 << 32)]

_ESSENTIAL = "num_hidden_layers", "num_attention_heads", "hidden_size"
# A config's value for one of these counts only if its family has a default for it. Engines ignore
# it in any other family.
_FAMILY_KEYS = "attention_chunk_size", "max_window_layers", "mlp_matrices", "sliding_window"


class Config(BaseModel):
    model_type: str
    multimodal: bool
    dtype: str | None = None
    quantization_config: dict[str, Any] | None = None
    max_position_embeddings: Count | None = None

    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count | None
    mlp_matrices: Count = 3
    tie_word_embeddings: bool = False

    num_hidden_layers: Annotated[Count, Field(le=10_000)]
    num_attention_heads: Count
    num_key_value_heads: Count | None
    head_dim: Count | None = None

    kv_lora_rank: Count | None = None
    q_lora_rank: Count | None = None
    qk_rope_head_dim: Whole = 0
    qk_nope_head_dim: Whole = 0
    v_head_dim: Whole = 0

    layer_types: list[str] | None = None
    sliding_window: Whole | None = None
    sliding_window_pattern: Count | None = None
    use_sliding_window: bool | None = None
    max_window_layers: Whole = 0
    attention_chunk_size: Count | None = None
    no_rope_layers: list[int] | None = None
    no_rope_layer_interval: Count = 4

    num_experts: Whole = 0
    num_experts_per_tok: Count | None = None
    moe_intermediate_size: Count | None = None
    n_shared_experts: Whole | None = None
    shared_expert_intermediate_size: Whole = 0
    intermediate_size_mlp: Count | None = None
    first_k_dense_replace: Whole = 0
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None
    moe_layers: list[int] | None = None


def complete(raw: dict[str, Any]) -> Config:
    name = raw.get("model_type")
    if not isinstance(name, str):
        raise PlanError("the config has no model_type, so its architecture is unknown")
    nested = raw.get("text_config")
    outer = _renamed(raw)
    text = _renamed(nested) if isinstance(nested, dict) else outer
    for key, what in UNSUPPORTED.items():
        if outer.get(key) or text.get(key):
            raise PlanError(f"{name!r} has {what} ({key}), which the planner does not understand")

    family = name
    if name in WRAPPERS:
        family = str(text.get("model_type", name))
        family = WRAPPERS.get(family, family)
    if family not in FAMILIES:
        raise PlanError(
            f"the planner does not understand the architecture {family!r}; "
            f"it knows {', '.join(FAMILIES)}"
        )
    # Only a nested config is saved without the values that equal its defaults.
    if text is outer and (missing := [key for key in _ESSENTIAL if key not in text]):
        raise PlanError(f"the config of this {name!r} has no {missing[0]}")

    defaults = FAMILIES[family]
    if "kv_lora_rank" not in defaults and text.get("kv_lora_rank"):
        raise PlanError(f"the planner does not understand kv_lora_rank in a {family!r}")
    if "sliding_window" not in defaults and text.get("use_sliding_window"):
        raise PlanError(f"the planner does not understand use_sliding_window in a {family!r}")
    ignored = () if text.get("layer_types") else set(_FAMILY_KEYS) - set(defaults)
    values = defaults | {key: value for key, value in text.items() if key not in ignored}
    values |= {key: outer[key] for key in ("dtype", "quantization_config") if outer.get(key)}
    try:
        return Config.model_validate(
            values | {"model_type": family, "multimodal": name in WRAPPERS}
        )
    except ValidationError as error:
        problem = error.errors()[0]
        raise PlanError(
            f"the config's {problem['loc'][0]} is {problem['input']!r}: {problem['msg'].lower()}"
        ) from None


def _renamed(raw: dict[str, Any]) -> dict[str, Any]:
    return {ALIASES[key]: value for key, value in raw.items() if key in ALIASES} | {
        key: value for key, value in raw.items() if value is not None or key not in ALIASES.values()
    }
