"""Lets vLLM's own offloading run without a GPU.

Only the device's streams, events and copy kernel are stood in for. vLLM's own worker plans each
copy, so the host buffer has the layout that it has beside a GPU.
"""

import contextlib
import ctypes
from types import SimpleNamespace

import pytest
import torch

from tests.engines import vllm_stand_in_gpu as gpu


def tier(target, **settings):
    return {
        "type": "KVStoreTier",
        "module_path": "kvstore_client.engines.vllm.offloading",
        "target": target,
        **settings,
    }


def offloading(*tiers, host_bytes=16 << 20, **settings):
    """The `kv_transfer_config` that docs/offloading.md gives."""
    return {
        "kv_connector": "OffloadingConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {
            "spec_name": "TieringOffloadingSpec",
            "cpu_bytes_to_use": host_bytes,
            "secondary_tiers": list(tiers),
            **settings,
        },
    }


def start_with_tiers(stand_in, patch, config, engine_options=None, **options):
    """Starts an engine of vllm_stand_in.py with this `kv_transfer_config`."""
    if torch.Event is not _Event:
        _stand_in_for_copies(patch)
    engine_options = {"kv_transfer_config": config, **(engine_options or {})}
    engine = stand_in(None, engine_options=engine_options, **{"layout": "LBHNC"} | options)
    engine.stats = {}  # this connector's are nested, and cannot be summed
    return engine


def tiering_manager(engine):
    return engine.scheduler.connector.connector_scheduler.manager


class _Event(gpu.Event):
    def elapsed_time(self, _end):
        return 1.0


class _OnDevice(torch.Tensor):
    is_cuda = True


def _ignore(*_args): ...


# Copies go on the rank's one stream, behind its forward passes, so nothing has to wait for another.
_STREAM = SimpleNamespace(wait_stream=_ignore, wait_event=_ignore)
_DEVICE = SimpleNamespace(
    Stream=lambda: _STREAM,
    current_stream=lambda: _STREAM,
    stream=contextlib.nullcontext,
    is_cuda_alike=lambda: True,
    is_cuda=lambda: False,
    is_xpu=lambda: False,
)


def _copy(sources, targets, sizes, **_options):
    copies = list(zip(targets.tolist(), sources.tolist(), sizes.tolist(), strict=True))

    def run():
        for copy in copies:
            ctypes.memmove(*copy)

    gpu.this_thread.stream.queue(run) if gpu.this_thread.stream else run()


def _stand_in_for_copies(patch):
    from tests.engines.vllm_stand_in_worker import MINOR  # importing vLLM takes seconds

    patch.setattr(torch, "Event", _Event)
    (_patch_handlers if MINOR < 36 else _patch_runtime)(patch)


def _patch_handlers(patch):
    from vllm.v1.kv_offload.cpu import gpu_worker, spec

    handler = gpu_worker.SingleDirectionOffloadingHandler

    def handler_on_cpu(gpu_tensors, **options):
        return handler([each.as_subclass(_OnDevice) for each in gpu_tensors], **options)

    patch.setattr(spec, "current_platform", _DEVICE)
    patch.setattr(gpu_worker, "current_platform", _DEVICE)
    patch.setattr(gpu_worker, "_select_swap_blocks_fn", lambda *_, **__: _copy)
    patch.setattr(gpu_worker, "SingleDirectionOffloadingHandler", handler_on_cpu)


def _patch_runtime(patch):
    from vllm.v1.kv_offload.cpu.engines.torch import TorchCopyEngine, TorchEngineConfig
    from vllm.v1.kv_offload.cpu.platforms import base, factory

    class Runtime(base.DeviceRuntime):
        capabilities = base.RuntimeCapabilities(cpu_offload=True, shared_region=True)

        def create_copy_engine(self, *, device_to_cpu, **_options):
            return TorchCopyEngine(TorchEngineConfig(_DEVICE, _copy), device_to_cpu=device_to_cpu)

    patch.setattr(factory, "UnsupportedRuntime", Runtime)
    patch.setattr("vllm.v1.kv_offload.tiering.spec._reject_workers_across_nodes", _ignore)
    patch.setattr(torch.accelerator, "current_stream", _DEVICE.current_stream)


class _Extension: ...


def __getattr__(name):
    """A real engine's workers get the stand-ins by having `Extension` as their extension class."""
    if name != "Extension":
        raise AttributeError(name)
    _stand_in_for_copies(pytest.MonkeyPatch())
    return _Extension
