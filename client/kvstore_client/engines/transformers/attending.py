"""A model that can leave a long prompt's keys and values in the store while it answers."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from transformers import DynamicLayer

from kvstore import Namespace
from kvstore_client import Client
from kvstore_client.engines.transformers import costs, unsupported
from kvstore_client.engines.transformers.caches import Layout, PrefillCache
from kvstore_client.engines.transformers.document import Document, OtherAttentionError, attending
from kvstore_client.engines.transformers.layer_blocks import LayerBlocks, MissError, shape_of
from kvstore_client.engines.transformers.model import StoredModel, Usage
from kvstore_client.engines.transformers.prompt import Prompt

_PLACES = ("auto", "store", "engine")
_LEAST_MEASURED = 8  # blocks of a layer; the time for fewer is mostly that of the call
_MOST_SENT_TOKENS = 256  # while no rates are known, a longer pass streams the blocks
_DEFAULT_REPLY_TOKENS = 20  # as in `generate`


class AttendingModel(StoredModel):
    """See docs/attention.md. `kv` and `reply_tokens` may be changed between calls."""

    def __init__(
        self,
        model: Any,
        store: Client,
        *,
        kv: str = "auto",
        reply_tokens: int | None = None,
        max_cache_bytes: int | None = None,
        chunk_tokens: int = 1024,
        block_tokens: int = 64,
        trust_hooks: bool = False,
        name: str | None = None,
    ) -> None:
        if not 0 < block_tokens <= chunk_tokens:
            raise ValueError(f"block_tokens must be from 1 to chunk_tokens, not {block_tokens}")
        self.kv, self.reply_tokens = _checked(kv), reply_tokens
        self._max_cache_bytes, self._chunk = max_cache_bytes, chunk_tokens // block_tokens
        self._rates: costs.Rates | None = None
        super().__init__(
            model, store, block_tokens=block_tokens, trust_hooks=trust_hooks, name=name
        )

    @contextlib.contextmanager
    def _prefilled(
        self, prompt: Prompt, space: Namespace, save: bool, settings: Any
    ) -> Iterator[PrefillCache]:
        blocks = LayerBlocks(self._store, space, self._samples, prompt)
        matched = blocks.match()
        rates = self._measured(blocks, matched) if _checked(self.kv) == "auto" else None
        if self._loads(prompt, blocks, matched, rates, settings):
            yield self._prefill(prompt, blocks, matched, save)
            return
        streams = rates.streams if rates else lambda tokens: tokens > _MOST_SENT_TOKENS
        document, tokens = self._document(prompt, blocks, streams, save), blocks.block_tokens
        try:
            with attending(self._base):
                document.complete()
                yield document.new_cache()
        finally:
            self.last = Usage(0, document.saved * tokens, remote_tokens=document.stored * tokens)

    def _loads(
        self,
        prompt: Prompt,
        blocks: LayerBlocks,
        matched: int,
        rates: costs.Rates | None,
        settings: Any,
    ) -> bool:
        # Guidance runs the model with a second cache, and so needs the model's own attention.
        if not blocks.length or settings.guidance_scale not in (None, 1):
            return True
        tokens, block_tokens = prompt.ids.shape[1], blocks.block_tokens
        longest = settings.max_new_tokens or _DEFAULT_REPLY_TOKENS
        if not settings.max_new_tokens and settings.max_length:
            longest = max(settings.max_length - tokens, longest)
        # Phi-3 and its kin drop their cache on passing this length, and compute it all again.
        switch = getattr(self._base.config, "original_max_position_embeddings", None) or 0
        if blocks.length * block_tokens <= switch < tokens + longest - 1:
            return True
        if self.kv != "auto":
            return self.kv == "engine"
        copies = max(settings.num_beams or 1, settings.num_return_sequences or 1)
        if not costs.fits(self._samples, copies * (tokens + longest), self._max_cache_bytes):
            return False
        if not rates or blocks.length - matched > self._chunk:
            return True
        passes = Counter({copies: min(self.reply_tokens or longest, longest) - 1})
        passes[copies * (tokens - blocks.length * block_tokens)] += 1
        if new := (blocks.length - matched) * block_tokens:
            passes[new] += 1
        return rates.loading_s(matched, passes) <= rates.leaving_s(matched, passes)

    def _measured(self, blocks: LayerBlocks, matched: int) -> costs.Rates | None:
        if matched < _LEAST_MEASURED:
            return None
        if not (self._rates and self._rates.hold_for(matched)):
            try:
                heads = self._base.config.num_attention_heads
                self._rates = costs.Rates.measure(blocks, matched, heads)
            except MissError:
                return None
        return self._rates

    def _document(
        self, prompt: Prompt, blocks: LayerBlocks, streams: Callable[[int], bool], save: bool
    ) -> Document:
        def forward(start: int, stop: int, cache: PrefillCache) -> None:
            self._forward(prompt.prefill_inputs(start, stop), cache)

        return Document(blocks, self._base.config, forward, streams, self._chunk, save)

    def _probe(self, space: Namespace) -> Layout:
        layout, self._rates = super()._probe(space), None
        self._samples = layout.samples[::2]
        try:
            _check_layout(self._base.config, layout, space.block_tokens)
            self._compare_attention(replace(space, block_tokens=2))
        except ValueError as error:
            raise unsupported.refusal(self._base, str(error)) from None
        return layout

    def _compare_attention(self, space: Namespace) -> None:
        """Runs a short prompt with the model's attention, and with ours. It uses no store."""
        config, ids = self._base.config, torch.arange(3, 11).unsqueeze(0)
        whole = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        own = self._forward(whole, PrefillCache(config=config)).logits[0, -1].float()
        prompt = Prompt(ids, {}, config, space.block_tokens)
        blocks = LayerBlocks(self._store, space, self._samples, prompt)
        document = self._document(prompt, blocks, lambda _: False, save=False)
        with attending(self._base):
            document.complete()
            tail = whole | {"input_ids": ids[:, blocks.length * space.block_tokens :]}
            ours = self._forward(tail, document.new_cache()).logits[0, -1].float()
        is_float32 = self._samples[0].dtype == torch.float32
        autocast = torch.is_autocast_enabled(self._base.device.type)
        tolerance = 0.01 if is_float32 and not autocast else 0.25
        if not (ours - own).std() <= tolerance * own.std():
            raise OtherAttentionError("its attention is not the plain, causal kind")


def _check_layout(config: Any, layout: Layout, block_tokens: int) -> None:
    if config.get_text_config() is not config:
        raise ValueError("attention on the node is only for models of text")
    if any(type(layer) is not DynamicLayer for layer in PrefillCache(config=config).layers):
        raise ValueError("attention on the node needs full attention in every layer")
    if len({shape_of(sample, block_tokens) for sample in layout.samples}) > 1:
        raise ValueError("attention on the node needs all keys and values to have one shape")


def _checked(kv: str) -> str:
    if kv not in _PLACES:
        raise ValueError(f"kv must be one of {', '.join(_PLACES)}, not {kv!r}")
    return kv
