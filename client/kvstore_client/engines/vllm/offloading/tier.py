"""vLLM's interface for a tier. Its scheduler calls these methods.

So none waits for the store while the engine has work to do.
"""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, Queue
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.offloading.scheduler import (
    OffloadingConnectorScheduler,
)
from vllm.v1.core.sched.interface import SchedulerInterface
from vllm.v1.engine.core import EngineCore
from vllm.v1.kv_offload import base
from vllm.v1.kv_offload.base import Locality, LookupResult, Medium, OffloadPolicy
from vllm.v1.kv_offload.tiering import base as tiering
from vllm.v1.kv_offload.tiering.base import JobResult, SecondaryTierManager
from vllm.v1.request import RequestStatus

from kvstore_client.engines import common
from kvstore_client.engines.intercept import after, before, find_on_stack
from kvstore_client.engines.vllm import naming, unsupported
from kvstore_client.engines.vllm.metrics import logger
from kvstore_client.engines.vllm.namer import RequestNamer
from kvstore_client.engines.vllm.offloading import layout
from kvstore_client.engines.vllm.offloading.keys import needs_all
from kvstore_client.engines.vllm.offloading.transfers import (
    Lookup,
    TrackedRequest,
    Transfer,
    Transfers,
)
from kvstore_client.engines.vllm.scheduler import may_save

_SETTINGS = ("revision", "codec", "trust_media_ids", "trust_other_tiers", "locality")
# vLLM passes these among our settings. They differ between its versions, as does the next class.
_VLLM_ARGUMENTS = tuple(inspect.signature(SecondaryTierManager).parameters)
_Preferences = getattr(tiering, "SecondaryTierRequestContext", base.RequestOffloadingContext)
_HIT, _MISS, _RETRY = LookupResult.HIT, LookupResult.MISS, LookupResult.RETRY
_LONGEST_PAUSE_S = 0.05  # another connector may have work that needs a step
_ASK_AGAIN = None, False  # from `get_num_new_matched_tokens`


class KVStoreTier(SecondaryTierManager):
    medium = Medium.STORAGE

    def __init__(self, offloading_spec: Any, **settings: Any) -> None:
        arguments = {name: settings.pop(name) for name in _VLLM_ARGUMENTS if name in settings}
        super().__init__(offloading_spec, **arguments)
        if "locality" in settings:
            self.locality = Locality(settings["locality"])
        common.log_through(logger)

        # vLLM shows a tier neither its config nor its requests, and a key needs both.
        core, connector = find_on_stack(EngineCore), find_on_stack(OffloadingConnectorScheduler)
        if core is None or connector is None:
            raise unsupported.UnsupportedError("the tier works only within vLLM's engine core")
        config = core.vllm_config
        unsupported.check(config, find_on_stack(SchedulerInterface).kv_cache_config)
        chunking = layout.chunking(config, connector.config)
        layout.check(config, offloading_spec, chunking)
        if not common.flag(settings, "trust_other_tiers"):
            _refuse_other_tiers(offloading_spec, self.tier_type)
        trust_ids = common.flag(settings, "trust_media_ids")
        slot_layout = layout.slot_layout(core, offloading_spec)
        space = layout.namespace(config, slot_layout, settings)

        self._client = common.connect(settings, _SETTINGS)
        common.describe_cache(self._client, space, slot_layout | naming.described(config))
        self._namer = RequestNamer(config, core, trust_media_ids=trust_ids)
        buffer = self._primary_kv_view
        self._transfers = Transfers(self._client, buffer, self._namer, space, chunking)
        self._full_groups = {g.group_idx for g in chunking.groups if needs_all(g)}
        self._requests: dict[str, TrackedRequest] = {}
        self._open_jobs = 0
        self._results: list[JobResult] = []
        # With data parallelism, even an idle rank must run a dummy batch that the others wait for.
        self._may_pause = config.parallel_config.data_parallel_size == 1
        self._has_paused = False  # in this step
        self._has_offered = False  # a chunk, in this walk over a request's chunks
        # An engine in its caller's process has no such queue, and gets nothing during a step.
        self._engine_input: Any = getattr(core, "input_queue", Queue())
        after(self._engine_input, "put", partial(self._transfers.finished.put, None))
        self._arriving: Any = None
        before(connector, "on_new_request", partial(setattr, self, "_arriving"))
        connector.get_num_new_matched_tokens = partial(
            self._unless_waiting, connector.get_num_new_matched_tokens
        )

    def on_new_request(self, req_context: Any) -> Any:
        # A request that is not the scheduler's comes from another tier, for a peer.
        request, self._arriving = self._arriving, None
        if request and request.request_id == req_context.req_id:
            tracked = self._requests[req_context.req_id] = TrackedRequest(
                request, may_save(request)
            )
            if tracked.may_save:
                # By default we would get only the chunks that are new to the host buffer. A prefix
                # that stays there would never return to a store that had lost it.
                return _Preferences(policy=OffloadPolicy.REQUEST_LEVEL)
        return _Preferences()

    def on_request_finished(self, req_context: Any) -> None:
        self._requests.pop(req_context.req_id, None)

    def lookup(self, key: bytes, req_context: Any) -> LookupResult:
        """vLLM calls this for each chunk of a waiting request."""
        if (tracked := self._requests.get(req_context.req_id)) is None:
            return _MISS
        if (stored := tracked.stored) is None:
            return self._defer(tracked, key)
        if key not in stored or key in tracked.spent:
            return _MISS
        tracked.offered.add(key)
        self._has_offered = True
        return _HIT

    def submit_load(self, job_metadata: Any) -> None:
        # From vLLM 0.36 on, a load gets its slots only now, and there may be none.
        if hasattr(job_metadata, "materialize") and not job_metadata.materialize():
            self._results.append(JobResult(job_metadata.job_id, success=True, transfer_bytes=0))
        else:
            tracked = self._requests.get(job_metadata.req_context.req_id)
            self._submit(self._transfers.loads, tracked, job_metadata)

    def submit_store(self, job_metadata: Any) -> None:
        tracked = self._requests.get(job_metadata.req_context.req_id)
        if tracked and tracked.may_save and not self._namer.weights_may_have_changed:
            self._submit(self._transfers.saves, tracked, job_metadata)
        else:  # it is left out on purpose, which vLLM should not count as a failure
            self._results.append(JobResult(job_metadata.job_id, success=True, transfer_bytes=0))

    def get_finished_jobs(self) -> list[JobResult]:
        self._receive_all()
        results, self._results = self._results, []
        return results

    def on_schedule_end(self, context: Any) -> None:
        self._has_paused = False
        for name in context.preempted_req_ids:  # the store has more of such a request by now
            if tracked := self._requests.get(name):
                tracked.stored = None

    def drain_jobs(self) -> None:
        while self._open_jobs:
            self._receive(self._transfers.finished.get())

    def shutdown(self) -> None:
        self._transfers.close()
        self._client.close()

    def _unless_waiting(
        self, ask: Callable[..., Any], request: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Stands before vLLM's walk over a request's chunks.

        While the request waits for us, vLLM would repeat that walk in every step only to defer it
        again. That slows the other requests, and keeps the GIL from the load.
        """
        if self._is_waiting(request):
            return _ASK_AGAIN
        self._has_offered = False
        answer = ask(request, *args, **kwargs)
        if self._has_offered and answer[0]:
            # The slot for a chunk of ours may be that of a hit from earlier in the same walk. vLLM
            # does not wait for a chunk outside the window that it settles on, and would crash.
            tracked = self._requests[request.request_id]
            tracked.spent |= tracked.offered
            return _ASK_AGAIN
        return answer

    def _is_waiting(self, request: Any) -> bool:
        self._receive_all()
        if (tracked := self._requests.get(request.request_id)) is None:
            return False
        if self._may_pause and not self._has_paused and all(map(_idles, self._requests.values())):
            self._has_paused = True
            self._pause()
        return tracked.waits

    def _pause(self) -> None:
        """Until the store answers, or the engine is sent something.

        An idle engine would take an empty step every millisecond, and each holds the GIL.
        """
        if self._engine_input.empty():
            with suppress(Empty):
                self._receive(self._transfers.finished.get(timeout=_LONGEST_PAUSE_S))

    def _defer(self, tracked: TrackedRequest, key: bytes) -> LookupResult:
        """Starts one lookup for the whole request, and has vLLM ask again in a later step."""
        if self._namer.weights_may_have_changed:
            return _MISS
        if not tracked.asking:
            tracked.asking, tracked.first_asked = True, {}
            self._transfers.lookups.submit(Lookup(tracked, key))
        # One RETRY defers the request. vLLM would go on to ask about every later chunk, which takes
        # long for a long prompt. A MISS after the RETRY ends its walk.
        group = base.get_offload_group_idx(key)
        is_first = tracked.first_asked.setdefault(group, key) == key
        return _RETRY if is_first or group not in self._full_groups else _MISS

    def _submit(self, workers: Any, tracked: TrackedRequest | None, job: Any) -> None:
        if tracked is None:  # it has ended since its lookup
            self._results.append(JobResult(job.job_id, success=False, transfer_bytes=0))
        else:
            self._open_jobs += 1
            tracked.open_loads += job.is_promotion
            workers.submit(Transfer(tracked, job))

    def _receive_all(self) -> None:
        while not self._transfers.finished.empty():
            self._receive(self._transfers.finished.get())

    def _receive(self, task: Lookup | Transfer | None) -> None:
        if task is None:
            return
        if isinstance(task, Lookup):
            tracked = task.tracked
            tracked.stored, tracked.looked_up, tracked.asking = task.stored, task.runs, False
            tracked.offered, tracked.spent = set(), set()
            return
        self._open_jobs -= 1
        job = task.job
        if job.is_promotion:
            task.tracked.open_loads -= 1
            # A chunk gets one chance. If a prompt is larger than the buffer, vLLM 0.32 would evict
            # its start to load its end, then its end to load its start, and so on for ever.
            task.tracked.spent |= task.tracked.offered
        if job.is_promotion and self._namer.weights_may_have_changed:
            task.done = []
        success = len(task.done) == len(job.keys)
        loaded = task.done if job.is_promotion and not success else None
        if loaded is not None:
            self._note_failed_load(task.tracked, loaded)
        self._results.append(JobResult(job.job_id, success, loaded, task.seconds, task.moved_bytes))

    def _note_failed_load(self, failed: TrackedRequest, loaded: list[bytes]) -> None:
        """The request computes the chunks that did not arrive, and must then save them."""
        failed.stored, failed.has_failed_load = set(loaded), True
        # Others may wait for the same chunks, and each in turn would wait for a load of its own.
        # One that has had a failure keeps its answer, or two could restart each other for ever.
        for tracked in self._requests.values():
            if tracked.stored and not tracked.has_failed_load:
                tracked.stored = None


def _idles(tracked: TrackedRequest) -> bool:
    """Whether the engine can do nothing for this request until the store has answered."""
    return tracked.waits and tracked.request.status != RequestStatus.RUNNING


def _refuse_other_tiers(spec: Any, own_type: str) -> None:
    """A wrong hit in another tier would reach the store, within every chunk that follows it."""
    for tier in spec.secondary_tier_configs:
        if tier["type"] != own_type:
            raise unsupported.UnsupportedError(
                f"it cannot see which weights the chunks of the {tier['type']!r} tier are from; "
                'remove that tier, or set "trust_other_tiers"'
            )
