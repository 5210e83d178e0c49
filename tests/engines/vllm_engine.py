"""A real vLLM engine in a process of its own, driven through a socket."""

import multiprocessing
import operator
import os
import time
import traceback
import uuid
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# In float32, since a CPU without AVX-512 takes six times as long over a prefill in 16 bits.
SMOL_OPTIONS = {"dtype": "float32", "max_model_len": 4352, "kv_cache_memory_bytes": 512 << 20}
SMOL_TOKEN_VALUES = 30 * 2 * 3 * 64  # layers, K and V, heads, width
SMOL_TOKEN_BYTES = 4 * SMOL_TOKEN_VALUES
BLOCK_TOKENS = 128  # vLLM's default on a CPU

# So that nothing calls out or listens beyond this machine.
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "LMCACHE_TRACK_USAGE": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}
# Quick to start, and not slowed by other processes as spinning threads are.
QUICK = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "OMP_NUM_THREADS": "1", "TORCHDYNAMO_DISABLE": "1"}
_SLOW_IMPORTS = [
    "vllm.entrypoints.llm",
    "vllm.v1.worker.cpu_worker",
    "vllm.model_executor.models.llama",
]


def connector(target, role="kv_both", **settings):
    """The `kv_transfer_config` that docs/vllm.md gives."""
    return {
        "kv_connector": "KVStoreConnector",
        "kv_connector_module_path": "kvstore_client.engines.vllm",
        "kv_role": role,
        "kv_connector_extra_config": {"target": target, **settings},
    }


def transfer(**parameters):
    """The sampling `params` that give a request these `kv_transfer_params`."""
    return {"extra_args": {"kv_transfer_params": parameters}}


class Answer(NamedTuple):
    tokens: list[int]
    logits: np.ndarray | None  # a row for each generated token
    first_token_s: float
    total_s: float
    kv_transfer_params: dict | None = None


class EngineError(Exception):
    pass


class Engine:
    """Calls to this go to a `Driver` in the other process. It starts in the background.

    The process is a fork of one that has imported vLLM, which is most of an engine's start-up.
    With `env` it is a new interpreter, since some variables are read only at import.
    Without `quick` it is one too, and vLLM runs with its usual processes, threads and compiler.
    """

    def __init__(self, model, log, *, env=None, quick=True, **options):
        self.log = Path(log)
        self.log.write_bytes(b"")
        context = multiprocessing.get_context("forkserver" if quick and not env else "spawn")
        context.set_forkserver_preload(_SLOW_IMPORTS)
        self._pipe, theirs = context.Pipe()
        env = {**os.environ, **ENVIRONMENT, **(QUICK if quick else {}), **(env or {})}
        options = {"model": str(model), "enforce_eager": quick, **options}
        self._process = context.Process(target=serve, args=(theirs, self.log, env, options))
        with theirs, mock.patch.dict(os.environ, env):
            self._process.start()
        self._started = False

    def __getattr__(self, name):
        def call(*args, **kwargs):
            self.wait()
            self._pipe.send((name, args, kwargs))
            return self._reply()

        return call

    def wait(self):
        if not self._started:
            self._reply()
            self._started = True
        return self

    def close(self):
        self._pipe.close()
        self._process.join(30)
        self._process.kill()
        self._process.join()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _reply(self):
        try:
            error, result = self._pipe.recv()
        except EOFError:
            error = "the engine died"
        if error:
            raise EngineError(f"{error}\n{self.log.read_text()[-6000:]}")
        return result


class Driver:
    def __init__(self, **options):
        from vllm import LLM
        from vllm.model_executor.models import registry
        from vllm.platforms import current_platform

        if current_platform.is_cpu():
            # To keep CUDA out of this process, vLLM would inspect the model's class in another
            # one, which imports everything again.
            registry._run_in_subprocess = operator.call
        self.llm = LLM(**{"disable_log_stats": False} | options)
        self._engine = self.llm.llm_engine
        self._started = {}
        self._first_token_s = {}
        self._lengths = {}
        self._answers = {}

    def generate(self, prompt, max_tokens=8, **options):
        return self.answer(self.submit(prompt, max_tokens, **options))

    def submit(self, prompt, max_tokens=8, *, logits=False, lora=None, params=None, **extra):
        from vllm import SamplingParams
        from vllm.lora.request import LoRARequest

        sampling = SamplingParams(
            temperature=0,
            max_tokens=max_tokens,
            ignore_eos=True,
            detokenize=False,
            logprobs=-1 if logits else None,
            **(params or {}),
        )
        name = uuid.uuid4().hex
        self._started[name] = time.perf_counter()
        self._engine.add_request(
            name,
            {"prompt_token_ids": list(prompt), **extra},
            sampling,
            lora_request=lora and LoRARequest(**lora),
        )
        return name

    def step(self, count=1):
        """Returns how many tokens each request has so far."""
        for _ in range(count):
            for output in self._engine.step():
                name, result = output.request_id, output.outputs[0]
                elapsed = time.perf_counter() - self._started[name]
                first = self._first_token_s.setdefault(name, elapsed)
                self._lengths[name] = len(result.token_ids)
                if output.finished:
                    assert result.finish_reason == "length", result.finish_reason
                    logits = result.logprobs and np.array(
                        [[row[token].logprob for token in sorted(row)] for row in result.logprobs]
                    )
                    tokens, parameters = list(result.token_ids), output.kv_transfer_params
                    self._answers[name] = (tokens, logits, first, elapsed, parameters)
        return dict(self._lengths)

    def answer(self, name):
        while name not in self._answers:
            self.step()
        return Answer(*self._answers.pop(name))

    def look_up(self):
        """Waits until new requests have been looked up. They start to load at the next step."""
        connector = self._engine.engine_core.engine_core.scheduler.connector
        scheduler = getattr(connector, "sub_connectors", [connector])[0]._scheduler
        while scheduler.epoch.name is None:  # after a reset, the workers first hash their weights
            self.step()
        for tracked in scheduler._tracked.values():
            scheduler._poll_lookup(tracked)
            if tracked.lookup:
                tracked.lookup.result()

    def abort(self, name):
        self._engine.abort_request([name])

    def forget(self, **options):
        """Empties the engine's own prefix cache, which it does only once all blocks are free."""
        deadline = time.monotonic() + 30
        while not self.llm.reset_prefix_cache(**options):
            assert time.monotonic() < deadline, "some blocks were never freed"
            if self._in_process():
                self.step()
            time.sleep(0.01)

    def forget_and_warm_up(self):
        """For a timing. The first request after a reset waits for the weights to be hashed."""
        self.forget()
        self.generate([1], 1)

    def metrics(self):
        """Not from `LLM.get_metrics`, which rounds seconds down."""
        from prometheus_client import REGISTRY

        families = (family for family in REGISTRY.collect() if family.type == "counter")
        return {family.name: family.samples[0].value for family in families if family.samples}

    def call(self, method, *args, **kwargs):
        return getattr(self.llm, method)(*args, **kwargs)

    def _in_process(self):
        return os.environ.get("VLLM_ENABLE_V1_MULTIPROCESSING") == "0"


def serve(pipe, log, env, options):
    def reply(function, *args, **kwargs):
        try:
            pipe.send((None, function(*args, **kwargs)))
        except Exception:  # noqa: BLE001 - the test raises it
            pipe.send((traceback.format_exc(), None))

    os.environ.clear()  # a fork has the environment of the first engine
    os.environ.update(env)
    with log.open("ab") as output:
        for descriptor in 1, 2:
            os.dup2(output.fileno(), descriptor)

    drivers = []
    reply(lambda: drivers.append(Driver(**options)))
    while drivers:
        try:
            name, args, kwargs = pipe.recv()
        except (EOFError, ConnectionResetError):
            drivers.pop().llm.llm_engine.engine_core.shutdown()
        else:
            reply(getattr(drivers[0], name), *args, **kwargs)
