"""What several adapters need: settings, a log, and transfers too long for one deadline."""

import inspect
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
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
    refuse_unknown(settings, [*own, *_CLIENT_OPTIONS])
    options = {name: settings[name] for name in _CLIENT_OPTIONS if name in settings}
    return Client(**options).forgiving()


def unlinked(keys: Keys) -> Keys:
    """Marks named keys as following some block that they do not name.

    Any of them may have been computed on another writer's, so `kvstore clear --writer` takes them.
    """
    keys.lineage["depth"] = 1
    return keys


def refuse_unknown(given: Iterable[str], known: Sequence[str]) -> None:
    if unknown := sorted(set(given).difference(known)):
        raise ValueError(f"kvstore has no setting {unknown[0]!r}; it has {', '.join(known)}")


def flag(settings: Mapping[str, Any], name: str) -> bool:
    if not isinstance(value := settings.get(name, False), bool):
        raise ValueError(f"kvstore's {name!r} must be true or false, not {value!r}")
    return value


def log_through(engine_log: logging.Logger) -> None:
    """Gives this process's lines from the client the engine's own format, stream and level."""
    client_log = logging.getLogger("kvstore_client")
    others = [handler for handler in client_log.handlers if not isinstance(handler, _Forwarder)]
    client_log.handlers, client_log.propagate = [*others, _Forwarder(engine_log)], False
    client_log.setLevel(client_log.level or engine_log.getEffectiveLevel())


class _Forwarder(logging.Handler):
    def __init__(self, target: logging.Logger) -> None:
        super().__init__()
        self._target = target

    def emit(self, record: logging.LogRecord) -> None:
        self._target.handle(record)


def in_calls(move: Callable[[Keys, Any], Mask], keys: Keys, blocks: Any, sizes: Any) -> Mask:
    """Runs a client's `put` or `get_into` over all the blocks, until a call falls short."""
    moved = np.zeros(len(keys), bool)
    for run in batches(np.broadcast_to(sizes, len(keys)), CALL_BYTES):
        moved[run] = move(keys[run], blocks[run])
        if not moved[run].all():
            break
    return moved
