"""The client of a kvstore node or cluster."""

from kvstore.attention import Attention, BlockShape
from kvstore_client.async_client import AsyncClient
from kvstore_client.buffers.paged import Paged
from kvstore_client.buffers.shared import shared_buffer
from kvstore_client.client import Client
from kvstore_client.node.dialer import Tls
from kvstore_client.routing.keeping import Keep, KeepError

__all__ = [
    "AsyncClient",
    "Attention",
    "BlockShape",
    "Client",
    "Keep",
    "KeepError",
    "Paged",
    "Tls",
    "shared_buffer",
]
