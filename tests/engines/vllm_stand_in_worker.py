"""A stand-in for vLLM's GPU workers. Each rank is a thread, which calls the connector as one does.

The calls go through the V2 model runner's own `ActiveKVConnector`, and the cache is vLLM's own
views. All that passes between the engine and a rank is pickled, as it is between processes.
"""

import copy
import pickle
import queue
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass
from types import SimpleNamespace

import torch
import vllm
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.executor.abstract import Executor
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.serial_utils import run_method
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector
from vllm.v1.worker.utils import allocate_kv_cache

from tests.engines.vllm_pages import attention_layer
from tests.engines.vllm_stand_in_gpu import (
    ForwardPass,
    Layer,
    StandInForCausalLM,
    Stream,
    this_thread,
)

MINOR = int(vllm.__version__.split(".")[1])
OLDEST = MINOR == 32
_ANSWER_S = 60


@dataclass(frozen=True)
class Hardware:
    """The model and the GPU that each rank stands in for."""

    layers: int = 4
    kv_heads: int | None = None  # of the whole model; by default two for each rank
    head_size: int = 8
    latent: bool = False  # as with MLA, each rank has the same one head
    backend: str = "FLASH_ATTN"
    kernels: str | None = None  # the module that calls them, if it is not that back end's own
    scales: tuple[float, ...] = ()  # of an fp8 cache: one for all KV heads, or one for each
    window: int | None = None  # of every second layer
    layout: str = "LBNHC"
    step_s: float = 0.002  # how late a step's work is done, besides the time of its tokens
    prefill_rate: float = float("inf")  # tokens a second


class _ThisRank(threading.local):
    """What vLLM keeps in globals, since each of its ranks has a process."""

    rank_in_group, world_size, connector = 0, 1, None


this_rank = _ThisRank()


class StandInWorker:
    """Its public methods are those that the engine calls on a worker."""

    def __init__(self, config, hardware, rank):
        torch.cpu.set_device(torch.device("cpu"))  # as vLLM does in each worker
        self.vllm_config = config
        self.rank = this_rank.rank_in_group = rank
        this_rank.world_size = config.parallel_config.tensor_parallel_size
        self.connector = None
        self._hardware = hardware
        self._model = StandInForCausalLM()
        self._place_heads(rank, this_rank.world_size)
        self._stream = this_thread.stream = Stream()
        self._hooks = None
        self._windows = {
            f"model.layers.{number}.attn": hardware.window if number % 2 else None
            for number in range(hardware.layers)
        }

    def get_model(self):
        return self._model

    def get_draft_model(self): ...

    def apply_model(self, change):
        change(self._model)

    def reload_weights(self, weight=0):
        self._model.weight.fill_(weight)

    update_weights = finish_weight_update = reload_weights

    def get_kv_cache_layer_configs(self):
        return {name: self._describe_layer(window) for name, window in self._windows.items()}

    get_kv_cache_spec = get_kv_cache_layer_configs  # its name in the oldest vLLM

    def get_supported_kv_cache_layouts(self):
        return [self._hardware.layout]

    def set_kv_cache_layout(self, layout, *_):
        self.vllm_config.cache_config.kv_cache_layout = layout

    def determine_available_memory(self):
        return 1 << 30  # the config overrides the number of blocks

    def initialize_from_config(self, cache_configs):
        config, cache_config = self.vllm_config, cache_configs[self.rank]
        config.cache_config.num_gpu_blocks = cache_config.num_blocks
        caches = self._allocate(cache_config)
        scales = torch.tensor(self._hardware.scales)
        if len(scales) > 1:
            scales = scales[self._first_head :][: self._heads]
        attention = attention_layer(
            self._hardware.backend, self._hardware.kernels, _k_scale=scales, _v_scale=scales
        )
        config.compilation_config.static_forward_context |= dict.fromkeys(caches, attention)
        layers = [
            Layer(caches[name], index, self._windows[name])
            for index, group in enumerate(cache_config.kv_cache_groups)
            for name in group.layer_names
        ]
        speed = self._hardware.step_s, self._hardware.prefill_rate
        self.forward_pass = ForwardPass(self._model, layers, self.rank, self._first_head, *speed)
        self.connector = this_rank.connector = KVConnectorFactory.create_connector(
            config, KVConnectorRole.WORKER, cache_config
        )
        arguments = (caches,) if MINOR < 36 else (cache_config, caches, None)
        self._hooks = ActiveKVConnector(config, *arguments)

    def compile_or_warm_up_model(self):
        return SimpleNamespace(language_model=0.0, encoder=0.0)

    def notify_kv_cache_ready(self):
        self.synchronize_device()
        self.connector.on_kv_cache_ready()

    def get_kv_connector_handshake_metadata(self):
        metadata = self.connector.get_handshake_metadata()
        return None if metadata is None else {(0, self.rank): metadata}

    def reset_mm_cache(self): ...

    def reset_encoder_cache(self): ...

    def synchronize_device(self):
        torch.cpu.synchronize()

    def execute_model(self, step):
        """Queues a step and runs the connector's hooks. Gives the future of the step's output."""
        try:
            if MINOR >= 36:
                self._hooks.handle_preemptions(step)
            if step.total_num_scheduled_tokens:
                return self._forward(step)
            self._stream.queue(self.forward_pass.run, step)  # it may have blocks to zero
            return self._hooks.no_forward(step)
        finally:
            self._stream.release()

    def next_kv_transfer_poll_time(self):
        return None if MINOR < 35 or not self._hooks else self._hooks.next_poll_time()

    def poll_kv_transfers(self):
        self._hooks.poll()

    def shutdown(self):
        self._stream.close()
        this_thread.stream = None
        if self.connector:
            self.connector.shutdown()

    def _forward(self, step):
        names, tokens = list(step.num_scheduled_tokens), step.total_num_scheduled_tokens
        batch = SimpleNamespace(req_ids=names, idx_mapping=None, num_tokens=tokens)
        self._hooks.pre_forward(step, batch)
        sampled = self._stream.queue(self.forward_pass.run, step)
        self._hooks.finish_forward()
        places = (
            {"req_id_to_index": {name: n for n, name in enumerate(names)}} if MINOR < 34 else {}
        )
        output = ModelRunnerOutput(req_ids=names, **places)
        take_results = None if MINOR < 35 else self._hooks.transfer_results_taker()
        if self.vllm_config.speculative_config and not OLDEST:
            results = self._hooks.post_forward(step.finished_req_ids, defer_finalize=True)
            self._hooks.finalize_step()
        else:
            results = self._hooks.post_forward(step.finished_req_ids)
        output.kv_connector_output = results

        def complete():
            output.sampled_token_ids = sampled.result()
            if take_results:
                take_results(output)
            return output

        return self._stream.queue(complete)

    def _place_heads(self, rank, ranks):
        """As vLLM's `QKVParallelLinear` does, of which each layer gets a stand-in."""
        total = 1 if self._hardware.latent else self._hardware.kv_heads or 2 * ranks
        self._heads, self._first_head = max(total // ranks, 1), rank * total // ranks
        for number in range(0 if self._hardware.latent else self._hardware.layers):
            self._model.add_module(str(number), projection := torch.nn.Module())
            projection.prefix = f"model.layers.{number}.qkv_proj"
            projection.num_kv_head_replicas = max(ranks // total, 1)

    def _describe_layer(self, window):
        shape = {
            "block_size": self.vllm_config.cache_config.block_size,
            "num_kv_heads": self._heads,
            "max_tp_shards": 1 if self._hardware.latent else None,
            "head_size": self._hardware.head_size,
            # A cache of two types makes vLLM zero the blocks that it hands out.
            "dtype": torch.float16 if window else torch.bfloat16,
        }
        if self._hardware.scales:
            shape |= {"dtype": torch.uint8, "kv_quant_mode": specs.KVQuantMode.FP8_PER_TENSOR}
        if MINOR < 35 and window:
            return specs.SlidingWindowSpec(**shape, sliding_window=window)
        if MINOR < 35:
            return specs.FullAttentionSpec(**shape)
        spec = specs.AttentionSpec(**shape)
        if window:
            return SlidingWindowManager.layer_config(spec, sliding_window=window)
        return FullAttentionManager.layer_config(spec)

    def _allocate(self, cache_config):
        layout = self.vllm_config.cache_config.get_resolved_kv_cache_layout()
        caches = allocate_kv_cache(cache_config, torch.device("cpu"), layout)
        if OLDEST or layout.is_block_outermost:
            return caches
        # The extensible cache needs CUDA. As it does, this gives each layer a storage of its own.
        return {name: torch.from_dlpack(cache) for name, cache in caches.items()}


class _Rank:
    """A worker's thread. Between calls it polls for transfers, when the worker asks for that."""

    def __init__(self, config, hardware, rank):
        self._calls = queue.SimpleQueue()
        # The connector wraps methods of its worker's class, so no two ranks may share a class.
        name = f"StandInWorker{id(self)}"
        globals()[name] = kind = type(name, (StandInWorker,), {})
        config = copy.deepcopy(config)
        config.parallel_config.worker_cls = f"{__name__}.{name}"
        config.parallel_config.rank = rank
        arguments = kind, config, hardware, rank
        threading.Thread(target=self._serve, args=arguments, daemon=True).start()

    def call(self, method, args=(), kwargs=None):
        answer = Future()
        self._calls.put((answer, method, pickle.dumps((args, kwargs or {}))))
        return answer

    def _serve(self, kind, *arguments):
        self.worker, method = kind(*arguments), None
        while method != "shutdown":
            answer, method, pickled = self._next_call()
            args, kwargs = pickle.loads(pickled)
            try:
                with torch.inference_mode():
                    answer.set_result(run_method(self.worker, method, args, kwargs))
            except Exception as error:  # noqa: BLE001  # the caller raises it
                answer.set_exception(error)

    def _next_call(self):
        while (due := self.worker.next_kv_transfer_poll_time()) is not None:
            try:
                return self._calls.get(timeout=max(0, due - time.monotonic()))
            except queue.Empty:
                self.worker.poll_kv_transfers()
        return self._calls.get()


def _received(answer):
    while isinstance(answer, Future):
        answer = answer.result(_ANSWER_S)
    return pickle.loads(pickle.dumps(answer))


class StandInExecutor(Executor):
    def __init__(self, config, hardware):
        size = config.parallel_config.world_size
        self.ranks = [_Rank(config, hardware, rank) for rank in range(size)]
        super().__init__(config)

    @classmethod
    def supports_async_scheduling(cls):
        return True

    def _init_executor(self): ...

    def check_health(self): ...

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None, non_block=False):
        answers = [rank.call(method, args, kwargs) for rank in self.ranks]
        return [_received(answer) for answer in answers]

    def execute_model(self, scheduler_output, non_block=False):
        answers = [rank.call("execute_model", (scheduler_output,)) for rank in self.ranks]
        # The engine asks for each step's result once, in the order of the steps.
        self._output = SimpleNamespace(
            result=lambda: self.kv_output_aggregator.aggregate([*map(_received, answers)])
        )
        return self._output

    def sample_tokens(self, grammar_output, non_block=False):
        return self._output

    def shutdown(self):
        self.collective_rpc("shutdown")
        self.ranks = []
