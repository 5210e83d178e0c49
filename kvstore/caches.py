"""A *cache* is the blocks of one model that engines can load from each other.

An engine describes its cache with an id and a few readable fields. Each block that it stores has
a *cache tag*, which is made from that id. The tag 0 stands for no cache in particular.
"""

MAX_CACHE_TAG = 0xFFFF  # a block's record on flash has room for no more
ID_DIGITS = 12
MAX_FIELDS = 64
MAX_FIELD_NAME = 64  # characters, as is the next
MAX_FIELD_VALUE = 96


def cache_tag(cache_id: str) -> int:
    return int(cache_id, 16) % MAX_CACHE_TAG + 1
