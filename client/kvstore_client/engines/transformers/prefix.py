"""One prompt's blocks in the store. Lengths are in blocks."""

from dataclasses import replace

import numpy as np
import torch

from kvstore import Keys, Namespace
from kvstore_client import Client
from kvstore_client.engines.common import in_calls, unlinked
from kvstore_client.engines.transformers.caches import Layout, PrefillCache
from kvstore_client.engines.transformers.prompt import Prompt


class StoredPrefix:
    def __init__(self, store: Client, space: Namespace, layout: Layout, prompt: Prompt) -> None:
        self.block_tokens = space.block_tokens
        self._store, self._layout, self._prompt = store, layout, prompt
        self._keys = prompt.keys(space)
        self._state_space = replace(space, part="state")

    def match(self) -> int:
        return self._store.match(self._keys)

    def restore(self, matched: int, cache: PrefillCache) -> int:
        """Fills an empty cache with as many of the leading blocks as can be used."""
        layout = self._layout
        if not (length := self._usable(matched)):
            return 0
        blocks = layout.last_blocks(tensors := layout.empty(length), length)
        hit = in_calls(self._store.get_into, self._keys[:length], blocks, layout.block_bytes)
        if not hit.all():
            length = self._usable(int(hit.argmin()))
        if not length or not self._restore_states(length, cache):
            return 0
        layout.fill(cache, tensors, length)
        return length

    def save(self, start: int, stop: int, cache: PrefillCache) -> int:
        """Saves what the last prefill added. Returns how many of those blocks are stored."""
        assert cache.attended
        blocks = self._layout.last_blocks(self._layout.in_order(cache.attended), stop - start)
        stored = in_calls(self._store.put, self._keys[start:stop], blocks, self._layout.block_bytes)
        if self._layout.states and stored.all():
            states = [state.to(self._layout.device) for _, state in cache.states()]
            in_calls(self._store.put, self._state_keys(stop), states, [s.nbytes for s in states])
        return int(stored.sum())

    def _usable(self, length: int) -> int:
        """The longest prefix of that many blocks from which the model can go on."""
        length = self._prompt.cut_at_most(length)
        if not length or not self._layout.states:
            return length
        first_states = self._state_space.named(_state_name(key, 0) for key in self._keys[:length])
        return int(np.flatnonzero(self._store.contains(first_states)).max(initial=-1)) + 1

    def _restore_states(self, length: int, cache: PrefillCache) -> bool:
        samples = self._layout.states
        out = [torch.empty_like(sample, device=self._layout.device) for sample in samples.values()]
        sizes = [state.nbytes for state in out]
        if not in_calls(self._store.get_into, self._state_keys(length), out, sizes).all():
            return False
        states = {at: state.to(samples[at].device) for at, state in zip(samples, out, strict=True)}
        cache.set_states(states, length * self.block_tokens)
        return True

    def _state_keys(self, length: int) -> Keys:
        last = self._keys[length - 1]
        names = (_state_name(last, n) for n in range(len(self._layout.states)))
        return unlinked(self._state_space.named(names))


def _state_name(last_key: bytes, number: int) -> bytes:
    return b"%b%d" % (last_key, number)
