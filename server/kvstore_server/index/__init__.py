"""What a node knows of each block, and how it finds a block by its key."""

from kvstore_server.index.arrays import (
    OFFSET_BITS,
    Locations,
    Ranks,
    RecordNumbers,
    Rows,
    Slots,
    Tags,
    sparse_column,
)
from kvstore_server.index.columns import BYTES_PER_BLOCK, Index
from kvstore_server.index.sources import CacheTotals

__all__ = [
    "BYTES_PER_BLOCK",
    "OFFSET_BITS",
    "CacheTotals",
    "Index",
    "Locations",
    "Ranks",
    "RecordNumbers",
    "Rows",
    "Slots",
    "Tags",
    "sparse_column",
]
