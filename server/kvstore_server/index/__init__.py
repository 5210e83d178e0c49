"""What a node knows of each block, and how it finds a block by its key."""

from kvstore_server.index.columns import BYTES_PER_BLOCK, NOWHERE, Index

__all__ = ["BYTES_PER_BLOCK", "NOWHERE", "Index"]
