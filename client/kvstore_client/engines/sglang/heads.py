"""Which of the model's KV heads a rank's pool holds, and where each lies in a page.

A page is stored as one block for each head, in all layers. Those blocks are the same at any
tensor-parallel width. For a model with four KV heads:

    head         0          1          2          3
    width 1   | rank 0                                    |
    width 2   | rank 0              | rank 1              |
    width 8   | 0 and 1  | 2 and 3  | 4 and 5  | 6 and 7  |
"""

from typing import Any, NamedTuple

from sglang.srt import runtime_context as context
from sglang.srt.mem_cache.device_pool_info import KVBufferLayout
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.pool_host.mha import AsymmetricMHATokenToKVPoolHost, MHATokenToKVPoolHost

from kvstore_client import Paged

# Not their subclasses, which keep scales beside the keys and values.
_PLAIN_POOLS = (MHATokenToKVPoolHost, AsymmetricMHATokenToKVPoolHost)
# A host page is a copy of the GPU's, whose other layouts reorder it without changing its shape.
_PLAIN_DEVICE_LAYOUTS = (KVBufferLayout.NHD, KVBufferLayout.PAGED_NHD)
# The axes of a pool's keys or values, outermost first: Page, Token, Layer, Head and Channel.
_AXES = {
    "layer_first": "LPTHC",
    "page_first": "PTLHC",
    "page_first_direct": "PLTHC",
    "page_head": "PHTLC",
}


class Heads(NamedTuple):
    held: range
    total: int


def of_rank(name: str, pool: Any, rank: int, width: int) -> Heads | None:
    """None if this pool's pages cannot be cut by head."""
    plain = (
        type(pool) in _PLAIN_POOLS
        and pool.layout in _AXES
        and not pool.storage_format_tag
        and all(info.buffers.layout in _PLAIN_DEVICE_LAYOUTS for info in pool._buffer_infos)
    )
    if not plain:
        return None
    count, replicas = pool.head_num, _replicas(name, pool, width)
    first = rank // replicas * count
    return Heads(range(first, first + count), count * width // replicas)


def paged(pool: Any) -> Paged:
    """Its block `page * pool.head_num + head` is that head's keys in that page, then its values."""
    axes = _AXES[pool.layout]
    sizes = {"P": pool.page_num, "T": pool.page_size, "L": pool.layer_num, "H": pool.head_num}
    shape, places = [sizes.get(axis, -1) for axis in axes], (axes.index("P"), axes.index("H"))
    halves = [half.view(shape).movedim(places, (0, 1)) for half in (pool.k_buffer, pool.v_buffer)]
    return Paged(halves, range(pool.page_num * pool.head_num), page_axes=2)


def _replicas(name: str, pool: Any, width: int) -> int:
    """How many neighbouring ranks hold the same head.

    In doubt it is 1. That is safe: the model then seems to have more heads than at any narrower
    width, and so has other keys. A draft model is such a case, as it may have more heads.
    """
    has_draft = pool.layer_num != pool.target_layer_num
    if width == 1 or pool.head_num > 1 or has_draft or name not in (PoolName.KV, PoolName.SWA):
        return 1
    model = context.process_model_config()
    total: int = (model.get_num_kv_heads if name == PoolName.KV else model.get_swa_num_kv_heads)(1)
    return 1 if width % total else width // total
