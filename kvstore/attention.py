"""Attention over a part of the keys, and how parts merge.

For each query, a part has the softmax-weighted mean of its values, and the logarithm of the sum of
its exponentials. The sums say how much each part weighs, so parts merge exactly, in any order.
"""

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from kvstore.errors import ProtocolError
from kvstore.v1 import kvstore_pb2 as pb

Floats = NDArray[np.float32]

FLOAT = np.dtype("<f4")
ITEM_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}

# A call's queries, and its reply, each fit in a frame beside 16,384 keys.
MAX_QUERIES = 4096  # of all heads together
MAX_QUERY_NUMBERS = 128 << 10
# A scan can stop only between two blocks, so these bound its steps and its memory.
MAX_BLOCK_TOKENS = 1024
MAX_BLOCK_BYTES = 16 << 20


@dataclass(frozen=True)
class BlockShape:
    """A block is one layer's array of [2, kv_heads, block_tokens, head_dim]: keys, then values."""

    dtype: str
    kv_heads: int
    block_tokens: int
    head_dim: int

    def __post_init__(self) -> None:
        if self.dtype not in ITEM_BYTES:
            raise ValueError(
                f"attention reads only {', '.join(ITEM_BYTES)}, not {self.dtype!r:.40}"
            )
        for name in "kv_heads", "block_tokens", "head_dim":
            if operator.index(size := getattr(self, name)) < 1:
                raise ValueError(f"{name} must be 1 or more, not {size}")
        if self.block_tokens > MAX_BLOCK_TOKENS or self.block_bytes > MAX_BLOCK_BYTES:
            raise ValueError(
                f"a block of {self.block_tokens} tokens and {self.block_bytes} bytes is past the "
                f"limit for attention, {MAX_BLOCK_TOKENS} tokens and {MAX_BLOCK_BYTES} bytes"
            )

    @property
    def numbers(self) -> int:
        return 2 * int(self.kv_heads) * int(self.block_tokens) * int(self.head_dim)

    @property
    def block_bytes(self) -> int:
        return self.numbers * ITEM_BYTES[self.dtype]

    @property
    def most_queries(self) -> int:
        """In one call, of all heads together."""
        return min(MAX_QUERIES, MAX_QUERY_NUMBERS // self.head_dim)

    def grouped(self, queries: Floats) -> Floats:
        """Checks a call's queries, and arranges them as [kv_heads, queries, head_dim]."""
        if not queries.size or queries.size % (self.kv_heads * self.head_dim):
            raise ValueError(
                f"each of {self.kv_heads} KV heads needs the same count of queries, 1 or more, "
                f"of {self.head_dim} numbers each; there are {queries.size} numbers"
            )
        if (count := queries.size // self.head_dim) > self.most_queries:
            raise ValueError(
                f"{count} queries of {self.head_dim} numbers are past the limit of "
                f"{self.most_queries} in one call"
            )
        if not np.isfinite(queries).all():
            raise ValueError("the scaled queries must be finite")
        return queries.reshape(self.kv_heads, -1, self.head_dim)


class Attention(NamedTuple):
    output: Floats  # the shape of the queries
    log_sum_exp: Floats  # one for each query; -inf over no keys

    @classmethod
    def over_nothing(cls, queries: Floats) -> Self:
        return cls(np.zeros_like(queries), np.full(queries.shape[:-1], -np.inf, FLOAT))

    @classmethod
    def merge(cls, parts: Iterable["Attention"]) -> "Attention":
        """The attention of the same queries over all these parts' keys."""
        whole, *others = parts
        with np.errstate(all="ignore"):  # stored numbers may be anything
            for part in others:
                both = np.logaddexp(whole.log_sum_exp, part.log_sum_exp)
                lead = np.where(both == -np.inf, 0, part.log_sum_exp - whole.log_sum_exp)[..., None]
                output = whole.output / (1 + np.exp(lead)) + part.output / (1 + np.exp(-lead))
                whole = cls(output, both)
        return whole

    @classmethod
    def from_reply(cls, reply: pb.AttendReply, queries: Floats) -> Self:
        sizes = len(reply.output), len(reply.log_sum_exp)
        if sizes != (queries.nbytes, queries[..., 0].nbytes):
            raise ProtocolError("the attention in the reply does not fit the queries")
        output, sums = np.frombuffer(reply.output, FLOAT), np.frombuffer(reply.log_sum_exp, FLOAT)
        return cls(output.reshape(queries.shape), sums.reshape(queries.shape[:-1]))

    def to_reply(self) -> pb.AttendReply:
        return pb.AttendReply(output=self.output.tobytes(), log_sum_exp=self.log_sum_exp.tobytes())
