"""A HiCache storage back end for SGLang. See docs/sglang.md."""

from kvstore_client.engines.sglang.storage import KVStoreStorage

__all__ = ["KVStoreStorage"]
