"""How far into a prompt the store can take a request. It runs beside the scheduler, in threads."""

import logging
import math
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from vllm.v1.request import Request

from kvstore import Keys
from kvstore_client import Client
from kvstore_client.deadline import Deadline
from kvstore_client.engines import common
from kvstore_client.engines.vllm import naming
from kvstore_client.engines.vllm.backoff import Backoff
from kvstore_client.engines.vllm.chain import Chain
from kvstore_client.engines.vllm.groups import Group
from kvstore_client.engines.vllm.handover import Promise, PromiseWaiter
from kvstore_client.engines.vllm.messages import Adapter, WorkerLayout
from kvstore_client.engines.vllm.metrics import logger
from kvstore_client.engines.vllm.parts import Parts, block_by_block, of_all_ranks
from kvstore_client.engines.warming import Prefix

_THREADS = 4
_HANDOVER_THREADS = 256  # these mostly sleep, and must hold up no other lookup
_LATE = "the store did not answer in time"


@dataclass
class PrefixLookup:
    """A request's question to the store. A thread fills in the answer."""

    request: Request
    epoch: str
    cached_tokens: int  # in the engine's own prefix cache, when the lookup began
    skip_reason: str | None  # if set, the store is not asked, and only the keys are made
    promise: Promise | None
    started: float = field(default_factory=time.monotonic)

    chain: Chain = field(init=False)
    adapter: Adapter | None = None
    tokens: int = 0  # how far into the prompt the store can take the request
    reason: str = ""  # why there are no more
    forecast_s: float = 0.0  # for the store's drives and link to give what the engine lacks
    waited_s: float = 0.0  # for promised blocks
    seconds: float = 0.0  # besides that wait


class LookupRunner:
    def __init__(self, config: Any, client: Client, settings: Mapping[str, Any]) -> None:
        self._config = config
        space = naming.namespace(config, settings.get("revision"))
        self._space = replace(space, codec=settings.get("codec"))
        self._timeout_s = client.deadline().remaining_s
        self._client = client
        self._threads = ThreadPoolExecutor(_THREADS, "kvstore-lookup")
        self._handover_threads = ThreadPoolExecutor(_HANDOVER_THREADS, "kvstore-handover")
        self._promise_waiter = PromiseWaiter(client, self._timeout_s)
        self._backoff = Backoff()
        self._layouts: list[WorkerLayout] = []
        self._parts: dict[Group, list[Parts]] = {}
        self.cache_tag = 0

    @property
    def ready(self) -> bool:
        """Keys depend on every worker's layout, which arrives with the engine's first step."""
        return bool(self._parts)

    def add_layouts(self, layouts: list[WorkerLayout], groups: list[Group]) -> None:
        self._layouts += layouts
        if len(self._layouts) == self._config.parallel_config.world_size:
            # A request can resume only where every group has a block border.
            self._stride = math.lcm(*(group.block_tokens for group in groups))
            self._space, fields = naming.for_parts(
                self._config, self._space, self._layouts, self._stride
            )
            self.cache_tag = common.describe_cache(self._client, self._space, fields)
            parts = of_all_ranks(each for layout in self._layouts for each in layout.parts)
            self._parts = {g: [each for each in parts if each.group == g.index] for g in groups}

    def keys(self, chain: Chain, group: Group, blocks: slice) -> Keys:
        """All the keys under which these blocks are stored, `keys_per_block` for each in turn."""
        spans = group.keys(chain, blocks.start, blocks.stop)
        return block_by_block(self._parts[group], spans, blocks.stop - blocks.start)

    def parts(self, group: Group) -> list[Parts]:
        return self._parts[group]

    def keys_per_block(self, group: Group) -> int:
        return sum(parts.per_block for parts in self._parts[group])

    def whole_blocks(self, tokens: int) -> int:
        """As many of these tokens as fill blocks in every group."""
        return tokens // self._stride * self._stride

    def start(self, lookup: PrefixLookup) -> Future[PrefixLookup]:
        threads = self._handover_threads if lookup.promise else self._threads
        return threads.submit(self._find, lookup)

    def promise(self, chain: Chain, tokens: int, prompt_tokens: int) -> Promise | None:
        """A promise of as many of these tokens as another engine could load for that prompt."""
        tokens = self._loadable(min(tokens + 1, prompt_tokens))
        return Promise.of(chain, tokens, self._stride) if tokens else None

    def prefix(self, chain: Chain, prompt_tokens: int) -> Prefix:
        """As much of a prompt as another engine could load."""
        tokens = self._loadable(prompt_tokens)
        return Prefix(self._needed_at(chain, tokens) if tokens else Keys.join([]), tokens)

    def close(self) -> None:
        self._promise_waiter.close()
        self._handover_threads.shutdown(cancel_futures=True)
        self._threads.shutdown(cancel_futures=True)

    def _find(self, lookup: PrefixLookup) -> PrefixLookup:
        request = lookup.request
        space = replace(self._space, part=lookup.epoch, salt=request.cache_salt)
        if lora := request.lora_request:
            fingerprint = naming.adapter_fingerprint(lora)
            lookup.adapter = Adapter(lora.lora_int_id, lora.lora_name, fingerprint)
            space = replace(space, lora=naming.adapter_name(self._config, fingerprint))
        lookup.chain = Chain(space, request.all_token_ids, request.mm_features)
        if lookup.skip_reason:
            lookup.reason = lookup.skip_reason
        elif not self._backoff.active:
            lookup.tokens, lookup.reason = self._ask(lookup, self._await_promise(lookup))
        elif time.monotonic() > lookup.started + self._timeout_s:
            lookup.reason = _LATE
        else:
            timeout_s = self._backoff.limit(self._timeout_s)
            lookup.tokens, lookup.reason = self._ask(lookup, timeout_s)
        lookup.seconds = time.monotonic() - lookup.started - lookup.waited_s
        return lookup

    def _await_promise(self, lookup: PrefixLookup) -> float:
        """Waits for any promised blocks. Returns the seconds that the lookup may then take."""
        promise, chain = lookup.promise, lookup.chain
        if promise is None or self.whole_blocks(promise.tokens) <= lookup.cached_tokens:
            return self._timeout_s
        if not promise.fits(chain, lookup.request.num_tokens, self._stride):
            logger.warning_once(
                "kvstore: a prefiller promised blocks that this engine cannot use. Both need the "
                "same prompt, model and settings; docs/vllm.md lists those.",
                scope="process",
            )
            return self._timeout_s
        began, keys = time.monotonic(), self._needed_at(chain, self.whole_blocks(promise.tokens))
        left_s = self._promise_waiter.wait(keys, lookup.started)
        lookup.waited_s = time.monotonic() - began
        return left_s

    def _ask(self, lookup: PrefixLookup, timeout_s: float) -> tuple[int, str]:
        """The last position at which every group has all the parts that it needs, and why."""
        deadline = Deadline(timeout_s)
        possible = end = self._loadable(lookup.request.num_tokens)
        parts = {
            group: self.keys(lookup.chain, group, slice(0, possible // group.block_tokens))
            for group in self._parts
        }
        for group, keys in parts.items():
            if end and group.needs_all:
                cached = self._key_count(group, lookup.cached_tokens)
                stored = self._client.match(keys, cached=cached, timeout=deadline)
                blocks = stored // self.keys_per_block(group)
                end = min(end, self.whole_blocks(blocks * group.block_tokens))
        windows = {group: keys for group, keys in parts.items() if not group.needs_all}
        tokens = self._last_resumable(windows, end, deadline) if end and windows else end

        if deadline.remaining_s <= 0:
            self._backoff.begin()
            return tokens, _LATE
        if possible:
            self._backoff.end()
        if tokens > lookup.cached_tokens and not lookup.promise:
            lookup.forecast_s = self._forecast_s(parts, lookup.cached_tokens, tokens, deadline)
        if tokens == possible:
            return tokens, "the rest is less than a block"
        if logger.isEnabledFor(logging.DEBUG) and (error := self._outage(deadline)):
            return tokens, f"the store is down: {error!r}"
        if tokens < end:
            return tokens, "no window or recurrent state is stored beyond that"
        return tokens, "the next block is not stored"

    def _forecast_s(
        self, parts: dict[Group, Keys], start: int, end: int, deadline: Deadline
    ) -> float:
        """How long the store would take to give these tokens' full-attention blocks.

        Windows and recurrent states are left out, as they do not grow with the prompt.
        """
        keys = Keys.join(
            keys[self._key_count(group, start) : self._key_count(group, end)]
            for group, keys in parts.items()
            if group.needs_all
        )
        return self._client.estimate(keys, copying=False, timeout=deadline)

    def _last_resumable(self, parts: dict[Group, Keys], end: int, deadline: Deadline) -> int:
        flags = self._client.contains(Keys.join(parts.values()), timeout=deadline)
        pieces = np.split(flags, np.cumsum([len(keys) for keys in parts.values()])[:-1])
        stored: dict[Group, Any] = {
            group: piece.reshape(-1, self.keys_per_block(group)).all(axis=1)
            for group, piece in zip(parts, pieces, strict=True)
        }
        for position in range(end, 0, -self._stride):
            if all(blocks[group.needed_at(position)].all() for group, blocks in stored.items()):
                return position
        return 0

    def _loadable(self, tokens: int) -> int:
        """The most of a prompt that can be loaded. Its last token must be computed, for logits."""
        return self.whole_blocks(tokens - 1)

    def _needed_at(self, chain: Chain, position: int) -> Keys:
        """The keys of all that a request needs to resume at this token."""
        return Keys.join(self.keys(chain, g, g.needed_at(position)) for g in self._parts)

    def _key_count(self, group: Group, tokens: int) -> int:
        """How many of a group's `keys` cover so many tokens."""
        return tokens // group.block_tokens * self.keys_per_block(group)

    def _outage(self, deadline: Deadline) -> str | None:
        nodes = self._client.stats(timeout=deadline).values()
        return next((node["error"] for node in nodes if not node["up"]), None)
