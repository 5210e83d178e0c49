"""One tenant's Stores in all the shards. To its `Participant` they are one set of `Holdings`."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from kvstore import protocol
from kvstore.arrays import Digests, Positions, Sizes
from kvstore.keys import own_routes
from kvstore.placement import shards_for
from kvstore.protocol import Method
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_server.admission.control import LOCAL, Caller
from kvstore_server.cluster.holdings import LedgerMark
from kvstore_server.erasure.modes import Modes
from kvstore_server.security.tenants import Share
from kvstore_server.sharding import merges
from kvstore_server.sharding.layout import Slice
from kvstore_server.sharding.process import ShardProcess
from kvstore_server.sharding.shard import Shard
from kvstore_server.transport.access import TurnedAwayError
from kvstore_server.waiting import Clock, Signal

T = TypeVar("T")

_RETRY_S = 0.5


class ShardAwayError(TurnedAwayError):
    def __init__(self) -> None:
        super().__init__("shard", "one of the node's shards is restarting; try again")


class ShardDrive:
    """A drive as its shard last reported it. The supervisor keeps the ledger there."""

    def __init__(self, folder: Path, size: int, thread: Executor) -> None:
        self.folder, self.size, self._thread = folder, size, thread
        self.fault, self.transitions = "", 0
        self._reported, self._changed = ("", 0), Signal()

    def note(self, state: tuple[str, int]) -> None:
        if state != self._reported:
            self._reported, self.fault = state, state[0]
            self.transitions += 1
            self._changed.notify()

    async def run_aside(self, function: Callable[..., Any], *arguments: object) -> Any:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)

    async def next_transition(self, seen: int) -> int:
        await self._changed.until(lambda: self.transitions != seen)
        return self.transitions


class Places(NamedTuple):
    """Where some keys' blocks are, or else would be put."""

    shards: NDArray[np.intp]
    sizes: Sizes  # 0 for a block that no shard has


class ShardStores:
    def __init__(
        self,
        tenant: str,
        share: Share,
        shards: Sequence[ShardProcess],
        slices: Sequence[Slice],
        threads: Sequence[Executor],
        clock: Clock,
        wall_clock: Clock,
    ) -> None:
        """`threads` has one for each of the node's drives."""
        self.tenant, self.shards, self._slices = tenant, shards, slices
        self.drives = [
            ShardDrive(*drive, thread)
            for drive, thread in zip(share.settings.drive, threads, strict=False)
        ]
        self.modes, self._clock = Modes(wall_clock), clock
        self.awaits_confirmation = False

    @property
    def serving(self) -> list[ShardProcess]:
        return [shard for shard in self.shards if shard.serving]

    @property
    def is_whole(self) -> bool:
        """False while a shard is away that may bring blocks back."""
        return not self.drives or all(shard.serving for shard in self.shards)

    @property
    def weights(self) -> list[int]:
        """Each shard's capacity, or 0 while it is away."""
        return [shard.serving * self.standing(shard).weight for shard in self.shards]

    def standing(self, shard: ShardProcess) -> pb.HelloReply:
        return shard.status[self.tenant].standing

    def note_status(self, shard: ShardProcess) -> None:
        """Call after each of a shard's reports, and when it goes."""
        states = shard.status[self.tenant].drives
        for number, state in zip(self._slices[shard.number].drives, states, strict=False):
            self.drives[number].note(state if shard.serving else (protocol.SHARD_AWAY, 0))

    async def agree_on_modes(self, shard: ShardProcess) -> None:
        """The shard may have later ones, from its drives."""
        if self.standing(shard).modes != self.modes.packed:
            settings = list(self.modes.settings.values())
            self.modes.merge(await shard.call(Shard.merge_modes, self.tenant, settings))

    # Asking the shards.

    async def ask(
        self, method: Method, requests: Mapping[ShardProcess, Any], caller: Caller = LOCAL
    ) -> dict[ShardProcess, Any]:
        """The replies of those that have not gone meanwhile."""
        return await replies_of(
            {
                shard: shard.call(Shard.answer, self.tenant, method.code, request, caller)
                for shard, request in requests.items()
            }
        )

    async def ask_serving(self, method: Method, request: Any) -> list[Any]:
        return list((await self.ask(method, dict.fromkeys(self.serving, request))).values())

    async def ask_all(self, method: Method, request: Any) -> list[Any]:
        """For a call that would not be true if it left out a shard."""
        return await self._call_all(Shard.answer, method.code, request, LOCAL)

    async def find(self, digests: Digests, owners: NDArray[np.intp] | None = None) -> Places:
        """A block may be on any shard, since the drives may have been grouped in another way."""
        shards = self.owners(digests) if owners is None else owners
        sizes = np.zeros(len(digests), protocol.SIZE)
        calls = {shard: shard.call(Shard.sizes, self.tenant, digests) for shard in self.serving}
        for shard, its in (await replies_of(calls)).items():
            held = its > 0
            shards[held], sizes[held] = shard.number, its[held]
        return Places(shards, sizes)

    def owners(self, digests: Digests) -> NDArray[np.intp]:
        """By the keys alone, which are all that a match has."""
        if not any(weights := self.weights):
            raise ShardAwayError
        return shards_for(own_routes(digests), 0, weights)

    def rows_by_shard(self, shards: NDArray[np.intp]) -> dict[ShardProcess, Positions]:
        """In the order in which they first come."""
        numbers = dict.fromkeys(shards.tolist())
        return {self.shards[number]: (shards == number).nonzero()[0] for number in numbers}

    # As `Holdings`.

    async def begin(self, mark: LedgerMark) -> None:
        for shard in self.shards:
            await self.begin_on(shard, mark)

    async def begin_on(self, shard: ShardProcess, mark: LedgerMark) -> None:
        self.awaits_confirmation |= await shard.call(Shard.begin, self.tenant, mark)

    def confirm(self) -> None:
        if self.awaits_confirmation and self.is_whole:
            self.awaits_confirmation = False
            for shard in self.serving:
                shard.call(Shard.confirm, self.tenant)

    async def drop(self, *, only_hidden: bool) -> None:
        while True:
            try:
                await self._call_all(Shard.drop, only_hidden)
                return
            except ShardAwayError:
                await asyncio.sleep(_RETRY_S)

    async def apply(self, hints: Sequence[pb.Hint], deadline: float) -> bool:
        return all(await self._call_all(Shard.apply, list(hints), deadline))

    async def flush(self, deadline: float) -> bool:
        return await self._all_sync(Shard.flush, deadline)

    async def flush_deletes(self, deadline: float) -> bool:
        return await self._all_sync(Shard.flush_deletes, deadline)

    async def sample(self) -> pb.SampleReply:
        return merges.samples(await self.ask_all(protocol.SAMPLE, pb.SampleRequest()))

    async def _all_sync(self, method: Callable[..., Awaitable[bool]], deadline: float) -> bool:
        if not self.drives:
            return True
        calls = {shard: shard.call(method, self.tenant, deadline) for shard in self.serving}
        try:  # a frozen shard does not heed the deadline
            replies = await asyncio.wait_for(replies_of(calls), deadline - self._clock())
        except TimeoutError:
            return False
        return sum(replies.values()) == len(self.shards)

    async def _call_all(self, method: Callable[..., Awaitable[T]], *arguments: object) -> list[T]:
        if self.is_whole:
            calls = {shard: shard.call(method, self.tenant, *arguments) for shard in self.serving}
            if (replies := await replies_of(calls)) and len(replies) == len(calls):
                return list(replies.values())
        raise ShardAwayError


async def replies_of(calls: Mapping[ShardProcess, asyncio.Future[T]]) -> dict[ShardProcess, T]:
    """Leaves out the shards that go before they answer. Any other error is raised."""
    replies = {}
    for shard, call in calls.items():
        try:
            replies[shard] = await call
        except OSError:
            continue
    return replies
