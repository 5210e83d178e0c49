"""One prompt, and the places where it may be cut. No cut falls among its images."""

from typing import Any

import torch

from kvstore import Keys, Namespace
from kvstore_client.engines import identity
from kvstore_client.engines.transformers.naming import tensor_hash

IMAGE_INPUTS = ("pixel_values", "pixel_attention_mask", "image_sizes")
# Marks images' tokens, for models in which those attend to each other in both directions.
TOKEN_TYPES = "token_type_ids"


class Prompt:
    """Lengths and cuts are in blocks."""

    def __init__(self, ids: Any, inputs: dict[str, Any], config: Any, block_tokens: int) -> None:
        self.ids = ids
        self._block_tokens = block_tokens
        self._image_inputs = {
            name: inputs[name]
            for name in (*IMAGE_INPUTS, TOKEN_TYPES)
            if inputs.get(name) is not None
        }
        self._images = range(0)  # the blocks from the first image to the last
        if "pixel_values" in self._image_inputs:
            blocks = (ids[0] == config.image_token_id).nonzero().flatten() // block_tokens
            # A model reads token types from position 0, whatever its cache holds.
            first = 0 if TOKEN_TYPES in self._image_inputs else int(blocks[0])
            self._images = range(first, int(blocks[-1]) + 1)
        # The last token is never stored, since `generate` needs one to compute.
        self.storable = self.cut_at_most((ids.shape[1] - 1) // block_tokens)

    def keys(self, space: Namespace) -> Keys:
        hashes = {
            name: tensor_hash(torch.as_tensor(self._image_inputs[name]))
            for name in IMAGE_INPUTS
            if name in self._image_inputs
        }
        images = identity.digest([hashes, TOKEN_TYPES in self._image_inputs]).encode()
        extras = {self._images.start: images} if self._images else {}
        return space.keys(self.ids[0].cpu().numpy(), extras)[: self.storable]

    def cut_at_most(self, blocks: int) -> int:
        """The last place, up to this many blocks, where the prompt may be cut."""
        return self._images.start if blocks in self._images else blocks

    def prefill_inputs(self, start: int, stop: int) -> dict[str, Any]:
        span = slice(start * self._block_tokens, stop * self._block_tokens)
        inputs = {
            "input_ids": self.ids[:, span],
            "attention_mask": torch.ones_like(self.ids[:, : span.stop]),
        }
        if self._images and start <= self._images.start < stop:
            inputs |= self._image_inputs
            if TOKEN_TYPES in inputs:
                inputs[TOKEN_TYPES] = inputs[TOKEN_TYPES][:, span]
        return inputs

    def spent_inputs(self) -> list[str]:
        """Those that `generate` must not see again, once the storable blocks are in its cache."""
        return list(self._image_inputs) if self._images.stop <= self.storable else []
