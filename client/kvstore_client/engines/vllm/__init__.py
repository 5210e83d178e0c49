"""A vLLM V1 connector. docs/vllm.md is its manual.

vLLM's scheduler decides which requests run and owns the table of blocks, but never sees the cache's
bytes. Its workers, one for each GPU, have the bytes but decide nothing. vLLM makes a connector in
each of them, so the connector has two halves, which talk once in each step of the engine:

    scheduler.py  --- StepPlan: load these blocks, save those --->  worker.py
       |          <-- WorkerReport: these have ended ------------      |
    lookup.py: how much of a prompt is stored?              mover.py: moves the bytes

A load: the scheduler looks a new request up in a thread, and tells vLLM how many tokens the store
adds. vLLM gives the request blocks, and leaves it waiting. The next plan has each worker read its
share into them. The request runs once all have reported, and computes whatever did not arrive.

A save: the scheduler plans one for the blocks that a step will fill, and holds them (holds.py) so
that vLLM cannot reuse them. Each worker stores its share once the device has finished that step,
and the last report ends the hold.

keeping.py answers the requests that ask for their prompt to be kept, and events.py tells routers
which blocks this host holds.

Neither half waits for the store while the engine has work to do. A key must cover all that changes
a block's bytes: the tokens (chain.py), the images (media.py), the settings (naming.py) and the
weights (epoch.py). Blocks are stored in parts (parts.py) that engines of any width can load.

lmcache.py is another connector, for engines that reach the store through LMCache's server.
offloading/ is a tier for engines that use vLLM's own offloading.
"""

from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

from kvstore_client.engines.vllm.connector import KVStoreConnector

__all__ = ["KVStoreConnector"]

# MultiConnector finds the class behind a child's metrics by its name alone.
KVConnectorFactory.register_connector("KVStoreConnector", __name__, "KVStoreConnector")
