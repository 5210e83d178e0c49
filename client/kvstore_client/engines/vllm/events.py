"""Tells KV-aware routers which blocks this host holds, in vLLM's own stream of events.

A request's blocks are announced after it has ended. Until then vLLM's own cache has them, and
announces them. So the scheduler only queues the request, and a thread does the rest.

That thread hands its events straight to vLLM's publisher. vLLM calls a connector's `take_events`
only after a step, so an idle engine would never report a loss that way.
"""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from vllm.distributed.kv_events import (
    MEDIUM_STORAGE,
    AllBlocksCleared,
    BlockRemoved,
    BlockStored,
    KVEventBatch,
)
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.interface import SchedulerInterface
from vllm.v1.request import Request

from kvstore import Keys
from kvstore_client import Client
from kvstore_client.deadline import Deadline
from kvstore_client.engines.intercept import find_on_stack
from kvstore_client.engines.vllm.announced import Announced, Change, Prompt, Removed, Scope, Steps
from kvstore_client.engines.vllm.epoch import Epoch
from kvstore_client.engines.vllm.groups import Group, cache_groups
from kvstore_client.engines.vllm.lookup import LookupRunner, PrefixLookup
from kvstore_client.engines.vllm.metrics import logger
from kvstore_client.engines.vllm.parts import block_by_block, last_rows
from kvstore_client.routing.this_host import ThisHost
from kvstore_client.threads import surviving

_REST_S = 1.5  # between two rounds
_ANSWER_S = 2.0  # a node that takes longer counts as empty, until it answers again
# The thread shares the GIL with the scheduler, and the node with every engine on the host. So it
# works in short turns, and after each it pauses for several times as long.
_TURN_S = 0.0005
_PAUSE_RATIO = 4
_LONGEST_PAUSE_S = 0.01
_MOST_QUEUED = 16_384  # requests
_BATCH_TOKENS = 16_384  # about. Making keys has a fixed cost, which short prompts share.
# Dynamo's workers put this before each salt. vLLM names a salt only with a prompt's first block,
# but Dynamo takes a stored block to have none unless its own event names it. Other routers would
# take a repeated salt for part of the block's hash.
_DYNAMO_SALT = "dynamo-cache-salt:"


class EventStream:
    """vLLM's publisher, shared with vLLM itself.

    When vLLM empties its own cache it publishes `AllBlocksCleared`, on which routers drop our
    blocks too. The lock settles which of our events came before that.
    """

    def __init__(self, publisher: Any, group: Group, kind: str) -> None:
        self._group, self._kind = group, kind
        self._wiped = False
        self._lock = threading.Lock()
        self._publish, publisher.publish = publisher.publish, self._publish_for_vllm

    def take_wipe(self) -> bool:
        """Whether routers have dropped our blocks. From then until this call, nothing is sent."""
        with self._lock:
            wiped, self._wiped = self._wiped, False
        return wiped

    def send(self, changes: list[Change]) -> None:
        batch = KVEventBatch(time.time(), list(map(self._event, changes)))
        # vLLM shuts its publisher before its connector, and the publisher then raises.
        with self._lock, contextlib.suppress(RuntimeError):
            if changes and not self._wiped:
                self._publish(batch)

    def _publish_for_vllm(self, batch: Any) -> None:
        with self._lock:
            self._wiped |= AllBlocksCleared in map(type, batch.events)
            self._publish(batch)

    def _event(self, change: Change) -> Any:
        where = {"medium": MEDIUM_STORAGE, "locality": "LOCAL", "group_idx": self._group.index}
        if isinstance(change, Removed):
            return BlockRemoved(change.hashes, **where)
        (lora_id, lora_name, salt), extra_keys = change.scope, change.extra_keys
        if extra_keys and change.parent_hash is not None and (salt or "").startswith(_DYNAMO_SALT):
            extra_keys = [(*(extra_keys[0] or ()), salt), *extra_keys[1:]]
        return BlockStored(
            block_hashes=change.hashes,
            parent_block_hash=change.parent_hash,
            token_ids=change.tokens,
            block_size=self._group.block_tokens,
            lora_id=lora_id,
            lora_name=lora_name,
            extra_keys=extra_keys,
            kv_cache_spec_kind=self._kind,
            **where,
        )


class Announcer:
    def __init__(
        self,
        host: ThisHost,
        epoch: Epoch,
        stream: EventStream,
        describe: Callable[[list[PrefixLookup]], Iterator[Prompt]],
    ) -> None:
        self._host, self._epoch, self._stream, self._describe = host, epoch, stream, describe
        self._announced = Announced(
            lambda keys: host.holds(keys, Deadline(_ANSWER_S)), time.monotonic
        )
        self._announced_epoch = epoch.name
        self._served: deque[PrefixLookup] = deque(maxlen=_MOST_QUEUED)
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="kvstore-events", daemon=True)
        self._thread.start()

    def add(self, served: PrefixLookup) -> None:
        """Takes the lookup of a request that has ended."""
        self._served.append(served)

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._closed.wait(_REST_S):
            with surviving("announcing blocks to routers"):
                if self._stream.take_wipe():
                    self._announced.note_wipe()
                self._send_in_turns(chain(self._take_served(), self._announced.round()))

    def _take_served(self) -> Steps:
        count = len(self._served)  # first, so that none of these is newer than the epoch
        if (epoch := self._epoch.name) not in (None, self._announced_epoch):
            yield from self._announced.forget_all()  # the engine can no longer load them
            self._announced_epoch = epoch
        while count:
            batch, tokens = [], 0
            while count and tokens < _BATCH_TOKENS:
                served, count = self._served.popleft(), count - 1
                if served.epoch == self._announced_epoch:
                    batch.append(served)
                    tokens += served.request.num_tokens
            if self._host.has_a_node:
                for prompt in self._describe(batch):
                    yield from self._announced.add(prompt)

    def _send_in_turns(self, steps: Steps) -> None:
        changes: list[Change] = []
        began = time.monotonic()
        try:
            for change in steps:
                if change:
                    changes.append(change)
                if (worked_s := time.monotonic() - began) >= _TURN_S:
                    self._stream.send(changes)
                    changes.clear()
                    if self._closed.wait(min(_PAUSE_RATIO * worked_s, _LONGEST_PAUSE_S)):
                        return
                    began = time.monotonic()
        finally:  # they count as announced, even if a later step has failed
            self._stream.send(changes)


def start_announcer(
    config: Any,
    cache_config: Any,
    cache_manager: Any,
    client: Client,
    lookups: LookupRunner,
    epoch: Epoch,
) -> Announcer | None:
    """Call it while vLLM makes its scheduler. None if there will be nothing to announce."""
    events = config.kv_events_config
    if not (events and events.enable_kv_cache_events and events.publisher != "null"):
        return None
    # Routers index the blocks of full attention only.
    group = next((g for g in cache_groups(cache_manager, cache_config) if g.needs_all), None)
    publisher = getattr(find_on_stack(SchedulerInterface), "kv_event_publisher", None)
    if not config.kv_transfer_config.is_kv_consumer:
        reason = "kv_role is kv_producer, so the engine loads none"
    elif group is None:
        reason = "the model has no layer with full attention"
    elif publisher is None:
        reason = "the scheduler has no publisher of events"
    else:
        kind, _window = cache_manager.kv_cache_event_metadata[group.index]
        describe = partial(_prompts, lookups, group, cache_manager.block_pool.hash_block_size)
        stream = EventStream(publisher, group, kind)
        return Announcer(ThisHost(client._router), epoch, stream, describe)
    logger.warning("kvstore: routers will not hear of the store's blocks: %s", reason)
    return None


def _prompts(
    lookups: LookupRunner, group: Group, hash_tokens: int, batch: list[PrefixLookup]
) -> Iterator[Prompt]:
    """Those of the requests that fill a block."""
    size, requests, spans = group.block_tokens, [], []
    for served in batch:
        hashes = kv_cache_utils.resolve_block_hashes(served.request.block_hashes, hash_tokens, size)
        if count := len(hashes):
            requests.append((served.request, hashes[:count]))
            spans.append(group.keys(served.chain, 0, count))
    if not requests:
        return
    parts, per_block, end = lookups.parts(group), lookups.keys_per_block(group), 0
    keys = block_by_block(parts, Keys.join(spans), sum(len(hashes) for _, hashes in requests))
    leaves = last_rows(parts)
    for request, hashes in requests:
        start, end = end, end + len(hashes) * per_block
        yield _prompt(request, hashes, size, keys[start:end], leaves)


def _prompt(
    request: Request, hashes: list[bytes], block_tokens: int, keys: Keys, leaves: list[int]
) -> Prompt:
    """With all that vLLM's own events would say of these blocks."""
    shown = list(map(kv_cache_utils.maybe_convert_block_hash, hashes))
    dtype = np.dtype("u8" if isinstance(shown[0], int) else f"V{len(shown[0])}")
    end = len(hashes) * block_tokens
    tokens = np.array(request.all_token_ids[:end], np.uint32).reshape(-1, block_tokens)
    lora = request.lora_request
    extra_keys, item = [], 0
    if lora or request.mm_features or request.cache_salt:
        for start in range(0, end, block_tokens):
            extra, item = kv_cache_utils.generate_block_hash_extra_keys(
                request, start, start + block_tokens, item
            )
            extra_keys.append(extra)
    return Prompt(
        np.array(shown, dtype),
        tokens,
        keys,
        leaves,
        kv_cache_utils.to_event_extra_keys(extra_keys),
        Scope(lora and lora.adapter_id, lora and lora.name, request.cache_salt),
    )
