"""The scheduler's half: it decides which blocks each request loads and saves."""

import itertools
import re
import time
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from typing import Any

from vllm import envs
from vllm.v1.request import Request, RequestStatus

from kvstore_client.engines.vllm.epoch import Epoch
from kvstore_client.engines.vllm.groups import cache_groups
from kvstore_client.engines.vllm.handover import Promise, transfer_parameter
from kvstore_client.engines.vllm.holds import SaveHolds
from kvstore_client.engines.vllm.keeping import KeepRequests, RefusalError
from kvstore_client.engines.vllm.lookup import LookupRunner, PrefixLookup
from kvstore_client.engines.vllm.media import MediaNamer
from kvstore_client.engines.vllm.messages import (
    IDLE_WAIT_S,
    GroupBlocks,
    Loaded,
    StepPlan,
    Transfer,
    WorkerReport,
)
from kvstore_client.engines.vllm.metrics import Stats, logger
from kvstore_client.engines.vllm.rates import LoadRate, PrefillRate
from kvstore_client.engines.warming import Prefix

# After a failed load, one more can still get the blocks before the bad one. Without a limit, a
# request could fail and retry for ever.
_LOAD_ATTEMPTS = 2
# After so many in a row the store is likely down or refusing, and a decoder would wait in vain.
_FAILED_SAVES_THAT_END_PROMISES = 2
_BEAM_STEP = re.compile(r"-beam-\d+(-\w+)?$")  # the end of its id, in vLLM's server
# An opt-out for the kinds of request that have a `cache_salt` but no `kv_transfer_params`.
_NO_STORE_SALT = "no-store"


@dataclass
class _TrackedRequest:
    request: Request
    promise: Promise | None  # from its prefiller, until its lookup has waited for that
    lookup: Future[PrefixLookup] | None = None  # while it runs
    found: PrefixLookup | None = None  # once it has ended
    declined: bool | None = None  # whether to compute what was found instead; None until decided
    admitted: bool = False  # vLLM has given it blocks, counting on `found`
    cached_tokens: int = 0  # in the engine's own prefix cache
    loaded: list[Loaded] = field(default_factory=list)  # from the workers that have finished
    failed_loads: int = 0
    saved_tokens: int = 0  # saves have been planned up to here
    recurrent_tokens: int = 0  # where in the prompt recurrent states were last saved
    failed_save: bool = False

    def start_over(self) -> None:
        self.found, self.declined, self.admitted = None, None, False
        self.saved_tokens = self.recurrent_tokens = 0


class SchedulerHalf:
    def __init__(
        self,
        config: Any,
        cache_config: Any,
        lookups: LookupRunner,
        media: MediaNamer,
        keeps: KeepRequests,
        *,
        always_load: bool,
    ) -> None:
        self.stats = Stats()
        self._config = config
        self._cache_config = cache_config
        self._lookups = lookups
        self._media = media
        self._keeps = keeps
        self._always_load = always_load
        self._workers = config.parallel_config.world_size
        # With data parallelism, even an idle rank must run a dummy batch that the others wait for.
        # So it may never pause for the store.
        self._may_wait = config.parallel_config.data_parallel_size == 1
        self._prefill_rate, self._load_rate = PrefillRate(), LoadRate()
        self._requests: dict[str, Request] = {}
        self._tracked: dict[str, _TrackedRequest] = {}  # those of them that use the store
        self._loads: list[Transfer] = []  # for the next step
        self._loading: dict[str, set[bytes]] = {}  # the keys that each request is loading
        self._numbers = itertools.count()
        self._step = 1  # the one that is being planned
        self._steps_without_saves = 0
        self._behind: dict[int, bool] = {}  # by rank: whether its saves for decoders lag
        self._failed_saves = 0  # in a row
        self._off = False  # a worker failed its self-test

    def bind(self, cache_manager: Any) -> None:
        self._manager = cache_manager
        self._groups = cache_groups(cache_manager, self._cache_config)
        self.holds = SaveHolds(cache_manager.block_pool, self._workers)
        self.epoch = Epoch(cache_manager.block_pool, self._workers)

    def add(self, request: Request) -> None:
        name = request.request_id
        self._requests[name] = request
        if request.prompt_embeds is not None or request.resumable:
            logger.debug("kvstore: %r has embeddings or streamed input: skipped", name)
        elif not self._media.can_share(request):
            logger.debug("kvstore: %r has media whose content is not seen: skipped", name)
        elif not self._off:
            tracked = self._tracked[name] = _TrackedRequest(request, Promise.given_to(request))
            self._poll_lookup(tracked)

    def may_load(self, request: Request) -> bool:
        """A guess, since vLLM asks before the lookup has ended."""
        tracked = self._tracked.get(request.request_id)
        if tracked is None or self._skip_reason(tracked):
            return False
        return bool(request.num_tokens - tracked.cached_tokens > self._groups[0].block_tokens)

    def loadable_tokens(self, request: Request, cached_tokens: int) -> int | None:
        """How many tokens the store adds to those that the engine has. `None`: ask again later."""
        self.epoch.before_admission(self._step)
        if (tracked := self._tracked.get(request.request_id)) is None:
            return 0
        self._loading.pop(request.request_id, None)
        if tracked.admitted and getattr(request, "skip_reading_external_kv", False):
            # Its load failed, and this vLLM will compute it now rather than wait for a lookup.
            tracked.cached_tokens, tracked.saved_tokens = cached_tokens, 0
            return 0
        if tracked.lookup and len(self._requests) == 1 and self._may_wait:
            # There is nothing else to schedule, and this saves an empty step.
            wait([tracked.lookup], IDLE_WAIT_S)
        found = self._poll_lookup(tracked)
        if tracked.admitted or (found and found.epoch != self.epoch.name):
            # It was preempted, or its load failed, or the weights may have changed.
            tracked.start_over()
            found = self._poll_lookup(tracked)
        tracked.cached_tokens = cached_tokens
        if found is None or self._must_let_saves_catch_up(request):
            return None
        if found.tokens <= cached_tokens:
            return 0
        if self._is_being_loaded(found, cached_tokens):
            return None
        if tracked.declined is None:
            tracked.declined = self._computing_is_quicker(found, cached_tokens)
        return 0 if tracked.declined else found.tokens - cached_tokens

    def admit(self, request: Request, tables: Any, tokens: int) -> None:
        """The request has its blocks, and this many tokens are to come from the store."""
        self._loading.pop(request.request_id, None)
        tracked = self._tracked.get(request.request_id)
        if tracked is None or tracked.admitted or (found := tracked.found) is None:
            return
        tracked.admitted = True
        start, end = tracked.cached_tokens, tracked.cached_tokens + tokens
        reason = "computing is quicker than loading" if tracked.declined else found.reason
        logger.debug(
            "kvstore: %r has %d tokens, the engine %d and the store %d (%s): loading %d",
            *(request.request_id, request.num_tokens, start, found.tokens, reason, tokens),
        )
        if tracked.declined and found.tokens > start:
            self.stats.add(declined_loads=1, declined_tokens=found.tokens - start)
        if tokens:
            self.stats.add(hit_tokens=tokens)
            blocks = [group.blocks(found.chain, tables, start, end) for group in self._groups]
            self._loads.append(self._transfer(tracked, found, blocks))
            if self._manager.enable_caching:
                self._loading[request.request_id] = set(blocks[0].keys)

    def plan(self, output: Any) -> StepPlan:
        """The transfers that go with this step of the engine."""
        if computes := bool(output.num_scheduled_tokens):
            self.epoch.before_forward()
        may_wait = (
            self._may_wait
            and not computes
            and not any(r.status == RequestStatus.RUNNING for r in self._requests.values())
        )
        self._time_prefills(output)
        loads, self._loads = self._loads, []
        if may_wait and not loads:
            lookups = [tracked.lookup for tracked in self._tracked.values() if tracked.lookup]
            wait(lookups, IDLE_WAIT_S, FIRST_COMPLETED)
        resumable = len(self._groups) == 1 and self._groups[0].needs_all
        saves = self._plan_saves(output)
        number, self._step = self._step, self._step + 1
        check, tag = self.epoch.check, self._lookups.cache_tag
        return StepPlan(number, loads, saves, check, computes, may_wait, resumable, tag)

    def receive(self, report: WorkerReport) -> None:
        if report.self_test_errors:
            logger.error(
                "kvstore: serving without the store. Self-test: %s", report.self_test_errors
            )
            self._off = True
            self._tracked.clear()
        if report.layouts:
            self._lookups.add_layouts(report.layouts, self._groups)
        for loaded in report.loaded:
            self._end_load(loaded)
        for save, whole in filter(None, map(self.holds.release, report.saved)):
            self._failed_saves = 0 if whole else self._failed_saves + 1
            if not whole and (tracked := self._tracked.get(save.request_id)):
                tracked.failed_save = True
        self._behind.update(report.behind)
        self.epoch.receive(report)
        if report.outdated_checks:  # the workers have been refusing saves, so plan those again
            for tracked in self._tracked.values():
                tracked.saved_tokens = 0

    def found(self, request: Request) -> PrefixLookup | None:
        """The request's lookup, if that has ended."""
        tracked = self._tracked.get(request.request_id)
        return tracked.found if tracked else None

    def reply_to(self, request: Request) -> dict[str, Any] | None:
        """The `kv_transfer_params` for a request that has ended."""
        promise = self._promise(request)
        reply = self._keeps.answer(request, self._prefix)
        return reply | (promise.as_parameters() if promise else {}) or None

    def _prefix(self, request: Request) -> Prefix:
        """What the store will have of this request's prompt, once its saves have ended."""
        tracked = self._tracked.get(request.request_id)
        if not self._config.kv_transfer_config.is_kv_producer:
            raise RefusalError("the engine saves nothing, as its kv_role is kv_consumer")
        if not may_save(request):
            raise RefusalError("the request has opted out of being stored")
        if tracked is None or tracked.found is None or not request.num_output_tokens:
            raise RefusalError("the request went without the store; the engine's log may say why")
        prefix = self._lookups.prefix(tracked.found.chain, request.num_prompt_tokens)
        if not prefix.tokens:
            raise RefusalError(f"{request.num_prompt_tokens} tokens are too short to fill a block")
        return prefix

    def _promise(self, request: Request) -> Promise | None:
        """What a decoder can count on finding, once this request's saves have ended."""
        tracked = self._tracked.get(request.request_id)
        if tracked is None or tracked.found is None or not self._hands_over(request):
            return None
        if tracked.failed_save or self._failed_saves >= _FAILED_SAVES_THAT_END_PROMISES:
            return None
        recurrent = any(group.recurrent for group in self._groups)
        saved = tracked.recurrent_tokens if recurrent else tracked.saved_tokens
        tokens = max(saved, tracked.found.tokens)
        return self._lookups.promise(tracked.found.chain, tokens, request.num_prompt_tokens)

    def remove(self, request: Request) -> None:
        self._loading.pop(request.request_id, None)
        self._requests.pop(request.request_id, None)
        completed = request.num_output_tokens > 0
        self._prefill_rate.ended(request.request_id, time.monotonic(), completed=completed)
        tracked = self._tracked.pop(request.request_id, None)
        if tracked and tracked.lookup:
            tracked.lookup.cancel()
        if not self._requests and not envs.VLLM_ENABLE_V1_MULTIPROCESSING:
            # An engine in its caller's process takes no more steps now, so no report would come.
            self.holds.release_local()

    def close(self) -> None:
        self._keeps.close()
        self._lookups.close()

    def _poll_lookup(self, tracked: _TrackedRequest) -> PrefixLookup | None:
        """The outcome of the request's lookup, which this starts if need be."""
        epoch, request = self.epoch.name, tracked.request
        if tracked.found or epoch is None or not self._lookups.ready:
            return tracked.found
        if tracked.lookup is None:
            tracked.cached_tokens = cached = self._manager.get_computed_blocks(request)[1]
            lookup = PrefixLookup(
                request, epoch, cached, self._skip_reason(tracked), tracked.promise
            )
            tracked.lookup = self._lookups.start(lookup)
        elif tracked.lookup.done():
            ended, tracked.lookup = tracked.lookup, None
            if error := ended.exception():
                logger.warning_once(
                    "kvstore: a request goes without the store: %s", repr(error), scope="process"
                )
                self._tracked.pop(request.request_id, None)
                return None
            found = tracked.found = ended.result()
            self.stats.add(lookups=1, lookup_seconds=found.seconds)
            if promise := tracked.promise:
                promised = self._lookups.whole_blocks(promise.tokens)
                failed = max(found.tokens, found.cached_tokens) < promised
                self.stats.add(handovers=1, failed_handovers=int(failed))
                self.stats.add(handover_seconds=found.waited_s)
                tracked.promise = None
        return tracked.found

    def _skip_reason(self, tracked: _TrackedRequest) -> str | None:
        """Why the store should not be asked."""
        if not self._config.kv_transfer_config.is_kv_consumer:
            return "not asked, as kv_role is kv_producer"
        if tracked.request.sampling_params.skip_reading_prefix_cache:
            return "not asked, as the request reads no cache"
        if tracked.failed_loads >= _LOAD_ATTEMPTS:
            return "not asked, as its loads failed"
        return None

    def _is_being_loaded(self, found: PrefixLookup, cached_tokens: int) -> bool:
        """Whether another request is loading the next block, which the engine will then have."""
        if not self._loading:
            return False
        block = cached_tokens // self._groups[0].block_tokens
        key = self._groups[0].keys(found.chain, block, block + 1)[0]
        return any(key in keys for keys in self._loading.values())

    def _computing_is_quicker(self, found: PrefixLookup, cached_tokens: int) -> bool:
        # With a promise, this is a decoder, where a prefill would stall all other requests.
        if self._always_load or found.promise:
            return False
        needed = (group.needed_at(found.tokens, cached_tokens) for group in self._groups)
        blocks = sum(part.stop - part.start for part in needed)
        compute_s = self._prefill_rate.seconds_for(found.tokens - cached_tokens)
        return self._load_rate.declines(blocks, found.forecast_s, compute_s, time.monotonic())

    def _end_load(self, loaded: Loaded) -> None:
        if (tracked := self._tracked.get(loaded.request_id)) is None:
            return
        tracked.loaded.append(loaded)
        if len(tracked.loaded) < self._workers:
            return
        ranks, tracked.loaded = tracked.loaded, []
        if not all(rank.whole for rank in ranks):
            logger.debug(
                "kvstore: %r failed to load some blocks: computing them", loaded.request_id
            )
            tracked.failed_loads += 1
        slowest = max(ranks, key=lambda rank: rank.seconds)
        if slowest.seconds and tracked.found:
            forecast_s, now = tracked.found.forecast_s, time.monotonic()
            self._load_rate.observe(slowest.blocks, slowest.seconds, forecast_s, now)

    def _time_prefills(self, output: Any) -> None:
        prefill, now = self._prefill_rate, time.monotonic()
        for name in prefill.running:
            if self._requests[name].num_output_tokens:
                prefill.ended(name, now, completed=True)
        for new in output.scheduled_new_reqs:
            # A request that resumes after a preemption will give no first token to end its timing.
            if (request := self._requests.get(new.req_id)) and not request.num_output_tokens:
                prefill.began(new.req_id, request.num_tokens - new.num_computed_tokens, now)

    def _plan_saves(self, output: Any) -> list[Transfer]:
        # Another connector may be loading blocks within this step. If that fails, the steps under
        # way compute from rubbish, and vLLM finds out only afterwards. So none of them is saved.
        self._steps_without_saves -= 1
        if output.has_sync_kv_loads:
            self._steps_without_saves = self._config.max_concurrent_batches
        if self._steps_without_saves > 0 or not self._config.kv_transfer_config.is_kv_producer:
            return []
        states = output.kv_connector_block_state.boundary_state_offloads
        saves = []
        for name, scheduled in (dict.fromkeys(states, 0) | output.num_scheduled_tokens).items():
            tracked = self._tracked.get(name)
            found = self._poll_lookup(tracked) if tracked and may_save(tracked.request) else None
            if tracked and found and found.epoch == self.epoch.name:
                continues = tracked.saved_tokens > 0 and not tracked.failed_save
                blocks = self._new_blocks(tracked, found, scheduled)
                offered = [*self._cached_states(tracked), *states.get(name, ())]
                blocks += self._new_recurrent_states(tracked, found, offered)
                if blocks:
                    saves.append(self._transfer(tracked, found, blocks))
                    saves[-1].continues = continues
                    self.holds.take(saves[-1])
        return saves

    def _new_blocks(
        self, tracked: _TrackedRequest, found: PrefixLookup, scheduled: int
    ) -> list[GroupBlocks]:
        """Attention blocks that are full after this step. The workers skip those already stored."""
        request, chain = tracked.request, found.chain
        # Draft tokens are scheduled too, but they are not the request's until they are accepted.
        end = min(request.num_computed_tokens + scheduled, request.num_tokens)
        start, tracked.saved_tokens = tracked.saved_tokens, end
        return [
            group.blocks(chain, self._manager.get_blocks(request.request_id).blocks, start, end)
            for group in self._groups
            if not group.recurrent and start // group.block_tokens < end // group.block_tokens
        ]

    def _new_recurrent_states(
        self, tracked: _TrackedRequest, found: PrefixLookup, offered: Any
    ) -> list[GroupBlocks]:
        """The states to save. Only those that vLLM offers are safe: it overwrites the others."""
        states = []
        for index, block_id, position in offered:
            group = self._groups[index]
            count, partial = divmod(position, group.block_tokens)
            in_prompt = position < tracked.request.num_prompt_tokens
            # With draft tokens, vLLM puts a reply's state in its place only after sampling, and a
            # save could read the block before that.
            if not partial and (in_prompt or not self._config.speculative_config):
                states.append(
                    GroupBlocks(index, group.keys(found.chain, count - 1, count), [block_id])
                )
                if in_prompt:
                    tracked.recurrent_tokens = max(tracked.recurrent_tokens, position)
        return states

    def _cached_states(self, tracked: _TrackedRequest) -> list[tuple[int, int, int]]:
        """For a keep: the recurrent states in the engine's own cache that the request starts from.

        vLLM offers only those that it computes. These are as safe, but only in the first step.
        """
        request, position = tracked.request, tracked.cached_tokens
        if not (0 < position == request.num_computed_tokens and self._keeps.wanted_by(request)):
            return []
        tables = self._manager.get_blocks(request.request_id).blocks
        blocks = (
            (group.index, tables[group.index][position // group.block_tokens - 1])
            for group in self._groups
            if group.recurrent
        )
        return [(index, block.block_id, position) for index, block in blocks if block.block_hash]

    def _hands_over(self, request: Request) -> bool:
        """Whether a decoder will load what this request saves. A proxy marks such requests."""
        marked = bool(transfer_parameter(request, "do_remote_decode"))
        return marked or self._config.kv_transfer_config.kv_role == "kv_producer"

    def _must_let_saves_catch_up(self, request: Request) -> bool:
        """Whether to hold a prefill back, since its save would come too late for its decoder.

        If saves are failing, waiting would not help.
        """
        behind = any(self._behind.values()) and not self._failed_saves
        return behind and self._hands_over(request)

    def _transfer(
        self, tracked: _TrackedRequest, found: PrefixLookup, blocks: list[GroupBlocks]
    ) -> Transfer:
        return Transfer(
            next(self._numbers),
            tracked.request.request_id,
            blocks,
            found.adapter,
            on_cached_prefix=tracked.cached_tokens > 0,
            promised=self._hands_over(tracked.request) or self._keeps.wanted_by(tracked.request),
        )


def may_save(request: Request) -> bool:
    if (request.cache_salt or "").startswith(_NO_STORE_SALT):
        return False
    # vLLM's server drops the parameters of a beam search, which may have had an opt-out.
    if _BEAM_STEP.search(request.request_id):
        return False
    return transfer_parameter(request, "kvstore_save", True) is True
