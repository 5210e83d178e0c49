"""Attention over blocks on several nodes and shards.

Each block is given to one of its holders, and each holder answers for all of its blocks or for
none. So whatever is merged covers every block exactly once.
"""

from typing import Any, NamedTuple

import numpy as np

from kvstore import Keys, protocol
from kvstore.arrays import Mask
from kvstore.attention import FLOAT, Attention, BlockShape, Floats
from kvstore.protocol import MASK, unpack
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.deadline import Deadline
from kvstore_client.node.queries import Query, parts_of
from kvstore_client.node.remote import timeout_ms
from kvstore_client.routing.jobs import ask_all
from kvstore_client.routing.probed import ProbedNode
from kvstore_client.routing.router import Router


class _Answer(NamedTuple):
    attention: Attention | None = None
    missing: Mask | None = None
    late: bool = False
    refusal: str = ""


class Attending:
    """One call."""

    def __init__(
        self,
        router: Router,
        queries: Any,
        shape: BlockShape,
        scale: float | None,
        deadline: Deadline,
    ) -> None:
        if not isinstance(shape, BlockShape):
            raise TypeError(f"shape must be a BlockShape, not {type(shape).__name__}")
        given = np.asarray(queries)
        if given.dtype.kind != "f":
            raise TypeError(f"queries must be floating-point numbers, not {given.dtype}")
        if given.ndim != 3 or len(given) % shape.kv_heads or given.shape[2] != shape.head_dim:
            raise ValueError(
                f"queries must be [heads, tokens, {shape.head_dim}], with a multiple of "
                f"{shape.kv_heads} heads, not {list(given.shape)}"
            )
        with np.errstate(all="ignore"):  # `grouped` refuses what is not finite
            factor = shape.head_dim**-0.5 if scale is None else float(scale)
            self._queries: Floats = shape.grouped(np.multiply(given, factor, dtype=FLOAT))
        self._router, self._shape, self._deadline = router, shape, deadline
        self._given_shape = given.shape

    def over(self, keys: Keys) -> Attention | None:
        if keys.codec:
            raise ValueError("a node cannot attend to compressed blocks; use keys without a codec")
        parts: list[Attention] = []
        for some in parts_of(keys):
            if (found := self._parts(keys[some])) is None:
                return None
            parts += found
        output, sums = Attention.merge(parts or [Attention.over_nothing(self._queries)])
        return Attention(output.reshape(self._given_shape), sums.reshape(self._given_shape[:2]))

    def _parts(self, keys: Keys) -> list[Attention] | None:
        if node := self._router.membership.topology(self._deadline).only:
            attention = self._ask({node: keys})[node].attention
            return [attention] if attention else None
        lookup, parts = self._router.look_up(keys, self._deadline), []
        todo = np.ones(len(keys), bool)
        while todo.any():
            if not lookup.wait()[todo].all() or self._deadline.remaining_s <= 0:
                return None
            shares = dict(lookup.cells_by_node(lookup.cells_to_read(todo.nonzero()[0])))
            asked = {node: keys[cells // lookup.width] for node, cells in shares.items()}
            for node, (attention, missing, *_) in self._ask(asked).items():
                cells = shares[node]
                if attention:
                    parts.append(attention)
                    todo[cells // lookup.width] = False
                else:  # the next round turns to other copies
                    lookup.held.put(cells if missing is None else cells[missing], False)
        return parts

    def _ask(self, asked: dict[ProbedNode, Keys]) -> dict[ProbedNode, _Answer]:
        """An answer for each node, which is empty if it gave none."""
        answers = ask_all({node: self._query(keys) for node, keys in asked.items()}, self._deadline)
        for node, answer in answers.items():
            if answer.refusal:
                raise ValueError(f"{node.address} cannot attend: {answer.refusal!r}")
            if answer.late:
                count = len(asked[node])
                node.note("cut", f"attention over {count} blocks would have been late", count)
        return {node: answers.get(node, _Answer()) for node in asked}

    def _query(self, keys: Keys) -> Query[_Answer]:
        def parse(replies: list[pb.AttendReply]) -> _Answer:
            (reply,) = replies
            if reply.output:
                return _Answer(Attention.from_reply(reply, self._queries))
            missing = unpack("missing", reply.missing or bytes(len(keys)), MASK, len(keys))
            return _Answer(None, missing if missing.any() else None, reply.late, reply.refusal)

        request = pb.AttendRequest(
            keys=bytes(keys),
            queries=self._queries.tobytes(),
            timeout_ms=timeout_ms(self._deadline),
            model=keys.model,
            **vars(self._shape),
        )
        return Query(protocol.ATTEND, [request], parse)
