"""A Transformers cache as blocks.

A block holds the keys and values of its tokens for every attention layer, windowed or not, so any
prefix can be restored. A recurrent layer has only a state, which is right for one length alone.
"""

import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import DynamicCache

from kvstore_client import Paged


def cache_argument(model: Any) -> str | None:
    """What this model, in this version of Transformers, calls its cache."""
    accepted = inspect.signature(model.forward).parameters
    return next((name for name in ("cache", "past_key_values") if name in accepted), None)


class PrefillCache(DynamicCache):
    """Records all the keys and values of a prefill, since a windowed layer keeps only the last."""

    attended: dict[int, tuple[Any, Any]] | None = None  # by layer, while recording

    def update(self, keys: Any, values: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        result = super().update(keys, values, layer_idx, *args, **kwargs)
        if self.attended is not None and keys is not None:
            self.attended[layer_idx] = result
        return result

    def states(self) -> Iterator[tuple["StatePlace", Any]]:
        for index, layer in enumerate(self.layers):
            for kind in "conv", "recurrent":
                for number, state in getattr(layer, f"{kind}_states", {}).items():
                    if state is not None:
                        yield StatePlace(index, kind, number), state

    def set_states(self, states: dict["StatePlace", Any], tokens: int) -> None:
        for place, state in states.items():
            getattr(self, f"update_{place.kind}_state")(state, place.layer, place.number)
            # Later versions count a recurrent layer's tokens.
            if hasattr(layer := self.layers[place.layer], "cumulative_length_linear"):
                layer.cumulative_length_linear.fill_(tokens)


class StatePlace(NamedTuple):
    layer: int
    kind: str
    number: int


class Layout:
    """The shapes, types and devices of a model's cache, as a short prefill showed them."""

    def __init__(self, probed: PrefillCache, block_tokens: int) -> None:
        assert probed.attended
        self.states = dict(probed.states())
        self._block_tokens = block_tokens
        self._layers = sorted(probed.attended)
        self.samples = self.in_order(probed.attended)  # each [1, heads, tokens, width]
        self._widths = [sample[0, :, 0].nbytes * block_tokens for sample in self.samples]
        self.block_bytes = sum(self._widths)
        # A model may span devices of any kind. A call to the client takes one: CUDA, or the CPU.
        self.device = self.samples[0].device if self.samples[0].is_cuda else "cpu"

    def empty(self, count: int) -> list[Any]:
        """Room for `count` blocks, as each layer's keys and then its values."""
        if self.device == "cpu":  # NumPy asks for huge pages, which spares most page faults
            memory = torch.from_numpy(np.empty(count * self.block_bytes, np.uint8))
        else:
            memory = torch.empty(count * self.block_bytes, dtype=torch.uint8, device=self.device)
        parts = memory.split([count * width for width in self._widths])
        return [
            part.view(sample.dtype).view(1, sample.shape[1], -1, sample.shape[3])
            for part, sample in zip(parts, self.samples, strict=True)
        ]

    def in_order(self, attended: dict[int, tuple[Any, Any]]) -> list[Any]:
        return [tensor for layer in self._layers for tensor in attended[layer]]

    def last_blocks(self, tensors: list[Any], count: int) -> Paged:
        """In place, unless a tensor is on another device than `self.device`."""
        tails = (tensor[0, :, -count * self._block_tokens :].to(self.device) for tensor in tensors)
        layers = [tail.unflatten(1, (count, -1)).transpose(0, 1) for tail in tails]
        return Paged(layers, range(count))

    def fill(self, cache: PrefillCache, tensors: list[Any], count: int) -> None:
        """Gives an empty cache the first `count` blocks."""
        heads = (
            tensor[:, :, : count * self._block_tokens].to(sample.device)
            for tensor, sample in zip(tensors, self.samples, strict=True)
        )
        for layer in self._layers:
            cache.update(next(heads), next(heads), layer)
