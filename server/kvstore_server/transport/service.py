"""What the lanes need of a tenant: an `Api` and its `Store`, or a `Relay` that is both."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Protocol, Self

from kvstore.protocol import POSITION, Method
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.views import Views
from kvstore_server.admission.control import Caller
from kvstore_server.ram.obstruction import Held
from kvstore_server.store import ArenaFile, GetPart, Loan, Put, Receiver


class Get(Protocol):
    """See `store/read.py`."""

    @property
    def wrong_sizes(self) -> int: ...

    @property
    def cut(self) -> int: ...

    @property
    def bytes(self) -> int: ...

    def __enter__(self) -> Self: ...

    def __exit__(self, *_: object) -> None: ...

    async def next_part(self) -> GetPart: ...

    def views(self, part: GetPart) -> Views: ...

    def lend(self, part: GetPart) -> Loan | None: ...

    def ram_extents(self) -> Held: ...


class Calls(Protocol):
    node: pb.HelloReply
    instant: dict[Method, Callable[[Any], Any]]
    awaited: dict[Method, Callable[[Any, Caller], Awaitable[Any]]]

    def hello(self, request: pb.HelloRequest) -> pb.HelloReply: ...

    def get(self, request: pb.GetRequest, caller: Caller, *, verify: bool = False) -> Get: ...

    def parse_put(self, request: pb.PutRequest, *, verify: bool = False) -> Put: ...

    async def put(self, put: Put, receive: Receiver, caller: Caller) -> pb.PutReply: ...

    async def put_small(
        self, request: pb.PutRequest, read: Callable[[int], Awaitable[bytes]], caller: Caller, /
    ) -> pb.PutReply | None: ...


class Blocks(Protocol):
    @property
    def arena_file(self) -> ArenaFile | None: ...

    @property
    def starved(self) -> bool: ...

    def retire(self, file: ArenaFile) -> None: ...

    def obstructors(self, stalled: Sequence[Held]) -> set[int]: ...

    def caller(self, client_id: bytes, host: str | None) -> Caller: ...

    def unpin_all(self, client: bytes) -> None: ...

    def drive_states(self) -> list[tuple[str, int]]: ...

    def tick(self) -> None: ...


def describe(get: Get, part: GetPart) -> pb.GetReply:
    """The reply that opens a part."""
    return pb.GetReply(
        positions=part.positions.astype(POSITION).tobytes(),
        sizes=part.sizes.tobytes(),
        checksums=part.checksums.tobytes(),
        last=part.last,
        wrong_sizes=get.wrong_sizes,
        cut=get.cut,
    )
