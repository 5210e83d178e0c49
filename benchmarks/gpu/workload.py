"""The model, and how much of everything is measured."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import transformers

from kvstore_cli.plan.cache import Cache
from kvstore_cli.plan.config import complete
from kvstore_cli.plan.source import read_config
from tests.engines.vllm_engine import SMOL

QUESTION_TOKENS = 8  # fewer than a block, so that every engine computes these and loads the rest


@dataclass(frozen=True)
class Workload:
    # Ungated, Apache-licensed and of the most common size: it fits a GPU of 24 GB. A much smaller
    # one would prefill more quickly than its cache can be loaded.
    model: str = "Qwen/Qwen3-8B"
    device: str = "cuda"
    dtype: str = "bfloat16"
    # Restores. Each turn loads each of the prompts once.
    prompts: int = 3
    prompt_tokens: int = 8192
    answer_tokens: int = 16
    turns: int = 3
    # Saves. Some requests decode, while others arrive one by one with new prompts.
    running: int = 8
    arrivals: int = 80
    arrival_tokens: int = 1024
    steps_between: int = 12
    # Only for the test of this benchmark: the engines take the tests' shortcuts.
    quick: bool = False

    @functools.cached_property
    def cache(self) -> Cache:
        return Cache.of(complete(read_config(self.model)), self.dtype)

    @property
    def has_full_attention(self) -> bool:
        """In every layer."""
        kinds = "attention", "latent"
        return all(layer.kind in kinds and not layer.window for layer in self.cache.layers)

    @property
    def prompt_bytes(self) -> int:
        return self.cache.bytes_per_token * self.prompt_tokens

    @property
    def room_bytes(self) -> int:
        """For a store. Twice the prompts, so that none of them is evicted."""
        return 2 * self.prompts * self.prompt_bytes

    @functools.cached_property
    def tokenizer(self) -> Any:
        return transformers.AutoTokenizer.from_pretrained(self.model)

    def prompt(self, tokens: int, seed: int) -> list[int]:
        """A list of so many tokens, and then a question that is the same for every seed."""
        coins = np.random.default_rng(seed).integers(1000, size=tokens)
        lines = "".join(f"Locker {n} holds {count} coins.\n" for n, count in enumerate(coins))
        text = self.tokenizer.encode(f"List {seed}\n{lines[: 8 * tokens]}")
        question = self.tokenizer.encode("\nAs the list says, locker 0 holds")
        return [*text[:tokens], *question[-QUESTION_TOKENS:]]


ON_A_GPU = Workload()
ON_A_CPU = replace(
    ON_A_GPU,
    model=SMOL,
    device="cpu",
    dtype="float32",
    prompts=2,
    prompt_tokens=512,
    turns=2,
    running=2,
    arrivals=8,
    arrival_tokens=128,
    steps_between=6,
)
