"""The scheduler's half: it decides which blocks each request loads and saves."""

import itertools
import time
import uuid
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import Any

from vllm import envs
from vllm.v1.request import Request, RequestStatus

from kvstore_client.engines.vllm.chain import Chain
from kvstore_client.engines.vllm.groups import cache_groups
from kvstore_client.engines.vllm.holds import Holds
from kvstore_client.engines.vllm.lookup import Finder, Found
from kvstore_client.engines.vllm.messages import IDLE_WAIT_S, Blocks, Report, Step, Transfer
from kvstore_client.engines.vllm.metrics import Stats, logger

# A second load gets what came before a bad block. More could go on for ever.
_LOAD_ATTEMPTS = 2


@dataclass
class _Tracked:
    request: Request
    lookup: Future[Found] | None = None
    found: Found | None = None
    admitted: bool = False  # it has been given blocks on the strength of `found`
    cached_tokens: int = 0  # by the engine itself
    saved_tokens: int = 0
    failed_loads: int = 0


class Scheduler:
    def __init__(self, config: Any, cache_config: Any, finder: Finder) -> None:
        self.stats = Stats()
        self._config = config
        self._cache_config = cache_config
        self._finder = finder
        self._epoch = ""
        self._requests: dict[str, Request] = {}
        self._tracked: dict[str, _Tracked] = {}  # those of them that use the store
        self._loads: list[Transfer] = []  # for the next step
        self._arriving: dict[str, set[bytes]] = {}  # the keys that each request is loading
        self._numbers = itertools.count()
        self._doubtful_steps = 0

    def bind(self, cache_manager: Any) -> None:
        self._manager = cache_manager
        self._groups = cache_groups(cache_manager, self._cache_config)
        self.holds = Holds(cache_manager.block_pool, self._config.parallel_config.world_size)

    def add(self, request: Request) -> None:
        self._requests[request.request_id] = request
        if request.prompt_embeds is None and not request.resumable:
            tracked = self._tracked[request.request_id] = _Tracked(request)
            self._found(tracked)
        else:
            logger.debug(
                "kvstore: %r has embeddings or streamed input: skipped", request.request_id
            )

    def loadable_tokens(self, request: Request, cached_tokens: int) -> int | None:
        """How many tokens the store adds to those that the engine has. `None`: ask again later."""
        if (tracked := self._tracked.get(request.request_id)) is None:
            return 0
        self._arriving.pop(request.request_id, None)
        tracked.cached_tokens = cached_tokens
        if tracked.lookup and len(self._requests) == 1:
            # There is nothing else to schedule, and this saves an empty step.
            wait([tracked.lookup], IDLE_WAIT_S)
        found = self._found(tracked)
        if tracked.admitted or (found and found.epoch != self._epoch):
            # It was preempted, or its load failed, or the weights have changed.
            tracked.found, tracked.admitted, tracked.saved_tokens = None, False, 0
            found = self._found(tracked)
        if found is None:
            return None
        if found.tokens <= cached_tokens:
            return 0
        return None if self._is_arriving(found, cached_tokens) else found.tokens - cached_tokens

    def admit(self, request: Request, tables: Any, tokens: int) -> None:
        """The request has its blocks, and this many tokens are to come from the store."""
        self._arriving.pop(request.request_id, None)
        tracked = self._tracked.get(request.request_id)
        if tracked is None or tracked.admitted or (found := tracked.found) is None:
            return
        tracked.admitted = True
        start, end = tracked.cached_tokens, tracked.cached_tokens + tokens
        logger.debug(
            "kvstore: %r has %d tokens, the engine %d and the store %d (%s): loading %d",
            *(request.request_id, request.num_tokens, start, found.tokens, found.reason, tokens),
        )
        if tokens:
            self.stats.add(hit_tokens=tokens)
            blocks = [group.blocks(found.chain, tables, start, end) for group in self._groups]
            self._loads.append(self._transfer(tracked, found, blocks))
            if self._manager.enable_caching:
                self._arriving[request.request_id] = set(blocks[0].keys)

    def plan(self, output: Any) -> Step:
        """The transfers that go with this step of the engine."""
        idle = not output.num_scheduled_tokens and not any(
            request.status == RequestStatus.RUNNING for request in self._requests.values()
        )
        self._time_prefills(output)
        loads, self._loads = self._loads, []
        if idle and not loads:
            lookups = [tracked.lookup for tracked in self._tracked.values() if tracked.lookup]
            wait(lookups, IDLE_WAIT_S, FIRST_COMPLETED)
        resumable = len(self._groups) == 1 and self._groups[0].needs_all
        return Step(loads, self._plan_saves(output), self._epoch, idle, resumable)

    def receive(self, report: Report) -> None:
        if report.layouts:
            self._finder.add_layouts(report.layouts, self._groups)
        for number in report.saved:
            self.holds.release(number)
        for request_id in report.failed & self._tracked.keys():
            logger.debug("kvstore: %r failed to load some blocks: computing them", request_id)
            self._tracked[request_id].failed_loads += 1
        if self._epoch in report.ended_epochs:
            self.forget()

    def remove(self, request: Request) -> None:
        self._arriving.pop(request.request_id, None)
        self._requests.pop(request.request_id, None)
        completed = request.num_output_tokens > 0
        self._finder.prefill.ended(request.request_id, time.monotonic(), completed=completed)
        tracked = self._tracked.pop(request.request_id, None)
        if tracked and tracked.lookup:
            tracked.lookup.cancel()
        if not self._requests and not envs.VLLM_ENABLE_V1_MULTIPROCESSING:
            # An engine in its caller's process takes no more steps now, so no report would come.
            self.holds.release_local()

    def forget(self) -> None:
        """Moves to keys that no other engine has, since updated weights have no name."""
        self._epoch = uuid.uuid4().hex
        logger.info("kvstore: the weights may have changed, so this engine now shares no blocks")

    def close(self) -> None:
        self._finder.close()

    def _found(self, tracked: _Tracked) -> Found | None:
        """The outcome of the request's lookup, which this starts if need be."""
        if tracked.found or not self._finder.ready:
            return tracked.found
        if tracked.lookup is None:
            tracked.lookup = self._finder.start(tracked.request, self._epoch, self._excuse(tracked))
        elif tracked.lookup.done():
            lookup, tracked.lookup = tracked.lookup, None
            if error := lookup.exception():
                logger.warning_once("kvstore: a request goes without the store: %s", repr(error))
                self._tracked.pop(tracked.request.request_id, None)
            else:
                tracked.found = lookup.result()
                self.stats.add(lookups=1, lookup_seconds=tracked.found.seconds)
        return tracked.found

    def _time_prefills(self, output: Any) -> None:
        prefill, now = self._finder.prefill, time.monotonic()
        for name in prefill.running:
            if self._requests[name].num_output_tokens:
                prefill.ended(name, now, completed=True)
        for new in output.scheduled_new_reqs:
            if request := self._requests.get(new.req_id):
                prefill.began(new.req_id, request.num_tokens - new.num_computed_tokens, now)

    def _excuse(self, tracked: _Tracked) -> str | None:
        """Why the store should not be asked."""
        if not self._config.kv_transfer_config.is_kv_consumer:
            return "not asked, as kv_role is kv_producer"
        if tracked.request.sampling_params.skip_reading_prefix_cache:
            return "not asked, as the request reads no cache"
        if tracked.failed_loads >= _LOAD_ATTEMPTS:
            return "not asked, as its loads failed"
        return None

    def _is_arriving(self, found: Found, cached_tokens: int) -> bool:
        """Whether another request is loading the next block, which the engine will then have."""
        if not self._arriving:
            return False
        block = cached_tokens // self._groups[0].block_tokens
        key = self._groups[0].keys(found.chain, block, block + 1)[0]
        return any(key in keys for keys in self._arriving.values())

    def _plan_saves(self, output: Any) -> list[Transfer]:
        # Another connector's blocking load may yet fail, and leave rubbish in these blocks.
        self._doubtful_steps -= 1
        if output.has_sync_kv_loads:
            self._doubtful_steps = self._config.max_concurrent_batches
        if self._doubtful_steps > 0 or not self._config.kv_transfer_config.is_kv_producer:
            return []
        states = output.kv_connector_block_state.boundary_state_offloads
        saves = []
        for name, scheduled in (dict.fromkeys(states, 0) | output.num_scheduled_tokens).items():
            tracked = self._tracked.get(name)
            if tracked and _may_save(tracked.request) and (found := self._found(tracked)):
                blocks = self._new_blocks(tracked, found.chain, scheduled)
                blocks += self._new_states(tracked.request, found.chain, states.get(name, ()))
                if blocks:
                    saves.append(self._transfer(tracked, found, blocks))
                    self.holds.take(saves[-1])
        return saves

    def _new_blocks(self, tracked: _Tracked, chain: Chain, scheduled: int) -> list[Blocks]:
        """Attention blocks that are full after this step. The workers skip those already stored."""
        request = tracked.request
        # Draft tokens are scheduled too, but they are not the request's until they are accepted.
        end = min(request.num_computed_tokens + scheduled, request.num_tokens)
        start, tracked.saved_tokens = tracked.saved_tokens, end
        return [
            group.blocks(chain, self._manager.get_blocks(request.request_id).blocks, start, end)
            for group in self._groups
            if not group.recurrent and start // group.block_tokens < end // group.block_tokens
        ]

    def _new_states(self, request: Request, chain: Chain, offered: Any) -> list[Blocks]:
        """Recurrent states are overwritten in place, so only those that vLLM offers will keep."""
        states = []
        for index, block_id, position in offered:
            group = self._groups[index]
            count, partial = divmod(position, group.block_tokens)
            # With drafts, a state is put in its place after sampling, which a save may overtake.
            unsettled = self._config.speculative_config and position >= request.num_prompt_tokens
            if not partial and not unsettled:
                states.append(Blocks(index, group.keys(chain, count - 1, count), [block_id]))
        return states

    def _transfer(self, tracked: _Tracked, found: Found, blocks: list[Blocks]) -> Transfer:
        return Transfer(
            next(self._numbers),
            tracked.request.request_id,
            blocks,
            found.epoch,
            found.adapter,
            on_cached_prefix=tracked.cached_tokens > 0,
        )


def _may_save(request: Request) -> bool:
    return (request.kv_transfer_params or {}).get("kvstore_save", True) is True
