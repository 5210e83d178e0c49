"""What several adapters need: their settings, and transfers too long for one deadline."""

import inspect
import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from kvstore import Keys
from kvstore.arrays import Mask, batches
from kvstore_client import Client

log = logging.getLogger(__name__)

# Each call to the store has the whole timeout. So a long prompt may take long, but a store that
# cannot move this much in that time is given up on.
CALL_BYTES = 256 << 20

_CLIENT_OPTIONS = tuple(inspect.signature(Client).parameters)


def connect(settings: Mapping[str, Any], own: Iterable[str]) -> Client:
    """Each setting is one of the adapter's `own`, or an option of `Client`."""
    if "token" in settings:
        log.warning("an engine shows its settings, so give kvstore's token in KVSTORE_TOKEN_FILE")
    known = [*own, *_CLIENT_OPTIONS]
    if unknown := sorted(settings.keys() - known):
        raise ValueError(f"kvstore has no setting {unknown[0]!r}; it has {', '.join(known)}")
    options = {name: settings[name] for name in _CLIENT_OPTIONS if name in settings}
    return Client(**options).forgiving()


def in_calls(move: Callable[[Keys, Any], Mask], keys: Keys, blocks: Any, sizes: Any) -> Mask:
    """Runs a client's `put` or `get_into` over all the blocks, until a call falls short."""
    moved = np.zeros(len(keys), bool)
    for run in batches(np.broadcast_to(sizes, len(keys)), CALL_BYTES):
        moved[run] = move(keys[run], blocks[run])
        if not moved[run].all():
            break
    return moved
