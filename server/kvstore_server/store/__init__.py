"""The Store: one tenant's blocks, and the rules of every call on them."""

from kvstore_server.blocks.loans import Loan
from kvstore_server.ram.arena_file import ArenaFile
from kvstore_server.store.group import SmallPut
from kvstore_server.store.read import AnyGet as Get
from kvstore_server.store.read import GetPart
from kvstore_server.store.store import Store
from kvstore_server.store.write import Put, PutResult, Receiver, when_sent

__all__ = [
    "ArenaFile",
    "Get",
    "GetPart",
    "Loan",
    "Put",
    "PutResult",
    "Receiver",
    "SmallPut",
    "Store",
    "when_sent",
]
