"""A vLLM V1 connector. docs/vllm.md is its manual.

vLLM makes one connector in its scheduler and one in each worker. The scheduler's looks requests
up and plans transfers (scheduler.py), and the workers' move the bytes (worker.py). All that passes
between them is in messages.py.
"""

from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

from kvstore_client.engines.vllm.connector import KVStoreConnector

__all__ = ["KVStoreConnector"]

# MultiConnector finds the class behind a child's metrics by its name alone.
KVConnectorFactory.register_connector("KVStoreConnector", __name__, "KVStoreConnector")
