"""The size of a model's weights, from its config. Norms, biases and image encoders are left out."""

from dataclasses import dataclass, replace
from typing import Self

from kvstore_cli.errors import PlanError
from kvstore_cli.plan import layers, mixers, quantization
from kvstore_cli.plan.config import Config
from kvstore_cli.plan.quantization import PLAIN_BITS, Bits

_UNQUANTISED = Bits()


@dataclass(frozen=True)
class Weights:
    embeddings: int  # parameters; these are never quantised
    mixers: int
    dense: int  # the rest of what every token passes through
    experts: int
    active_share: float  # of the experts, for one token
    bits: Bits = _UNQUANTISED
    scale: float = 1.0

    @classmethod
    def of(cls, config: Config, size_bytes: int | None = None) -> Self:
        """A size that is given overrides what the config says of quantisation."""
        kinds = layers.kinds(config)
        # Where experts have layers of their own, or MLPs do, the other layers have neither.
        apart = not config.per_layer_config and bool({layers.MLP, layers.MOE} & set(kinds))
        dense = experts = 0
        for number, kind in enumerate(kinds):
            if kind == layers.MOE or (not apart and _has_experts(config, number)):
                routed, shared = _experts(config)
                experts, dense = experts + routed, dense + shared
            elif kind == layers.MLP or not apart:
                dense += _mlp(config.of_layer(number))
        embeddings = config.vocab_size * config.hidden_size * (2 - config.tie_word_embeddings)
        per_layer = config.vocab_size_per_layer_input * config.hidden_size_per_layer_input
        weights = cls(
            embeddings=embeddings + per_layer * len(kinds),
            mixers=_mixers(config),
            dense=dense,
            experts=experts,
            active_share=(config.num_experts_per_tok or 0) / config.num_experts if experts else 0,
        )
        if size_bytes:
            return replace(weights, scale=size_bytes / weights.size_bytes)
        return replace(weights, bits=quantization.weight_bits(config))

    @classmethod
    def given(cls, size_bytes: int) -> Self:
        """Of a model whose config says nothing of use. It is taken for dense, in 16 bits."""
        return cls(0, 0, size_bytes * 8 // PLAIN_BITS, 0, 0)

    @property
    def parameters(self) -> int:
        return self.embeddings + self.mixers + self.dense + self.experts

    @property
    def active_parameters(self) -> int:
        return round(self.embeddings + self.mixers + self.dense + self.experts * self.active_share)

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
        bits = self.embeddings * PLAIN_BITS + self.mixers * self.bits.mixers
        bits += self.dense * self.bits.dense + self.experts * expert_share * self.bits.experts
        return round(bits / 8 * self.scale)


def _mixers(config: Config) -> int:
    try:
        return sum(mixer.parameters for mixer in mixers.of_layers(config, "bfloat16"))
    except PlanError:  # so the user gave the cache's size. Count them as ordinary attention.
        return config.num_hidden_layers * 4 * config.hidden_size**2


def _mlp(config: Config) -> int:
    inner = config.intermediate_size_mlp or config.intermediate_size
    if inner is None:
        inner = 4 * config.hidden_size
    return config.mlp_matrices * config.hidden_size * inner


def _experts(config: Config) -> tuple[int, int]:
    """One layer's routed experts, and what stands beside them."""
    if not 0 < (config.num_experts_per_tok or 0) <= config.num_experts:
        raise PlanError("the config's num_experts_per_tok does not suit its experts")
    width, latent = config.hidden_size, config.moe_latent_size or 0
    inner = config.moe_intermediate_size or config.intermediate_size or 4 * width
    shared = config.shared_expert_intermediate_size or (config.n_shared_experts or 0) * inner
    beside = width * (config.mlp_matrices * shared + config.num_experts + 2 * latent)
    routed = config.num_experts * config.mlp_matrices * (latent or width) * inner
    return routed, beside + config.enable_moe_block * _mlp(config)


def _has_experts(config: Config, layer: int) -> bool:
    if config.num_experts < 2:
        return False
    if config.moe_layers is not None:
        return layer in config.moe_layers
    if config.mlp_layer_types:
        return config.mlp_layer_types[layer : layer + 1] != ["dense"]
    if isinstance(config.moe_layer_freq, list):
        return any(config.moe_layer_freq[layer : layer + 1])
    return (
        layer >= config.first_k_dense_replace
        and (layer + 1) % config.decoder_sparse_step == 0
        and layer % config.expert_layer_period == config.expert_layer_offset
        and layer not in (config.mlp_only_layers or ())
    )
