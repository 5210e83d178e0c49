"""How far into a prompt the store can take a request. It runs beside the scheduler, in threads."""

import logging
import math
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from vllm.v1.request import Request

from kvstore import Keys
from kvstore_client import Client
from kvstore_client.deadline import Deadline
from kvstore_client.engines.identity import digest
from kvstore_client.engines.vllm import naming
from kvstore_client.engines.vllm.chain import Chain, part_keys
from kvstore_client.engines.vllm.groups import Group
from kvstore_client.engines.vllm.messages import Adapter, Layout, Shard
from kvstore_client.engines.vllm.metrics import logger
from kvstore_client.engines.vllm.prefill import Prefill

_THREADS = 4
# For a while after the store has let a lookup time out, requests wait only briefly for it.
_WARY_FOR_S = 10.0
_WARY_TIMEOUT_S = 0.1


class Found(NamedTuple):
    chain: Chain
    adapter: Adapter | None
    epoch: str
    tokens: int
    reason: str  # why there are no more
    seconds: float


class Finder:
    def __init__(
        self, config: Any, client: Client, revision: str | None, *, always_load: bool
    ) -> None:
        self.prefill = Prefill()
        self._always_load = always_load
        self._config = config
        self._space = naming.namespace(config, revision)
        self._timeout_s = client.deadline().remaining_s
        self._client = client
        self._threads = ThreadPoolExecutor(_THREADS, "kvstore-lookup")
        self._wary_until = 0.0
        self._layouts: list[Layout] = []
        self._shards: dict[Group, list[Shard]] = {}

    @property
    def ready(self) -> bool:
        """Keys depend on every worker's layout, which arrives with the engine's first step."""
        return bool(self._shards)

    def add_layouts(self, layouts: list[Layout], groups: list[Group]) -> None:
        self._layouts += layouts
        if len(self._layouts) == self._config.parallel_config.world_size:
            layout = digest((self._space.layout, sorted(self._layouts)))
            self._space = replace(self._space, layout=layout)
            self._shards = {
                group: sorted({each.shard for each in self._layouts if group.index in each.groups})
                for group in groups
            }

    def start(self, request: Request, epoch: str, excuse: str | None) -> Future[Found]:
        """Makes the request's keys and, unless there is an excuse, asks the store for them."""
        return self._threads.submit(self._find, request, epoch, excuse, time.monotonic())

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _find(self, request: Request, epoch: str, excuse: str | None, started: float) -> Found:
        space, adapter = replace(self._space, part=epoch, salt=request.cache_salt), None
        if lora := request.lora_request:
            adapter = Adapter(lora.lora_int_id, lora.lora_name, naming.adapter_fingerprint(lora))
            settings = naming.adapter_settings(self._config)
            space = replace(space, lora=digest((adapter.fingerprint, settings)))
        chain = Chain(space, request.all_token_ids, request.mm_features)
        tokens, reason = (0, excuse) if excuse else self._ask(chain, request.num_tokens, started)
        return Found(chain, adapter, epoch, tokens, reason, time.monotonic() - started)

    def _ask(self, chain: Chain, length: int, queued: float) -> tuple[int, str]:
        """The last position where every shard of every group has all that it needs."""
        step = math.lcm(*(group.block_tokens for group in self._shards))
        # The last token is always computed, since only that gives logits.
        possible = end = (length - 1) // step * step
        wary = time.monotonic() < self._wary_until
        if wary and time.monotonic() > queued + self._timeout_s:
            return 0, "the store did not answer in time"
        parts = {group: self._parts(chain, group, possible) for group in self._shards}
        deadline = Deadline(min(self._timeout_s, _WARY_TIMEOUT_S) if wary else self._timeout_s)
        for group, keys in parts.items():
            if end and group.needs_all:
                blocks = self._client.match(keys, timeout=deadline) // len(self._shards[group])
                end = min(end, blocks * group.block_tokens // step * step)
        windows = {group: keys for group, keys in parts.items() if not group.needs_all}
        tokens = self._last_resumable(windows, end, step, deadline) if end and windows else end

        if deadline.remaining_s <= 0:
            if not wary:
                self._wary_until = time.monotonic() + _WARY_FOR_S
            return tokens, "the store did not answer in time"
        if possible:
            self._wary_until = 0.0
        if tokens and not self._always_load:
            load_s = self._load_s(parts, tokens, deadline)
            if self.prefill.is_quicker(tokens, load_s):
                return 0, f"computing is quicker than a load of {load_s:.2f} s"
        if tokens == possible:
            return tokens, "the rest is less than a block"
        if logger.isEnabledFor(logging.DEBUG) and (error := self._outage(deadline)):
            return tokens, f"the store is down: {error!r}"
        if tokens < end:
            return tokens, "no window or recurrent state is stored beyond that"
        return tokens, "the next block is not stored"

    def _load_s(self, parts: dict[Group, Keys], tokens: int, deadline: Deadline) -> float:
        """Windows and recurrent states are left out, as they do not grow with the prompt."""
        return sum(
            self._client.estimate(
                keys[: tokens // group.block_tokens * len(self._shards[group])], timeout=deadline
            )
            for group, keys in parts.items()
            if group.needs_all
        )

    def _last_resumable(
        self, parts: dict[Group, Keys], end: int, step: int, deadline: Deadline
    ) -> int:
        flags = self._client.contains(Keys.join(parts.values()), timeout=deadline)
        pieces = np.split(flags, np.cumsum([len(keys) for keys in parts.values()])[:-1])
        held: dict[Group, Any] = {
            group: piece.reshape(-1, len(self._shards[group])).all(axis=1)
            for group, piece in zip(parts, pieces, strict=True)
        }
        for position in range(end, 0, -step):
            if all(blocks[group.needed_at(position)].all() for group, blocks in held.items()):
                return position
        return 0

    def _parts(self, chain: Chain, group: Group, end: int) -> Keys:
        """Every shard's key for the first block, then every shard's for the second, and so on."""
        keys, shards = group.keys(chain, 0, end // group.block_tokens), self._shards[group]
        parts = Keys.join(part_keys(keys, shard, group.index) for shard in shards)
        return parts[np.arange(len(parts)).reshape(len(shards), len(keys)).T.ravel()]

    def _outage(self, deadline: Deadline) -> str | None:
        nodes = self._client.stats(timeout=deadline).values()
        return next((node["error"] for node in nodes if not node["up"]), None)
