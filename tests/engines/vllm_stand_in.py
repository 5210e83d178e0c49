"""vLLM's real engine core and `AsyncScheduler`, with our connector, over stand-ins for GPUs.

    with stand_in_engines() as start:
        engine = start(store.address, ranks=2, prefill_rate=22_000)
        answer = engine.generate(prompt, max_tokens=4)
        engine.settle()

An engine takes steps only within `step`, `run`, `generate` and `settle`. Each engine may be driven
from a thread of its own. The connector is reached only through vLLM.
"""

import contextlib
import gc
import itertools
import json
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from vllm import ModelRegistry, SamplingParams
from vllm.config import SpeculativeConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.engine import FinishReason
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import Request

from tests.engines import vllm_stand_in_gpu as gpu
from tests.engines.vllm_engine import connector
from tests.engines.vllm_stand_in_worker import MINOR, Hardware, StandInExecutor, this_rank

BLOCK_TOKENS = 16  # vLLM's default on a GPU
_MODEL = {
    "architectures": [gpu.StandInForCausalLM.__name__],
    "model_type": "llama",
    "vocab_size": gpu.VOCABULARY,
    "hidden_size": 128,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "num_hidden_layers": 4,
    "max_position_embeddings": 1 << 17,
}


@dataclass
class Answer:
    """A request, and what has come of it so far."""

    request: Request
    tokens: list[int] = field(default_factory=list)
    computed_tokens: int = 0  # scheduled for the forward pass, with drafts and any recomputing
    kv_transfer_params: dict | None = None
    finish_reason: FinishReason | None = None

    @property
    def finished(self):
        return self.finish_reason is not None


class StandInEngine:
    def __init__(self, config, hardware):
        self.core = EngineCore(config, lambda config: StandInExecutor(config, hardware), True)
        self.scheduler = self.core.scheduler
        assert isinstance(self.scheduler, AsyncScheduler) and self.core.batch_queue_size == 2
        self.workers = [rank.worker for rank in self.core.model_executor.ranks]
        self.stats = Counter()  # the connector's, summed over the scheduler and the workers
        self.answers = {}
        self._names = map(str, itertools.count())
        self._closed = False
        schedule = self.scheduler.schedule
        self.scheduler.schedule = lambda *args: self._count_tokens(schedule(*args))

    @property
    def wrong_reads(self):
        return [read for worker in self.workers for read in worker.forward_pass.wrong_reads]

    @property
    def busy(self):
        return self.scheduler.has_requests() or bool(self.core.batch_queue)

    def add(self, prompt, max_tokens=1, kv_transfer_params=None, **request_options):
        extra = None if kv_transfer_params is None else {"kv_transfer_params": kv_transfer_params}
        sampling = SamplingParams(max_tokens=max_tokens, ignore_eos=True, extra_args=extra)
        options = {"block_hasher": self.core.request_block_hasher, **request_options}
        request = Request(next(self._names), list(prompt), sampling, None, **options)
        answer = self.answers[request.request_id] = Answer(request)
        self.core.add_request(request)
        return answer

    def abort(self, answer):
        self.core.abort_requests([answer.request.request_id])
        answer.finish_reason = FinishReason.ABORT

    def step(self):
        """One turn of the engine's loop."""
        outputs, executed = self.core.step_fn()
        for batch in (outputs or {}).values():
            self._receive(batch)
        self.core.post_step(executed)
        if not executed:
            time.sleep(0.001)  # as vLLM does, to let other threads run

    def run(self, until, timeout_s=30):
        deadline = time.monotonic() + timeout_s
        while not until():
            assert time.monotonic() < deadline, "the engine is stuck"
            self.step()

    def generate(self, prompt, max_tokens=1, kv_transfer_params=None, **request_options):
        """Runs one request to its end, which may come before that of its saves."""
        answer = self.add(prompt, max_tokens, kv_transfer_params, **request_options)
        self.run(lambda: answer.finished)
        return answer

    def settle(self):
        """Runs until all requests and transfers have ended, and checks that all went right."""
        self.run(lambda: not self.busy)
        assert not self.wrong_reads, self.wrong_reads[:4]
        for name, answer in self.answers.items():
            aborted = answer.finish_reason == FinishReason.ABORT
            count = len(answer.tokens) if aborted else answer.request.max_tokens
            expected = gpu.Text(answer.request.prompt_token_ids).generate(count)
            assert answer.tokens == expected, f"request {name} gave the wrong tokens"
        pool = self.scheduler.kv_cache_manager.block_pool
        taken = len(pool.blocks) - 1 - pool.get_num_free_blocks()  # the null block is never free
        assert not taken, f"{taken} blocks were not freed"

    def forget(self):
        """Settles, and empties the engine's own prefix cache as eviction would, unannounced."""
        self.settle()
        assert self.scheduler.reset_prefix_cache()

    def close(self):
        if not self._closed:
            self._closed = True
            self.core.model_executor.shutdown()
            self.scheduler.shutdown()

    def _count_tokens(self, step):
        for name, count in step.num_scheduled_tokens.items():
            self.answers[name].computed_tokens += count
        return step

    def _receive(self, batch):
        if batch.scheduler_stats:
            self.stats.update(batch.scheduler_stats.kv_connector_stats or {})
        for output in batch.outputs:
            answer = self.answers[output.request_id]
            answer.tokens += output.new_token_ids
            answer.kv_transfer_params = output.kv_transfer_params
            answer.finish_reason = output.finish_reason


def gpu_config(model, **options):
    """A `VllmConfig` as a GPU would have it: the CPU platform would turn much of it off."""
    defaults = {
        "served_model_name": "stand-in",
        "dtype": "bfloat16",
        "block_size": BLOCK_TOKENS,
        "skip_tokenizer_init": True,
        "enforce_eager": True,
        "async_scheduling": True,
        "distributed_executor_backend": StandInExecutor,
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(current_platform), "check_and_update_config", lambda *_: None)
        if MINOR < 34:
            patch.setattr("vllm.config.vllm.HAS_TRITON", True)  # for the V2 model runner
        return EngineArgs(str(model), **defaults | options).create_engine_config()


def ngram_drafts(config, count):
    return SpeculativeConfig(
        method="ngram",
        num_speculative_tokens=count,
        target_model_config=config.model_config,
        target_parallel_config=config.parallel_config,
    )


def save_model(folder):
    ModelRegistry.register_model(gpu.StandInForCausalLM.__name__, gpu.StandInForCausalLM)
    (folder / "config.json").write_text(json.dumps(_MODEL))
    return folder


@contextlib.contextmanager
def stand_in_engines():
    """Gives a function that starts an engine. They all have the same model."""
    with contextlib.ExitStack() as stack:
        _stand_in_for_gpus(stack.enter_context(pytest.MonkeyPatch.context()))
        model = save_model(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        # As vLLM does. A collection over all of its modules would stall an engine for a long time.
        gc.freeze()
        stack.callback(gc.unfreeze)

        def start(
            target,
            role="kv_both",
            settings=None,
            *,
            ranks=1,
            blocks=256,
            drafts=0,
            data_parallel_size=1,
            engine_options=None,
            **hardware,
        ):
            """`settings` are the connector's, `engine_options` vLLM's, and see `Hardware`."""
            options = {
                "kv_transfer_config": connector(target, role, **settings or {}),
                "tensor_parallel_size": ranks,
                "num_gpu_blocks_override": blocks,
                "max_model_len": (blocks - 2) * BLOCK_TOKENS // 3,
                "max_num_batched_tokens": 2048,
                "max_num_seqs": 16,
                "disable_hybrid_kv_cache_manager": False,
            }
            config = gpu_config(model, **options | (engine_options or {}))
            config.parallel_config.data_parallel_size = data_parallel_size
            if drafts:
                config.speculative_config = ngram_drafts(config, drafts)
            engine = StandInEngine(config, Hardware(**hardware))
            return stack.enter_context(contextlib.closing(engine))

        yield start


def _stand_in_for_gpus(patch):
    if MINOR < 34:
        patch.setenv("VLLM_USE_V2_MODEL_RUNNER", "1")
    patch.setattr(torch.cpu, "Event", gpu.Event)
    patch.setattr(torch.cpu, "synchronize", gpu.synchronize)
    # The rest lets several ranks and engines live in one process, and leave it as it was.
    only_stage = SimpleNamespace(rank_in_group=0, world_size=1)
    for name, value in {
        "vllm.distributed.parallel_state._TP": this_rank,
        "vllm.distributed.parallel_state._PP": only_stage,
        "vllm.forward_context._forward_context": SimpleNamespace(attn_metadata=None),
        "vllm.v1.worker.gpu.kv_connector.get_kv_transfer_group": lambda: this_rank.connector,
        "vllm.v1.engine.core.enable_envs_cache": lambda: None,
        "vllm.v1.engine.core.freeze_gc_heap": lambda: None,
    }.items():
        patch.setattr(name, value)
