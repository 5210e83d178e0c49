"""A *document* is the full blocks of a prompt, which the model attends to without holding them.

    | stored rows ................ | held rows ......... | the cache: a question, and its answer |
      scanned by the nodes, or       in host memory, if    on the device, as usual
      streamed a chunk at a time     the store failed

Each part gives an output and a log-sum-exp, and those merge exactly. If the store fails for any
block, the layer's parts are thrown away, what is lost is computed again, and the layer starts over.
"""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import reduce
from typing import Any, NamedTuple

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from kvstore.arrays import leading
from kvstore_client.engines.transformers.caches import PrefillCache
from kvstore_client.engines.transformers.layer_blocks import (
    LayerBlocks,
    MissError,
    keys_and_values,
)

log = logging.getLogger(__name__)

_IMPLEMENTATION = "kvstore"
_BUSY = "this model is busy on another thread, with a prompt that was left in kvstore"
_NOT_COMPUTED = ("attention_mask", "position_bias", "s_aux", "sliding_window", "softcap")
# A store that keeps failing is trusted with less and less, so that every call ends.
_MISSES_TO_STREAM, _MISSES_TO_STOP_SAVING, _MISSES_TO_GIVE_UP = 2, 3, 4
# Scores at once on a CPU. Larger arrays outgrow its cache, and leave large holes in the heap.
_TILE_SCORES = 1 << 20

# The layer whose attention comes next, and its cache. Transformers tells an attention neither.
_next: ContextVar[tuple["DocumentCache", int] | None] = ContextVar("next")
_switching = threading.Lock()  # so that two calls never both take over a model's attention


class OtherAttentionError(ValueError):
    """The model asks for something other than plain, causal attention over its cache."""


class Part(NamedTuple):
    """Attention over some of the keys, in float32."""

    output: Any
    log_sum_exp: Any

    @classmethod
    def over(cls, queries: Any, keys: Any, values: Any, hidden: Any = None) -> "Part":
        keys, values, count = keys.float().mT, values.float(), queries.shape[-2]
        scores_each = queries.shape[:-2].numel() * keys.shape[-1]
        step = max(_TILE_SCORES // scores_each, 1) if queries.is_cpu else count
        part = cls(torch.empty_like(queries), queries.new_empty(*queries.shape[:-1], 1))
        with torch.autocast(queries.device.type, enabled=False):
            for start in range(0, count, step):
                scores = queries[..., (rows := slice(start, start + step)), :] @ keys
                if hidden is not None:
                    scores.masked_fill_(hidden[rows], -torch.inf)
                highest = scores.amax(-1, keepdim=True)
                sums = scores.sub_(highest).exp_().sum(-1, keepdim=True)
                part.output[..., rows, :] = scores @ values / sums
                part.log_sum_exp[..., rows, :] = highest + sums.log()
        return part

    def merge(self, other: "Part") -> "Part":
        both = torch.logaddexp(self.log_sum_exp, other.log_sum_exp)
        return Part(self.output.lerp(other.output, (other.log_sum_exp - both).exp()), both)


class Document:
    """Lengths are in rows; see `layer_blocks.py`."""

    def __init__(
        self,
        blocks: LayerBlocks,
        config: Any,
        forward: Callable[[int, int, PrefillCache], object],
        streams: Callable[[int], bool],
        chunk: int,
        save: bool,
    ) -> None:
        """`forward` runs the model over some rows, and `chunk` is the most that it is given.

        `streams` says whether so many tokens are better served by reading the stored blocks than
        by sending their queries to the nodes.
        """
        self.stored, self.saved = leading(blocks.stored), 0
        self._blocks, self._config, self._forward = blocks, config, forward
        self._streams, self._chunk, self._save = streams, chunk, save
        self._held: list[Any] = []
        self._misses, self._computing = 0, False

    @property
    def length(self) -> int:
        return self.stored + sum(map(len, self._held))

    def new_cache(self) -> "DocumentCache":
        return DocumentCache(self, self.length * self._blocks.block_tokens, self._config)

    def complete(self) -> None:
        """Computes and saves the rows that the store lacks."""
        self._computing = True
        while self.length < self._blocks.length:
            try:
                self._add_chunk()
            except MissError:
                self._take_stock()
        self._computing = False

    def attention(self, layer: int, queries: Any, tokens: int, own: Part) -> Part:
        """Adds the whole document to `own`. `queries` is [batch, kv_heads, queries, head_dim]."""
        while True:
            try:
                return reduce(Part.merge, self._parts(layer, queries, tokens), own)
            except MissError:
                if self._computing:  # this pass would be of rows that now follow a gap
                    raise
            # Within the model's forward pass, so that `generate` notices nothing but the delay.
            self._take_stock()
            self.complete()

    def _parts(self, layer: int, queries: Any, tokens: int) -> Iterator[Part]:
        blocks, batch = self._blocks, len(queries)
        if self._streams(batch * tokens):
            for start in range(0, self.stored, self._chunk):
                read = blocks.read(layer, start, min(start + self._chunk, self.stored))
                yield Part.over(queries, *keys_and_values(read))
        elif self.stored:
            found = blocks.attend(layer, self.stored, queries.transpose(0, 1).flatten(1, 2))
            output, sums = (each.unflatten(1, (batch, -1)).transpose(0, 1) for each in found)
            yield Part(output, sums.unsqueeze(-1))
        for rows in self._held:
            yield Part.over(queries, *keys_and_values(rows[:, layer].to(queries.device)))

    def _add_chunk(self) -> None:
        blocks, start = self._blocks, self.length
        stop = min(start + self._chunk, blocks.length)
        if not self._held:  # stop where stored rows go on
            stop = start + leading(~blocks.stored[start:stop])
        self._forward(start, stop, cache := self.new_cache())
        rows = blocks.pack(cache, 0, stop - start)
        written = blocks.write(start, rows) if self._save and not self._held else 0
        self.saved += written
        if written:
            self.stored = leading(blocks.stored)
        if written < len(rows):
            if self._save and not self._held:
                log.warning("kvstore: the rest of a prompt is not stored, so host memory holds it")
            self._held.append(rows[written:].cpu())

    def _take_stock(self) -> None:
        """Finds what the store still has."""
        self._misses += 1
        if self._misses < _MISSES_TO_GIVE_UP:
            matched = self._blocks.match()
        else:
            self._blocks.stored[:] = matched = 0
        self._save &= self._misses < _MISSES_TO_STOP_SAVING
        if matched < self.stored:
            first = matched * self._blocks.block_tokens
            log.warning("kvstore: a prompt is computed again from token %d, which was lost", first)
            self._held = []
        elif self._misses >= _MISSES_TO_STREAM:
            log.warning("kvstore: the nodes do not attend in time, so the blocks are read instead")
            self._streams = lambda _: True
        if not self._held:
            self.stored = matched


class DocumentCache(PrefillCache):
    """Holds only the tokens after a document, and counts the document's too."""

    def __init__(self, document: Document, tokens: int, config: Any) -> None:
        super().__init__(config=config)
        self.document, self._document_tokens = document, tokens

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._document_tokens + int(super().get_seq_length(layer_idx))

    def update(self, keys: Any, values: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        if (skipped := _next.get(False)) is False:
            raise ValueError("this cache lacks its prompt, which was left in kvstore")
        if skipped:
            raise OtherAttentionError("a layer goes around Transformers' attention interface")
        _next.set((self, layer_idx))
        return super().update(keys, values, layer_idx, *args, **kwargs)


@contextlib.contextmanager
def attending(model: Any) -> Iterator[None]:
    """Meanwhile the model runs only on this thread, and only with a `DocumentCache`."""
    with _switching:
        if (own := model.config._attn_implementation) == _IMPLEMENTATION:
            raise RuntimeError(_BUSY)
        model.set_attn_implementation(_IMPLEMENTATION)
    token = _next.set(None)
    try:
        if model.config._attn_implementation != _IMPLEMENTATION:
            raise OtherAttentionError("it does not use Transformers' attention interface")
        yield
    finally:
        model.set_attn_implementation(own)
        _next.reset(token)


def _mask(*_: Any, **__: Any) -> None:
    """Ours needs none. Another thread's pass would go on without one once this call had ended."""
    if _next.get(False) is False:
        raise RuntimeError(_BUSY)


def _attention(
    _: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any
) -> tuple[Any, None]:
    if (expected := _next.get(False)) is False:
        raise RuntimeError(_BUSY)
    if not isinstance(expected, tuple):
        raise OtherAttentionError("its attention runs without the cache that kvstore gave it")
    _next.set(None)
    cache, layer = expected
    options["attention_mask"] = attention_mask
    if asked := [name for name in _NOT_COMPUTED if options.get(name) is not None]:
        raise OtherAttentionError(f"its attention takes {asked[0]}")
    if key is not cache.layers[layer].keys or value is not cache.layers[layer].values:
        raise OtherAttentionError("it attends to something other than what it caches")
    batch, heads, tokens, width = query.shape
    scale = width**-0.5 if options.get("scaling") is None else options["scaling"]
    queries = (query.float() * scale).reshape(batch, key.shape[1], -1, width)
    later = None
    if tokens > 1:
        later = key.new_ones(tokens, key.shape[2], dtype=bool).triu(key.shape[2] - tokens + 1)
        later = later.repeat(heads // key.shape[1], 1)
    whole = cache.document.attention(layer, queries, tokens, Part.over(queries, key, value, later))
    return whole.output.reshape(query.shape).transpose(1, 2).contiguous().to(query.dtype), None


AttentionInterface.register(_IMPLEMENTATION, _attention)
AttentionMaskInterface.register(_IMPLEMENTATION, _mask)
