"""A secondary tier of vLLM's own offloading. docs/offloading.md is its manual.

vLLM copies blocks between the GPUs and a buffer in host memory, in *chunks* of one block or more.
A chunk takes one slot of the buffer, with every rank's share side by side. The tier runs in the
scheduler's process, and moves whole slots between that buffer and the store.

    tier.py       answers vLLM at once, from what the threads have reported
    transfers.py  the threads, which make every call to the store
    keys.py       a request's keys: vLLM's names for its chunks, and ours
    layout.py     the engine's namespace, and the engines that the tier refuses
"""

from kvstore_client.engines.vllm.offloading.tier import KVStoreTier

__all__ = ["KVStoreTier"]
