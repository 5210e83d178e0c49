"""Names each image, video or sound by its content.

vLLM names an item by the `uuid` that its request gives, if any, and a connector cannot tell such a
name from a hash. Any caller could thus store one image's blocks under the name of another.

Hashing the content into our keys alone would not do. vLLM's prefix cache and encoder cache also go
by the name, so we could save blocks that they took from an earlier item with that name. Hence the
item itself is renamed, before the scheduler sees it.
"""

import uuid
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any

from vllm.multimodal.hasher import MultiModalHasher


class MediaNamer:
    def __init__(self, config: Any, core: Any, *, trust_ids: bool) -> None:
        self._trust_ids = trust_ids
        settings = config.model_config.multimodal_config
        self._algorithm = settings.mm_hasher_algorithm if settings else "sha256"
        self._run = uuid.uuid4().hex
        # An encoder in another process files its outputs under vLLM's names, so those must stay.
        self._renames = not trust_ids and core is not None and config.ec_transfer_config is None
        if self._renames:
            # vLLM calls this in its input thread, so hashing holds up no step.
            core.preprocess_add_request = self._renaming(core.preprocess_add_request)

    def can_share(self, request: Any) -> bool:
        """Whether the names of the request's items mean the same content in every engine."""
        return self._trust_ids or all(
            self._renames and item.data is not None for item in request.mm_features
        )

    def _renaming(self, preprocess: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(preprocess)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            request, wave = preprocess(*args, **kwargs)
            if request.mm_features:
                request.mm_features = [self._renamed(item) for item in request.mm_features]
                request.block_hashes.clear()
                request.update_block_hashes()
            return request, wave

        return wrapper

    def _renamed(self, item: Any) -> Any:
        """A copy, since the samples of one prompt share their items."""
        if item.data is None:
            return item
        inputs = {name: field.data for name, field in item.data.items()}
        content = MultiModalHasher.hash_kwargs(
            self._algorithm,
            inputs=inputs,
            embedded=item.mm_position.is_embed,
            # With `--mm-processor-cache-type shm` the inputs are only a handle, which means
            # nothing to another engine.
            run=self._run if "address" in inputs else None,
        )
        return replace(item, identifier=f"{item.identifier}:{content}")
