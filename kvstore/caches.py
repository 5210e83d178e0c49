"""A *cache* is the blocks of one model that engines can load from each other.

An engine describes its cache with an id and a few readable fields. Each block that it stores has
a *cache tag*, which is made from that id. The tag 0 stands for no cache in particular.
"""

from collections.abc import Iterable

from kvstore.names import is_name, tag_of
from kvstore.v1 import kvstore_pb2 as pb

MAX_CACHE_TAG = 0xFFFF  # a block's record on flash has room for no more
ID_DIGITS = 12
ID_PATTERN = f"^[0-9a-f]{{{ID_DIGITS}}}$"
# With these limits, a tenant's descriptions take half of a frame at most.
MAX_DESCRIPTIONS = 128
MAX_DESCRIPTION_BYTES = 4096
MAX_UNDESCRIBED = 256  # that a node's stats list besides
RENEW_S = 30.0  # how often a client repeats its descriptions


def cache_tag(cache_id: str) -> int:
    return int(cache_id, 16) % MAX_CACHE_TAG + 1


def merged(parts: Iterable[pb.CacheStats]) -> list[pb.CacheStats]:
    """Adds up the figures that several shards or nodes have for each cache."""
    caches: dict[tuple[int, int], pb.CacheStats] = {}
    for part in parts:
        whole = caches.setdefault((tag_of(part.model), part.tag), pb.CacheStats(tag=part.tag))
        if not is_name(whole.model):  # one node may know a name that another does not
            whole.model = part.model
        whole.blocks += part.blocks
        whole.held_bytes += part.held_bytes
        whole.hits += part.hits
        for description in part.descriptions:
            if known := [each for each in whole.descriptions if each.id == description.id]:
                known[0].in_use |= description.in_use
            else:
                whole.descriptions.append(description)
    return list(caches.values())
