"""What several adapters need: their settings, and transfers too long for one deadline."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from kvstore import Keys
from kvstore.arrays import Array, batches
from kvstore_client import Client

# Each call to the store has the whole timeout. So a long prompt may take long, but a store that
# cannot move this much in that time is given up on.
CALL_BYTES = 256 << 20

CLIENT_OPTIONS = tuple(inspect.signature(Client).parameters)


def required_text(settings: Mapping[str, Any], meanings: Mapping[str, str]) -> dict[str, str]:
    """The settings that stand in for what an engine does not tell its adapter."""
    for name, meaning in meanings.items():
        if not isinstance(settings.get(name), str) or not settings[name]:
            raise ValueError(f"kvstore needs the text setting {name!r}: {meaning}")
    return {name: settings[name] for name in meanings}


def connect(settings: Mapping[str, Any]) -> Client:
    return Client(**{name: settings[name] for name in CLIENT_OPTIONS if name in settings})


def in_calls(move: Callable[[Keys, Any], Array], keys: Keys, blocks: Any, sizes: Any) -> Array:
    """Runs a client's `put` or `get_into` over all the blocks, until a call falls short."""
    moved = np.zeros(len(keys), bool)
    for run in batches(np.broadcast_to(sizes, len(keys)), CALL_BYTES):
        moved[run] = move(keys[run], blocks[run])
        if not moved[run].all():
            break
    return moved
