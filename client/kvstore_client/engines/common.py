"""What several adapters need: settings, a log, a description of their cache, and long transfers."""

import enum
import inspect
import json
import logging
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from kvstore import Keys, Namespace, caches
from kvstore.arrays import Mask, batches
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client import Client
from kvstore_client.engines.identity import digest

log = logging.getLogger(__name__)

# Each call to the store has the whole timeout. So a long prompt may take long, but a store that
# cannot move this much in that time is given up on.
CALL_BYTES = 256 << 20

_CLIENT_OPTIONS = tuple(inspect.signature(Client).parameters)

_SECRET_NAME = re.compile(r"(^|[\W_])(token|secret|password|api_key|salt|prompt)$", re.IGNORECASE)
_LONG_HASH = re.compile("[0-9a-f]{32,}")
_MAX_TEXT = 96  # characters
_REST, _REST_BYTES = "further fields", 64


def connect(settings: Mapping[str, Any], own: Iterable[str]) -> Client:
    """Each setting is one of the adapter's `own`, or an option of `Client`."""
    if "token" in settings:
        log.warning("an engine shows its settings, so give kvstore's token in KVSTORE_TOKEN_FILE")
    refuse_unknown(settings, [*own, *_CLIENT_OPTIONS])
    options = {name: settings[name] for name in _CLIENT_OPTIONS if name in settings}
    return Client(**options).forgiving()


def describe_cache(
    client: Client, space: Namespace, fields: Mapping[str, Any], *, quiet: bool = False
) -> int:
    """Says which cache this engine uses, so that `kvstore status` can show why others differ.

    It logs one line, unless `quiet` or this process has logged that cache. It has `client` keep the
    nodes told in the background, and count its later puts for this cache. It never waits for the
    store, and never raises. Call it before the first put, and again if the engine's keys change.

    `space` identifies the cache: engines that load each other's blocks must give the same `model`,
    `dtype`, `block_tokens`, `revision`, `layout`, `codec` and `tp_size`, and others must not. Its
    `tp_rank`, `part`, `lora` and `salt` are ignored. Keep ranks, stages and head groups out of its
    `layout`. It need not be the very namespace that makes the keys, but its `model` must be theirs.

    `fields` are the settings behind that identity, by the names that an operator knows, such as
    {"engine": "vllm 0.36.0", "block_size": 16}. Give only what is in the keys: a width that does
    not stop sharing is no field. `weights`, `dtype` and `codec` come from `space` by default.
    A value of None is left out. Dicts, URLs and texts of over 96 characters are shown as hashes,
    and so are the fields that do not fit in 4 KiB, together. Give no secret, salt or prompt.

    Every client that puts must know the cache. Where each rank knows the identity, each calls this,
    with `quiet` in all but one. Where only a scheduler does, it sends its workers the number that
    this returns, and they set `client.cache_tag` to it. A client serves one cache at a time; for
    several, describe each to a `client.forgiving()` of its own.
    """
    try:
        identity = space.dtype, space.block_tokens, space.revision, space.layout, space.tp_size
        cache = pb.CacheDescription(
            model=space.named([""]).model, id=_short_hash((space.model, space.codec, *identity))
        )
        own = {"weights": space.revision or None, "dtype": space.dtype, "codec": space.codec}
        _add_fields(cache, {**own, **fields})
        if not quiet:
            _log_once(cache.id, cache.model, json.dumps(dict(cache.fields), sort_keys=True))
        client._describe(cache)
    except Exception as error:  # noqa: BLE001 (an engine's settings may be any objects)
        log.warning("kvstore: `kvstore status` will not describe this engine's cache: %r", error)
        client.cache_tag = 0
    return client.cache_tag


def for_log(fields: Mapping[str, Any]) -> str:
    """Settings as `describe_cache` logs them, without what may be secret."""
    _add_fields(cache := pb.CacheDescription(), fields)
    return json.dumps(dict(cache.fields), sort_keys=True)


@lru_cache(caches.MAX_DESCRIPTIONS)
def _log_once(cache_id: str, model: str, fields: str) -> None:
    log.info("kvstore: cache %s of %r: %s", cache_id, model, fields)


def _add_fields(cache: pb.CacheDescription, fields: Mapping[str, Any]) -> None:
    """As texts within the contract's limit, without what may be secret."""
    rest = {}
    for name, value in fields.items():
        if value is not None and not _SECRET_NAME.search(name):
            cache.fields[name] = _text(value)
            if cache.ByteSize() > caches.MAX_DESCRIPTION_BYTES - _REST_BYTES:
                rest[name] = cache.fields.pop(name)
    if rest:
        cache.fields[_REST] = _short_hash(rest)


def _text(value: Any) -> str:
    if isinstance(value, enum.Enum):
        return _text(value.name)
    if isinstance(value, list | tuple):
        text = f"[{', '.join(map(_text, value))}]"
    elif isinstance(value, str | int | float | None) or type(value).__name__ == "dtype":
        text = _LONG_HASH.sub(lambda found: found[0][: caches.ID_DIGITS], str(value))
    else:  # a dict or an object may hold anything
        return _short_hash(value)
    plain = len(text) <= _MAX_TEXT and text.isprintable()
    return text if plain and "://" not in text else _short_hash(value)  # a URL may have a password


def _short_hash(value: Any) -> str:
    return digest(value)[: caches.ID_DIGITS]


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
