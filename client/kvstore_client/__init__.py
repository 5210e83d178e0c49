"""The client of a kvstore node or cluster."""

from kvstore_client.async_client import AsyncClient
from kvstore_client.client import Client

__all__ = ["AsyncClient", "Client"]
