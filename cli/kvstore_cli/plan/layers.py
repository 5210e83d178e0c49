"""Which kind each of a model's layers is. Every family has its own way to say so."""

from kvstore_cli.errors import PlanError
from kvstore_cli.plan.config import Config

FULL, SLIDING, CHUNKED = "full_attention", "sliding_attention", "chunked_attention"
RECURRENT = "linear_attention"
HYBRID = "hybrid"  # full attention and a recurrent layer, side by side
MLP, MOE = "mlp", "moe"  # with neither

_SYNONYMS = {
    "attention": FULL,
    "indexed_attention": FULL,
    "deepseek_sparse_attention": FULL,
    "mamba": RECURRENT,
    "conv": RECURRENT,
}
_LETTERS = {"*": FULL, "M": RECURRENT, "-": MLP, "E": MOE}


def kinds(config: Config) -> list[str]:
    count = config.num_hidden_layers
    listed = _listed(config) or [_by_rule(config, number) for number in range(count)]
    if len(listed) < count:
        raise PlanError(f"the config has {count} layers, but the types of {len(listed)}")
    return [_SYNONYMS.get(kind, kind) for kind in listed[:count]]  # any more are a draft model's


def _listed(config: Config) -> list[str] | None:
    if config.layer_types:
        return config.layer_types
    if config.hybrid_override_pattern:
        return [_LETTERS.get(letter, letter) for letter in config.hybrid_override_pattern]
    if config.hybrid_layer_pattern:
        return [SLIDING if slides else FULL for slides in config.hybrid_layer_pattern]
    if config.attn_type_list:
        return [FULL if attends else RECURRENT for attends in config.attn_type_list]
    return None


def _by_rule(config: Config, number: int) -> str:
    if (attends := _attends(config, number)) is not None:
        return FULL if attends else RECURRENT
    if config.mamba_d_state:
        return HYBRID
    if config.attention_chunk_size:
        chunked = (number + 1) % config.no_rope_layer_interval != 0
        if config.no_rope_layers:
            chunked = any(config.no_rope_layers[number : number + 1])
        return CHUNKED if chunked else FULL
    pattern = config.sliding_window_pattern
    period = len(pattern) if isinstance(pattern, str) else pattern  # such as "LLLG"
    full = (
        not config.sliding_window
        or config.use_sliding_window is False
        or number < config.max_window_layers
        or (period and (number + 1) % period == 0)
    )
    return FULL if full else SLIDING


def _attends(config: Config, number: int) -> bool | None:
    """None unless the config has attention in some layers, and recurrence in the others."""
    for indices in config.attn_layer_indices, config.full_attn_idxs:
        if indices is not None:
            return number in indices
    if config.attn_layer_period:
        return number % config.attn_layer_period == config.attn_layer_offset
    if config.linear_attn_config:
        return number + 1 not in config.linear_attn_config.kda_layers
    if config.linear_num_value_heads:
        return (number + 1) % config.full_attention_interval == 0
    return None
