"""Block keys, with the lineage that travels beside them.

A key is a 16-byte *digest*. Its *lineage* says where its block stands among the others: after which
block, how deep in the prompt, on which route through a cluster, and for which model and salt.
"""

import struct
from collections.abc import Iterable, Iterator
from typing import Any, Self, overload

import numpy as np
from numpy.typing import NDArray

from kvstore.arrays import Digests, Fingerprints, Lineage, Mask, Positions
from kvstore.names import SEEN

KEY_BYTES = 16
MAX_MIXED_PROMPTS = 64
DIGEST: np.dtype[Any] = np.dtype(("<u8", 2))  # an array of these has a row of two for each key
LINEAGE = np.dtype(
    [
        ("parent", "<u8"),  # the fingerprint of the key before; 0 for none
        ("depth", "<u4"),  # how many blocks of its prompt come before it
        ("route", "<u4"),  # chooses its nodes; see placement.py
        ("model", "<u4"),  # a tag; see names.py
        ("salt", "<u4"),  # a tag
    ]
)

_FACTOR = 0x9E3779B97F4A7C15
_FOLD = np.uint64(_FACTOR)
_HALVES = struct.Struct("<QQ")


def fingerprints(digests: Digests) -> Fingerprints:
    """Each key folded into 64 bits. Fingerprints bind checksums to keys, and name parents."""
    folded: Fingerprints = digests[:, 1] * _FOLD + digests[:, 0]
    return folded


def own_routes(digests: Digests) -> NDArray[np.uint32]:
    """The route of each key, if it begins a run."""
    return digests[:, 0].astype("<u4")


def fold_one(key: bytes) -> tuple[int, int]:
    """One key's fingerprint and high half, without NumPy's cost for each call."""
    low, high = _HALVES.unpack(key)
    return (low + high * _FACTOR) % 2**64, high


def unfold(folded: Fingerprints, highs: NDArray[np.uint64]) -> Digests:
    """The keys that have these fingerprints and these high halves."""
    return np.stack((folded - highs * _FOLD, highs), axis=1)


def follows_another(parents: Fingerprints, depths: NDArray[np.integer[Any]]) -> Mask:
    """Which blocks come after another in a prompt. Some, such as a window's, name no parent."""
    following: Mask = (parents != 0) | (depths != 0)
    return following


def prompts_in(lineage: Lineage) -> list[slice]:
    """The runs of a put that belong to different prompts. Most puts are one run.

    A *mixed* put adds to several prompts, the deepest first, and starts none. So wherever the depth
    does not rise, another prompt begins. An engine's named keys that have no known place, and so
    have depth 1 and no parent, are one prompt.
    """
    depths, starts = lineage["depth"], []
    if len(depths) > 1 and (depths.item(0) > 1 or lineage["parent"].item(0)) and depths.all():
        starts = ((depths[1:] <= depths[:-1]).nonzero()[0] + 1).tolist()
    bounds = [0, *(starts if len(starts) < MAX_MIXED_PROMPTS else ()), len(depths)]
    return list(map(slice, bounds, bounds[1:]))


def is_mixed(lineage: Lineage) -> bool:
    return len(lineage) > 1 and len(prompts_in(lineage)) > 1


def first_of_each(digests: Digests) -> Positions:
    """The positions of the distinct keys, each where it first appears."""
    if len(digests) < 2 or np.diff(np.sort(fingerprints(digests))).all():
        return np.arange(len(digests))
    return np.sort(np.unique(digests, axis=0, return_index=True)[1])


class Keys:
    """Keys in prefix order. Get them from a `Namespace`.

    An integer index gives 16 bytes. A slice, an integer array or a mask gives `Keys`, in which
    each key keeps its lineage.
    """

    __slots__ = ("_model", "cache_tag", "codec", "digests", "lineage")

    def __init__(
        self, digests: Digests, lineage: Lineage, codec: str | None = None, cache_tag: int = 0
    ) -> None:
        self.digests = digests
        self.lineage = lineage
        self.codec = codec  # of their namespace
        self.cache_tag = cache_tag  # the client sets this for the length of a put; see caches.py
        self._model = ""  # cached, since a call reads it for the request and again for its metrics

    @classmethod
    def join(cls, parts: Iterable["Keys"]) -> Self:
        """One batch out of several, which may come from different namespaces with one codec."""
        parts = list(parts)
        if len(codecs := {part.codec for part in parts if len(part)}) > 1:
            raise ValueError("keys with a codec and keys without one need separate calls")
        return cls(
            np.concatenate([np.empty(0, DIGEST), *(part.digests for part in parts)]),
            np.concatenate([np.empty(0, LINEAGE), *(part.lineage for part in parts)]),
            codecs.pop() if codecs else None,
        )

    def without_codec(self) -> "Keys":
        """The same keys, for moving their blocks as they are stored."""
        return Keys(self.digests, self.lineage, cache_tag=self.cache_tag)

    def __add__(self, other: "Keys") -> Self:
        return self.join((self, other))

    @property
    def model(self) -> str:
        """The label of the first key's model."""
        if not self._model and len(self.lineage):
            self._model = SEEN.label(self.lineage["model"].item(0))
        return self._model

    def __len__(self) -> int:
        return len(self.digests)

    @overload
    def __getitem__(self, which: int | np.integer[Any]) -> bytes: ...
    @overload
    def __getitem__(self, which: slice | Positions | Mask | list[int]) -> "Keys": ...
    def __getitem__(self, which: Any) -> "bytes | Keys":
        if isinstance(which, slice):
            return Keys(self.digests[which], self.lineage[which], self.codec, self.cache_tag)
        if isinstance(which, int) or np.ndim(which) == 0:
            return bytes(self.digests[which].tobytes())
        if np.ndim(which) > 1:
            raise IndexError("an index array for Keys must have one dimension")
        which = np.asarray(which) if len(which) else np.empty(0, np.intp)
        if which.dtype.kind in "iu":  # `take` is ten times as quick for these dtypes
            digests, lineage = self.digests.take(which, axis=0), self.lineage.take(which)
        else:
            digests, lineage = self.digests[which], self.lineage[which]
        return Keys(digests, lineage, self.codec, self.cache_tag)

    def __iter__(self) -> Iterator[bytes]:
        yield from np.frombuffer(bytes(self), f"V{KEY_BYTES}").tolist()

    def __bytes__(self) -> bytes:
        return self.digests.tobytes()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Keys) and bytes(self) == bytes(other)

    def __repr__(self) -> str:
        return f"<{len(self)} Keys>"
