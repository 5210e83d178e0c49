"""What the node and its clients share: keys, the wire contract and errors."""

from kvstore.errors import AccessError, ProtocolError
from kvstore.keys import Keys
from kvstore.namespace import Namespace

__all__ = ["AccessError", "Keys", "Namespace", "ProtocolError"]
