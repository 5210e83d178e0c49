"""LMCache's own L2 adapter, without its server."""

import select
from types import SimpleNamespace

import numpy as np
from lmcache.v1.distributed.api import ObjectKey
from lmcache.v1.distributed.l2_adapters import create_l2_adapter
from lmcache.v1.distributed.l2_adapters.native_plugin_l2_adapter import NativePluginL2AdapterConfig

DESCRIPTION = {"revision": "r1", "dtype": "bfloat16", "engine": "vllm 1", "lora": "none"}
SETTINGS = DESCRIPTION | {"trust_settings": True}


def plugin_config(target, **settings):
    settings = {"target": target, **SETTINGS, **settings}
    return NativePluginL2AdapterConfig("kvstore_client.engines.lmcache", "KVStorePlugin", settings)


class Tier:
    """Submits to LMCache's adapter and waits, as its controllers do."""

    def __init__(self, config):
        self.l2 = create_l2_adapter(config)

    def store(self, keys, chunks):
        task = self.l2.submit_store_task(keys, objects(chunks))
        wait_for(self.l2.get_store_event_fd())
        return self.l2.pop_completed_store_tasks()[task].is_successful()

    def lookup(self, keys):
        task = self.l2.submit_lookup_and_lock_task(keys, {})
        wait_for(self.l2.get_lookup_and_lock_event_fd())
        return bits(self.l2.query_lookup_and_lock_result(task), keys)

    def load(self, keys, chunks):
        task = self.l2.submit_load_task(keys, objects(chunks))
        wait_for(self.l2.get_load_event_fd())
        return bits(self.l2.query_load_result(task), keys)


def wait_for(descriptor):
    assert select.select([descriptor], [], [], 30)[0]
    with open(descriptor, "rb", buffering=0, closefd=False) as counter:
        counter.read(8)


def bits(bitmap, keys):
    return [bitmap.test(place) for place in range(len(keys))]


def objects(chunks):
    """With the format of LMCache's own buffers, which come from ctypes."""
    return [SimpleNamespace(byte_array=memoryview(np.ctypeslib.as_ctypes(c))) for c in chunks]


def chunk_keys(count, **fields):
    fields = {"model_name": "org/model", "kv_rank": 1 << 24} | fields
    return [ObjectKey(chunk_hash=bytes([n]) * 32, **fields) for n in range(count)]
