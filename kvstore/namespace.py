"""Key derivation. docs/protocol.md specifies it for other languages, with test vectors."""

import operator
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, fields
from functools import cached_property
from hashlib import sha256
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvstore.keys import DIGEST, KEY_BYTES, LINEAGE, Keys, fingerprints, own_routes
from kvstore.names import SEEN, is_name, tag

Text = str | bytes | None
Depths = NDArray[np.integer[Any]]  # how many blocks of its prompt come before each

# This many consecutive blocks of a chain share a route, so a lost node breaks few prefixes.
ROUTE_RUN = 32

# The first byte of each hashed message, so that no kind can pass for another.
_NAMESPACE, _BLOCK, _NAME = b"\0", b"\1", b"\2"


def check_codec(codec: object) -> None:
    if codec not in (None, "lossless"):
        raise ValueError(f"codec must be 'lossless' or else left out, not {codec!r}")


def route_depth(depth: Depths) -> Depths:
    """The depth of the block whose key gives this one its route: 0, 1, 32, 64 and so on.

    The first block has a route of its own. Most prompts share that block, so if the next 31 took
    its route, one node would get the start of every prompt.
    """
    start: Depths = np.maximum(depth - depth % ROUTE_RUN, depth > 0)
    return start


def places_in_runs(keys: Keys) -> Depths:
    """How many blocks of its run come before each. A named key is a run by itself."""
    depth, route = keys.lineage["depth"], keys.lineage["route"]
    return np.where(route == own_routes(keys.digests), 0, depth - route_depth(depth))


@dataclass(frozen=True)
class Namespace:
    """All that changes a block's bytes besides its tokens."""

    model: str
    dtype: str
    block_tokens: int
    _: KW_ONLY
    revision: Text = ""
    layout: Text = ""
    tp_size: int = 1
    tp_rank: int = 0
    part: Text | int = ""
    lora: Text = ""
    salt: Text = ""
    codec: str | None = None

    def __post_init__(self) -> None:
        if not self.model or not self.dtype:
            raise ValueError("a namespace needs a model and a dtype")
        if operator.index(self.block_tokens) < 1:
            raise ValueError(f"block_tokens must be 1 or more, not {self.block_tokens}")
        if not 0 <= operator.index(self.tp_rank) < operator.index(self.tp_size):
            raise ValueError(f"tp_rank {self.tp_rank} is outside tp_size {self.tp_size}")
        check_codec(self.codec)
        _ = self._root  # so that a field of the wrong type is refused here

    def keys(self, token_ids: Any, extras: Mapping[int, bytes] | None = None) -> Keys:
        """One key for each full block. An extra is mixed into its block and all after it."""
        tokens = _token_array(token_ids)
        count = len(tokens) // self.block_tokens
        step = self.block_tokens * tokens.itemsize
        raw = tokens.tobytes()
        blocks = [raw[start : start + step] for start in range(0, count * step, step)]
        for block, extra in (extras or {}).items():
            if operator.index(block) < 0:
                raise ValueError(f"extras has the negative block index {block}")
            if block < count:
                blocks[block] += _with_length(_encode(extra))

        key = self._root
        keys = self._pack([key := sha256(_BLOCK + key + b).digest()[:KEY_BYTES] for b in blocks])
        depth = np.arange(count)
        keys.lineage["parent"][1:] = fingerprints(keys.digests[:-1])
        keys.lineage["depth"] = depth
        keys.lineage["route"] = keys.lineage["route"][route_depth(depth)]
        return keys

    def named(self, names: Iterable[str | bytes]) -> Keys:
        """One key for each name, for engines that hash blocks themselves."""
        if isinstance(names, str | bytes):
            raise TypeError("named() takes a sequence of names; put a single one in a list")
        prefix = _NAME + self._root
        return self._pack([sha256(prefix + _name(name)).digest()[:KEY_BYTES] for name in names])

    @cached_property
    def _root(self) -> bytes:
        message = b"".join(
            _with_length(field.name.encode()) + _with_length(_encode(getattr(self, field.name)))
            for field in fields(self)
            if field.name != "codec" or self.codec
        )
        return sha256(_NAMESPACE + message).digest()[:KEY_BYTES]

    def _pack(self, keys: list[bytes]) -> Keys:
        digests = np.frombuffer(b"".join(keys), DIGEST)
        lineage = np.zeros(len(keys), LINEAGE)
        lineage["route"] = own_routes(digests)
        lineage["model"] = (
            SEEN.learn(self.model) if is_name(self.model) else tag(_encode(self.model))
        )
        lineage["salt"] = tag(_encode(self.salt))
        return Keys(digests, lineage, codec=self.codec)


def _token_array(token_ids: Any) -> NDArray[np.int64]:
    tokens = np.asarray(token_ids)
    if tokens.ndim != 1:
        raise ValueError(f"token_ids must be one sequence of integers, not of shape {tokens.shape}")
    if len(tokens) and (tokens.dtype.kind not in "iu" or int(tokens.max()) >= 1 << 63):
        raise TypeError(f"token_ids must be integers that fit in int64, not {tokens.dtype}")
    return tokens.astype("<i8", copy=False)


def _name(name: str | bytes) -> bytes:
    if isinstance(name, str):
        return name.encode()
    if isinstance(name, bytes | bytearray | memoryview):
        return bytes(name)
    # str() of just anything could hold an address, and differ between processes.
    raise TypeError(f"expected str or bytes, not {type(name).__name__}")


def _encode(value: Text | int) -> bytes:
    if value is None:
        return b""
    return b"%d" % value if isinstance(value, int | np.integer) else _name(value)


def _with_length(data: bytes) -> bytes:
    return len(data).to_bytes(4, "little") + data
