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

__all__ = [
    "BYTES_PER_BLOCK",
    "OFFSET_BITS",
    "Index",
    "Locations",
    "Ranks",
    "RecordNumbers",
    "Rows",
    "Slots",
    "Tags",
    "sparse_column",
]
