"""The client of a kvstore node."""

from kvstore_client.async_client import AsyncClient
from kvstore_client.client import Client

__all__ = ["AsyncClient", "Client"]
