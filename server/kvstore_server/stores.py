"""Puts each tenant's Store together, and takes it down in order."""

import asyncio
import contextlib
import errno
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from kvstore.units import show_size
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_server.admission.control import Admission
from kvstore_server.admission.gate import Gate
from kvstore_server.admission.link import Link
from kvstore_server.admission.quota import Quota
from kvstore_server.blocks.states import BlockStates
from kvstore_server.cluster.participant import StoreIdentity
from kvstore_server.errors import SetupError
from kvstore_server.eviction.adaptive import Adaptive
from kvstore_server.eviction.lru import Lru
from kvstore_server.flash import Flash
from kvstore_server.flash.device.drive import Drive
from kvstore_server.flash.device.drive_queue import DriveQueue
from kvstore_server.flash.device.files import Files
from kvstore_server.flash.device.probe import watch
from kvstore_server.flash.format.keyfile import read_key, tenant_key
from kvstore_server.flash.shrinking import check_start, room_for_stored_blocks
from kvstore_server.host import shortage
from kvstore_server.index import Index
from kvstore_server.ram import Allocator, Arena
from kvstore_server.security import tenants
from kvstore_server.security.tenants import Share
from kvstore_server.store import Store
from kvstore_server.waiting import Clock, Tasks

log = logging.getLogger(__name__)

OpenFolder = Callable[[Path], Files]

_NO_LINK = Link()
_LAST_FLUSH_S = 20.0  # within the 30 s that Kubernetes allows for a stop by default
_ARENA_SHORTAGES = shortage.BY_ERRNO | {errno.EFBIG: "the arena counts as a file; raise ulimit -f"}


@dataclass
class _Common:
    """What the Stores of one node have in common."""

    link: Link
    clock: Clock
    wall_clock: Clock
    gates: Mapping[str, Gate]  # by tenant


@contextlib.asynccontextmanager
async def open_stores(
    shares: Mapping[str, Share],
    node: pb.HelloReply,
    mode_keys: Callable[[str], Sequence[bytes]],
    open_folder: OpenFolder = Files,
    link: Link = _NO_LINK,
    clock: Clock = time.monotonic,
    wall_clock: Clock = time.time,
    key: bytes | None = None,
) -> AsyncIterator[dict[str, Store]]:
    """`node` and `mode_keys`, given a tenant, are as in `StoreIdentity`.

    `key` is that of --encryption-key, if it has been read already.
    """
    path = next(iter(shares.values())).settings.encryption_key
    key = key or await asyncio.to_thread(read_key, path)
    gates = {name: Gate(share.settings.headroom, clock()) for name, share in shares.items()}
    async with contextlib.AsyncExitStack() as stack:
        common = _Common(link, clock, wall_clock, gates)
        drives = stack.enter_context(unopened_drives(shares, key, open_folder, clock, wall_clock))
        # Check every folder before changing any. Otherwise a start with the wrong key could first
        # make a new tenant's folder, which the right key would then not open.
        for name, share in shares.items():
            if not share.siblings.shards:  # or else the supervisor has checked all shards' drives
                await asyncio.to_thread(check_start, drives[name], share.settings, name)
        stores = {}

        async def open_one(name: str) -> None:
            identity = StoreIdentity(node, partial(mode_keys, name), key_of(name, key))
            opening = _open_store(name, shares[name], drives[name], identity, common)
            stores[name] = await stack.enter_async_context(opening)

        for names in _opening_order(shares):
            # None is cancelled if another fails, since its threads would go on with its files.
            for error in await asyncio.gather(*map(open_one, names), return_exceptions=True):
                if error:
                    raise error
        stack.push_async_callback((watches := Tasks()).cancel)
        for parts in zip(*filter(None, drives.values()), strict=True):
            watches.start(watch(list(parts)))
        try:
            yield {name: stores[name] for name in shares}
        finally:
            stops = (store.stop(timeout_s=_LAST_FLUSH_S) for store in stores.values())
            if not all(await asyncio.gather(*stops)):
                log.warning("stopping with blocks that are not on flash")


def _opening_order(shares: Mapping[str, Share]) -> list[list[str]]:
    """Groups of tenants that recover at once.

    Those that shrink go first, to leave room on the drives for those that grow. The very first goes
    alone, since it times the drives.
    """
    growth = {name: tenants.growth(share) for name, share in shares.items()}
    first, *rest = sorted(shares, key=lambda name: (not shares[name].settings.drive, growth[name]))
    return [[first], [n for n in rest if growth[n] < 0], [n for n in rest if growth[n] >= 0]]


def key_of(tenant: str, key: bytes | None) -> bytes | None:
    return tenant_key(key, tenant or tenants.DEFAULT)


@contextlib.contextmanager
def unopened_drives(
    shares: Mapping[str, Share],
    key: bytes | None,
    open_folder: OpenFolder,
    clock: Clock,
    wall_clock: Clock,
) -> Iterator[dict[str, list[Drive]]]:
    """Each tenant's part of each drive. The parts of one drive share its queue."""
    with_flash = [share.settings for share in shares.values() if share.settings.drive]
    limit = sum(settings.drive_limit or 0 for settings in with_flash)
    with contextlib.ExitStack() as stack:
        queues = [
            stack.enter_context(contextlib.closing(DriveQueue(limit, clock)))
            for _ in (with_flash[0].drive if with_flash else ())
        ]
        drives: dict[str, list[Drive]] = {name: [] for name in shares}
        for name, share in shares.items():
            for number, (folder, size) in enumerate(share.settings.drive):
                drive = Drive(
                    number,
                    open_folder(folder),
                    size,
                    share.settings.drive_limit,
                    share.settings.drive_write_budget,
                    key_of(name, key),
                    queue=queues[number],
                    clock=clock,
                    wall_clock=wall_clock,
                )
                drives[name].append(stack.enter_context(contextlib.closing(drive)))
        yield drives


@contextlib.asynccontextmanager
async def _open_store(
    name: str, share: Share, drives: list[Drive], identity: StoreIdentity, common: _Common
) -> AsyncIterator[Store]:
    """The slow steps run in a thread, so that the node answers its health checks meanwhile."""
    settings, clock, wall_clock = share.settings, common.clock, common.wall_clock
    async with contextlib.AsyncExitStack() as stack:
        max_blocks = settings.block_limit
        if share.siblings.block_limit and not settings.allow_shrink:
            # Its drives may have more than its share of the blocks, from another grouping.
            max_blocks = await asyncio.to_thread(room_for_stored_blocks, drives, max_blocks)
        try:
            index = Index(max_blocks)
        except MemoryError:
            raise SetupError("this host has no memory for that index; lower --max-blocks") from None
        room = settings.ram, sum(drive.size for drive in drives)
        policy = Lru(index) if settings.eviction == "lru" else Adaptive(index, *room)
        try:
            # Only a tenant with a name has tokens, which may be withdrawn.
            arena = await asyncio.to_thread(Arena, settings.ram, movable=bool(name))
        except OSError as error:
            cause = _ARENA_SHORTAGES.get(error.errno, error.strerror)
            raise SetupError(f"cannot take {show_size(settings.ram)} of RAM: {cause}") from None
        stack.callback(arena.close)
        states = BlockStates(index, policy, arena.space, drives)
        allocator = Allocator(arena, states, policy)
        flash = Flash(states, allocator, drives, clock, wall_clock, share.siblings)
        await flash.start()
        stack.push_async_callback(flash.stop)
        await asyncio.to_thread(policy.recovered)
        log.info(
            "%s%s of RAM, %s on %d drives, %d blocks recovered",
            f"tenant {name}: " if name else "",
            show_size(settings.ram),
            show_size(sum(drive.size for drive in drives)),
            len(drives),
            index.count,
        )
        admission = Admission(
            index,
            flash,
            common.link,
            Quota(share.bytes_per_s, clock),
            common.gates[name],
            [gate for other, gate in common.gates.items() if other != name],
            clock,
            shares_flash=not settings.drive_limit,
        )
        store = Store(
            states,
            policy,
            allocator,
            flash,
            admission,
            identity,
            clock,
            wall_clock,
            pin_bytes=share.pin_bytes,
            keep_bytes=settings.keep_limit,
            max_age_s=settings.max_age,
        )
        await store.start()
        yield store
