"""Restores a prompt's blocks, computes and saves the rest, and leaves its tail to `generate`."""

import contextlib
import inspect
import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from kvstore import Namespace
from kvstore.namespace import check_codec
from kvstore.protocol import MAX_BLOCK_BYTES
from kvstore_client import Client
from kvstore_client.engines.common import describe_cache
from kvstore_client.engines.transformers import hooks, unsupported
from kvstore_client.engines.transformers.caches import Layout, PrefillCache, cache_argument
from kvstore_client.engines.transformers.layer_blocks import LayerBlocks
from kvstore_client.engines.transformers.naming import NamespaceBuilder
from kvstore_client.engines.transformers.prefix import StoredPrefix
from kvstore_client.engines.transformers.prompt import Prompt

log = logging.getLogger(__name__)

_PROBE_TOKENS = 3


class Usage(NamedTuple):
    """What the store did for one call."""

    restored_tokens: int = 0
    saved_tokens: int = 0
    bypassed: str | None = None  # why the call ran without the store
    remote_tokens: int = 0  # whose keys and values an `AttendingModel` left in the store


class StoredModel:
    """A model, or a PEFT model, whose `generate` shares its prefills through the store."""

    def __init__(
        self,
        model: Any,
        store: Client,
        *,
        block_tokens: int = 64,
        trust_hooks: bool = False,
        name: str | None = None,
        codec: str | None = None,
    ) -> None:
        check_codec(codec)  # before the weights are hashed
        self.last = Usage()
        self._model = model
        self._trust_hooks = trust_hooks
        self._base = model.get_base_model() if hasattr(model, "get_base_model") else model
        self._cache_argument = cache_argument(self._base) or ""
        self._store = store.forgiving()
        self._namespaces = NamespaceBuilder(self._base, block_tokens, name, codec)
        self._probed_space: Namespace | None = None  # the one that `_layout` was found for
        self._warned: set[str] = set()
        if self._base is not model and model.active_peft_config.is_prompt_learning:
            raise unsupported.refusal(model, "its adapter adds tokens of its own")
        self._identify()

    def generate(
        self, inputs: Any = None, *, salt: str = "", save: bool = True, **arguments: Any
    ) -> Any:
        """Takes and returns what the model's own `generate` does.

        Calls share blocks only if they have the same `salt`. With `save=False`, none is written.
        """
        ids = arguments.pop("input_ids", None) if inputs is None else inputs
        others = dict(arguments)
        settings, others = self._base._prepare_generation_config(
            others.pop("generation_config", None), **others
        )
        reason = unsupported.call_obstacle(self._base, ids, settings, others)
        if not reason and not self._trust_hooks:
            reason = hooks.added_code(self._model)
        if reason:
            self._bypass(reason)
            return self._model.generate(inputs=ids, **arguments)

        space = self._identify()
        prompt = Prompt(ids, others, self._base.config, space.block_tokens)
        with self._prefilled(prompt, replace(space, salt=salt), save, settings) as cache:
            if prompt.storable:
                if (copies := max(settings.num_beams, settings.num_return_sequences)) > 1:
                    cache.reorder_cache(torch.zeros(copies, dtype=torch.long))
                arguments |= {self._cache_argument: cache, "attention_mask": torch.ones_like(ids)}
                for name in prompt.spent_inputs():
                    del arguments[name]
            return self._model.generate(inputs=ids, **arguments)

    @contextlib.contextmanager
    def _prefilled(
        self, prompt: Prompt, space: Namespace, save: bool, settings: Any
    ) -> Iterator[PrefillCache]:
        """A cache that stands for the prompt's full blocks, while `generate` runs."""
        prefix = StoredPrefix(self._store, space, self._layout, prompt)
        yield self._prefill(prompt, prefix, prompt.cut_at_most(prefix.match()), save)

    @torch.no_grad()
    def _prefill(
        self, prompt: Prompt, prefix: StoredPrefix | LayerBlocks, matched: int, save: bool
    ) -> PrefillCache:
        cache = PrefillCache(config=self._base.config)
        done = restored = prefix.restore(matched, cache)
        saved = 0
        # Other prompts are likely to branch off where this one does. If no recurrent state was
        # stored at that point, the prefill stops there to save one.
        for stop in matched, prompt.storable:
            if stop > done:
                self._forward(prompt.prefill_inputs(done, stop), cache)
                saved += prefix.save(done, stop, cache) if save else 0
                done, cache.attended = stop, None
        self.last = Usage(restored * prefix.block_tokens, saved * prefix.block_tokens)
        log.debug("kvstore: a prompt of %d tokens: %s", prompt.ids.shape[1], self.last)
        return cache

    def _identify(self) -> Namespace:
        if reason := unsupported.model_obstacle(self._base):
            raise unsupported.refusal(self._base, reason)
        space = self._namespaces.namespace()
        if space != self._probed_space:
            self._layout = self._probe(space)
            self._probed_space = space
            describe_cache(self._store, space, self._namespaces.fields)
        return space

    def _probe(self, space: Namespace) -> Layout:
        """Only a prefill shows what a model puts in its cache."""
        cache = PrefillCache(config=self._base.config)
        ids = torch.arange(_PROBE_TOKENS).unsqueeze(0)
        self._forward({"input_ids": ids, "attention_mask": torch.ones_like(ids)}, cache)
        if reason := unsupported.probe_obstacle(self._base.config, cache, _PROBE_TOKENS):
            raise unsupported.refusal(self._base, reason)
        layout = Layout(cache, block_tokens := space.block_tokens)
        if layout.block_bytes > MAX_BLOCK_BYTES:
            raise ValueError(
                f"a block of {block_tokens} tokens is over 256 MiB; lower block_tokens"
            )
        return layout

    @torch.no_grad()
    def _forward(self, inputs: dict[str, Any], cache: PrefillCache) -> Any:
        device = self._base.device
        inputs = {name: x.to(device) if torch.is_tensor(x) else x for name, x in inputs.items()}
        accepted = inspect.signature(self._base.forward).parameters
        if "logits_to_keep" in accepted:
            inputs["logits_to_keep"] = 1
        # Give positions as `generate` does. Left to themselves, some models do not count from 0.
        if "position_ids" in accepted:
            stop = inputs["attention_mask"].shape[1]
            start = stop - inputs["input_ids"].shape[1]
            inputs["position_ids"] = torch.arange(start, stop, device=device).unsqueeze(0)
        cache.attended = {}
        return self._model(**inputs, **{self._cache_argument: cache}, use_cache=True)

    def _bypass(self, reason: str) -> None:
        self.last = Usage(bypassed=reason)
        if reason not in self._warned:
            self._warned.add(reason)
            log.warning("kvstore: a call to generate runs without the store, since %s", reason)
