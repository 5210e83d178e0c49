"""The size of a model's weights, from its config. Norms, biases and image encoders are left out."""

from dataclasses import dataclass, replace
from typing import Any, Self

from kvstore_cli.errors import PlanError
from kvstore_cli.plan.config import Config

_PLAIN_BITS = 16


@dataclass(frozen=True)
class Weights:
    embeddings: int  # parameters; these are never quantised
    dense: int  # what every token passes through
    experts: int
    active_share: float  # of the experts, for one token
    dense_bits: float = _PLAIN_BITS
    expert_bits: float = _PLAIN_BITS
    scale: float = 1.0

    @classmethod
    def of(cls, config: Config, size_bytes: int | None = None) -> Self:
        """A size that is given overrides what the config says of quantisation."""
        width, layers = config.hidden_size, config.num_hidden_layers
        inner = config.intermediate_size or 4 * width
        expert = config.moe_intermediate_size or inner
        routed = sum(_has_experts(config, layer) for layer in range(layers))
        if routed and not 0 < (config.num_experts_per_tok or 0) <= config.num_experts:
            raise PlanError("the config's num_experts_per_tok does not suit its experts")
        shared = config.shared_expert_intermediate_size + (config.n_shared_experts or 0) * expert
        mlp = config.mlp_matrices * width
        weights = cls(
            embeddings=config.vocab_size * width * (1 if config.tie_word_embeddings else 2),
            dense=layers * _attention(config)
            + (layers - routed) * mlp * (config.intermediate_size_mlp or inner)
            + routed * (mlp * shared + width * config.num_experts),
            experts=routed * config.num_experts * mlp * expert,
            active_share=(config.num_experts_per_tok or 0) / config.num_experts if routed else 0,
        )
        if size_bytes:
            return replace(weights, scale=size_bytes / weights.size_bytes)
        dense_bits, expert_bits = _bits(config.quantization_config or {})
        return replace(weights, dense_bits=dense_bits, expert_bits=expert_bits)

    @property
    def parameters(self) -> int:
        return self.embeddings + self.dense + self.experts

    @property
    def active_parameters(self) -> int:
        return round(self.embeddings + self.dense + self.experts * self.active_share)

    @property
    def flops_per_token(self) -> int:
        """In a prefill, where embeddings are looked up and only the last token is decoded."""
        return 2 * (self.active_parameters - self.embeddings)

    @property
    def size_bytes(self) -> int:
        return self._bytes(1)

    def step_bytes(self, streams: int) -> int:
        """What one step of decoding reads. More streams touch more of the experts."""
        return self._bytes(1 - (1 - self.active_share) ** streams)

    def _bytes(self, expert_share: float) -> int:
        bits = self.embeddings * _PLAIN_BITS + self.dense * self.dense_bits
        return round((bits + self.experts * expert_share * self.expert_bits) / 8 * self.scale)


def _attention(config: Config) -> int:
    width, heads = config.hidden_size, config.num_attention_heads
    if not (latent := config.kv_lora_rank):
        kv_heads = config.num_key_value_heads or heads
        return 2 * width * (config.head_dim or width // heads) * (heads + kv_heads)
    queries = heads * (config.qk_nope_head_dim + config.qk_rope_head_dim)
    return (
        (config.q_lora_rank * (width + queries) if config.q_lora_rank else width * queries)
        + width * (latent + config.qk_rope_head_dim)
        + latent * heads * (config.qk_nope_head_dim + config.v_head_dim)
        + heads * config.v_head_dim * width
    )


def _has_experts(config: Config, layer: int) -> bool:
    if not config.num_experts:
        return False
    if config.moe_layers is not None:
        return layer in config.moe_layers
    return (
        layer >= config.first_k_dense_replace
        and (layer + 1) % config.decoder_sparse_step == 0
        and layer not in (config.mlp_only_layers or ())
    )


def _bits(quantization: dict[str, Any]) -> tuple[float, float]:
    """For a dense weight and for an expert's, with their share of the scales."""
    bits: float
    match quantization:
        case {"quant_method": "mxfp4"}:
            return _PLAIN_BITS, 4 + 8 / 32
        case (
            {"quant_method": "fp8" | "fbgemm_fp8"} | {"quant_algo": "FP8"} | {"load_in_8bit": True}
        ):
            bits = 8
        case {"quant_algo": "NVFP4"} | {"load_in_4bit": True}:
            bits = 4.5
        case {"quant_method": "awq" | "gptq", "bits": int(width)} if width > 0:
            bits = width + _per_weight(16 + width, quantization.get("group_size", 128))
        case {
            "config_groups": {"group_0": {"weights": {"num_bits": int(width)} as scheme}, **others}
        } if width > 0 and not others:
            bits = width + _per_weight(16, scheme.get("group_size"))
        case _ if not quantization:
            bits = _PLAIN_BITS
        case _:
            raise PlanError(
                f"the planner cannot size weights quantised by "
                f"{quantization.get('quant_method')!r}; give their size with --weights"
            )
    return bits, bits


def _per_weight(bits: int, group_size: object) -> float:
    return bits / group_size if isinstance(group_size, int) and group_size > 0 else 0
