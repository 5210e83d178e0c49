"""What each layer keeps of a conversation, by vLLM's rules, and the weights that it does so with.

A *mixer* is the part of a layer that carries one token's values to another: attention of some kind,
or a recurrence.
"""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from kvstore_cli.errors import PlanError
from kvstore_cli.plan import layers
from kvstore_cli.plan.config import Config

DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "fp8": 1, "nvfp4": 9 / 16}
_SCALED_VALUES = 128  # of an FP8 latent or index, for each float32 scale


@dataclass(frozen=True)
class LayerCache:
    """One cache of one layer. A "state" has a fixed size, and the other kinds grow."""

    kind: Literal["attention", "latent", "index", "state"]
    heads: int  # GPUs can split it by these. Further GPUs hold copies.
    head_bytes: float  # for each token, or for the whole of a state
    window: int | None = None  # the tokens that it keeps
    reach: int | None = None  # the tokens that a query reads, if it reads only some
    pair_flops: float = 0  # for a query and a token

    @property
    def token_bytes(self) -> float:
        return 0 if self.kind == "state" else self.heads * self.head_bytes

    @property
    def state_bytes(self) -> float:
        return self.heads * self.head_bytes if self.kind == "state" else 0

    def bytes_at(self, tokens: int) -> float:
        return self.state_bytes + self.token_bytes * min(tokens, self.window or tokens)


class Mixer(NamedTuple):
    caches: list[LayerCache]
    parameters: int


def of_layers(config: Config, dtype: str) -> list[Mixer]:
    kinds = layers.kinds(config)
    mixers = [_mixer(config.of_layer(n), n, kind, dtype) for n, kind in enumerate(kinds)]
    # The last few may attend to the caches of earlier layers.
    own = len(mixers) - config.num_kv_shared_layers
    return [mixer if n < own else mixer._replace(caches=[]) for n, mixer in enumerate(mixers)]


def _mixer(config: Config, number: int, kind: str, dtype: str) -> Mixer:
    if config.compress_ratios:
        return _compressed(config, sum(config.compress_ratios[number : number + 1]))
    match kind:
        case layers.MLP | layers.MOE:
            return Mixer([], 0)
        case layers.RECURRENT:
            return _recurrent(config, dtype)
        case layers.HYBRID:
            return _joined(_attention(config, None, dtype), _recurrent(config, dtype))
        case layers.FULL:
            window = None
        case layers.SLIDING | layers.CHUNKED:  # a chunked layer keeps up to one chunk
            sliding = kind == layers.SLIDING
            if not (window := config.sliding_window if sliding else config.attention_chunk_size):
                raise PlanError(f"the config has {kind} layers, but no size for their window")
        case _:
            raise PlanError(f"the planner does not understand layers of type {kind!r}")
    if config.kv_lora_rank:
        latent = _latent(config, config.kv_lora_rank, window, dtype)
        return _joined(latent, _indexer(config)) if _has_indexer(config, number) else latent
    return _block_sparse(config, number, _attention(config, window, dtype))


def _joined(*mixers: Mixer) -> Mixer:
    caches = [cache for mixer in mixers for cache in mixer.caches]
    return Mixer(caches, sum(mixer.parameters for mixer in mixers))


def _attention(config: Config, window: int | None, dtype: str) -> Mixer:
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    key, value = config.head_dim, config.v_head_dim
    if window:
        heads = config.swa_num_attention_heads or heads
        kv_heads = config.swa_num_key_value_heads or kv_heads
        key, value = config.swa_head_dim or key, config.swa_v_head_dim or value
    else:
        key = config.global_head_dim or key
        if config.attention_k_eq_v:  # one projection makes both, but vLLM keeps both
            kv_heads = config.num_global_key_value_heads or kv_heads
    kv_heads, key = kv_heads or heads, key or config.hidden_size // heads
    if heads % kv_heads or not key:
        raise PlanError(
            f"the config's {heads} heads do not suit its {kv_heads} KV heads or hidden_size"
        )
    values = key + (value or key)
    gated = config.attn_output_gate
    if gated is None:
        gated = bool(config.linear_num_value_heads)
    projected = (heads + kv_heads) * values + gated * heads * key
    size = values * DTYPE_BYTES[dtype]
    cache = LayerCache("attention", kv_heads, size, window, pair_flops=2 * heads * values)
    return Mixer([cache], config.hidden_size * projected)


def _block_sparse(config: Config, number: int, dense: Mixer) -> Mixer:
    """MiniMax-M3 keeps a 16-bit index key for each token, whatever the dtype of its KV."""
    sparse = config.sparse_attention_config
    if not (sparse and any(sparse.sparse_attention_freq[number : number + 1])):
        return dense
    size, heads = sparse.sparse_index_dim, sparse.sparse_num_index_heads
    caches = [
        replace(dense.caches[0], reach=sparse.sparse_topk_blocks * sparse.sparse_block_size),
        LayerCache("index", 1, 2 * size, pair_flops=2 * heads * size),
    ]
    return Mixer(caches, dense.parameters + config.hidden_size * (heads + 1) * size)


def _latent(config: Config, rank: int, window: int | None, dtype: str) -> Mixer:
    width, heads, rotary = config.hidden_size, config.num_attention_heads, config.qk_rope_head_dim
    plain, value = config.qk_nope_head_dim, config.v_head_dim
    size = (rank + rotary) * DTYPE_BYTES[dtype]
    if config.index_topk and dtype == "fp8":  # vLLM's fp8_ds_mla leaves the rotary part at 16 bits
        size = _scaled_fp8_bytes(rank) + 2 * rotary
    queries = heads * (plain + rotary)
    parameters = (
        (config.q_lora_rank * (width + queries) if config.q_lora_rank else width * queries)
        + width * (rank + rotary)
        + rank * heads * (plain + value)
        + heads * value * width
    )
    flops = 2 * heads * (plain + rotary + value)
    return Mixer([LayerCache("latent", 1, size, window, config.index_topk, flops)], parameters)


def _has_indexer(config: Config, number: int) -> bool:
    """The other layers of a sparse model reuse an earlier layer's choice of tokens."""
    if not config.index_topk:
        return False
    if listed := config.index_topk_pattern or config.indexer_types:
        return number >= len(listed) or listed[number] not in ("S", "shared")
    return max(number - config.index_skip_topk_offset + 1, 0) % config.index_topk_freq == 0


def _indexer(config: Config, ratio: int = 1) -> Mixer:
    """It picks the tokens to attend to, by keys of its own. Those are always FP8."""
    size, heads, width = config.index_head_dim, config.index_n_heads, config.hidden_size
    cache = LayerCache(
        "index", 1, _scaled_fp8_bytes(size) / ratio, pair_flops=2 * heads * size / ratio
    )
    return Mixer([cache], (config.q_lora_rank or width) * heads * size + width * (size + heads))


def _scaled_fp8_bytes(values: int) -> int:
    return values + 4 * (values // _SCALED_VALUES)


def _compressed(config: Config, ratio: int) -> Mixer:
    """DeepSeek-V4 keeps a short window, and one FP8 entry for each `ratio` tokens before it.

    The window and the compressor's unfinished entries are of use only at a conversation's end, so
    they count as a state.
    """
    width, heads, size = config.hidden_size, config.num_attention_heads, config.head_dim or 512
    entry_bytes = size + config.qk_rope_head_dim + 8  # the rotary part has 16 bits; 8 B of scales
    state_bytes = (config.sliding_window or 0) * entry_bytes
    parameters = (config.q_lora_rank or 0) * (width + heads * size) + width * size
    parameters += config.o_lora_rank * (heads * size + config.o_groups * width)
    parts = []
    if ratio > 1:
        indexed = ratio == 4  # such a layer's entries also overlap, so each spans twice the tokens
        overlap = 1 + indexed
        compressed = 2 * overlap * (size + indexed * config.index_head_dim)  # values and scores
        state_bytes += overlap * ratio * compressed * 4  # in float32
        reach = (config.index_topk or 0) * ratio * indexed or None
        cache = LayerCache("latent", 1, entry_bytes / ratio, None, reach, 4 * heads * size / ratio)
        parts = [Mixer([cache], width * compressed), *[_indexer(config, ratio)] * indexed]
    return _joined(*parts, Mixer([LayerCache("state", 1, state_bytes)], parameters))


def _recurrent(config: Config, dtype: str) -> Mixer:
    """Its state is the last inputs of a short convolution, and a matrix for each head."""
    width, matrix_dtype = config.hidden_size, config.mamba_ssm_dtype
    if delta := config.linear_attn_config:
        heads, kernel, matrix_dtype = delta.num_heads, delta.short_conv_kernel_size, "float32"
        inner = heads * delta.head_dim
        channels, matrix, projected = 3 * inner, inner * delta.head_dim, 4 * inner
    elif config.linear_num_value_heads:  # a gated delta net
        heads, kernel = config.linear_num_value_heads, config.linear_conv_kernel_dim
        inner = heads * config.linear_value_head_dim
        channels = inner + 2 * config.linear_num_key_heads * config.linear_key_head_dim
        matrix, projected = inner * config.linear_key_head_dim, channels + 2 * inner
    elif config.mamba_d_state:
        inner = config.mamba_d_ssm or config.mamba_expand * width
        heads, kernel, channels = inner, config.mamba_d_conv, inner
        if config.mamba_n_heads:  # Mamba 2
            heads = config.mamba_n_heads
            inner = heads * config.mamba_d_head if config.mamba_d_head else inner
            channels = inner + 2 * config.mamba_n_groups * config.mamba_d_state
        matrix, projected = inner * config.mamba_d_state, channels + 2 * inner
    elif config.conv_L_cache:
        heads, kernel, channels, matrix, projected = width, config.conv_L_cache, width, 0, 4 * width
    else:
        raise PlanError("the planner does not understand this model's recurrent layers")
    value_bytes = max(DTYPE_BYTES[dtype], 2)  # a quantised KV cache leaves the states as they are
    size = channels * (kernel - 1) * value_bytes
    size += matrix * DTYPE_BYTES.get(matrix_dtype or "", value_bytes)
    return Mixer([LayerCache("state", heads, size / heads)], width * projected)
