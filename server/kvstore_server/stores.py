"""Puts each tenant's Store together, and takes it down in order."""

import asyncio
import contextlib
import logging
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Mapping
from pathlib import Path
from threading import Semaphore
from time import monotonic, time

from kvstore.units import show_size
from kvstore_server.admission.control import Admission
from kvstore_server.admission.link import Link
from kvstore_server.errors import SetupError
from kvstore_server.eviction.adaptive import Adaptive
from kvstore_server.eviction.lru import Lru
from kvstore_server.flash import Flash
from kvstore_server.flash.device.drive import Drive
from kvstore_server.flash.device.files import Files
from kvstore_server.flash.format.keyfile import read_key, tenant_key
from kvstore_server.index import Index
from kvstore_server.quota import Quota
from kvstore_server.ram import Ram
from kvstore_server.security import tenants
from kvstore_server.security.tenants import Share
from kvstore_server.store import Store

log = logging.getLogger(__name__)

OpenFolder = Callable[[Path], Files]

_NO_LINK = Link()
# For all tenants together, or one hung drive could hold every buffer and queue that the node has.
_TRANSFERS_A_DRIVE = 8
_LAST_FLUSH_S = 20.0  # within the 30 s that Kubernetes allows by default


@contextlib.asynccontextmanager
async def open_stores(
    shares: Mapping[str, Share], open_folder: OpenFolder = Files, link: Link = _NO_LINK
) -> AsyncIterator[dict[str, Store]]:
    key = await asyncio.to_thread(read_key, next(iter(shares.values())).settings.encryption_key)
    keys = {name: tenant_key(key, name or tenants.DEFAULT) for name in shares}
    # A refusal comes before any change, or a new tenant's folder would be made with a wrong key.
    for name, share in shares.items():
        for folder, _ in share.settings.drive:
            await asyncio.to_thread(open_folder(folder).check_claim, keys[name])
    async with contextlib.AsyncExitStack() as stack:
        stores = {}
        # Those that shrink go first, to leave room on the drives for those that grow.
        for name in sorted(shares, key=lambda name: tenants.growth(shares[name])):
            opening = _open_store(name, shares[name], keys[name], open_folder, link)
            stores[name] = await stack.enter_async_context(opening)
        turns = defaultdict[int, Semaphore](lambda: Semaphore(_TRANSFERS_A_DRIVE))
        for name, store in stores.items():
            for drive in store.flash.drives:
                drive.scheduler.turns = turns[drive.number]
            store.admission.shares_flash = not shares[name].settings.drive_limit
            others = (other for other in stores.values() if other is not store)
            store.admission.neighbours = [other.admission.gate for other in others]
        try:
            yield {name: stores[name] for name in shares}
        finally:
            for store in stores.values():
                await store.stop()
            deadline = monotonic() + _LAST_FLUSH_S
            if not all(await asyncio.gather(*(s.flash.flush(deadline) for s in stores.values()))):
                log.warning("stopping with blocks that are not on flash")


@contextlib.asynccontextmanager
async def _open_store(
    name: str, share: Share, key: bytes | None, open_folder: OpenFolder, link: Link
) -> AsyncIterator[Store]:
    """The slow steps run on a thread, so that the node answers its health checks meanwhile."""
    settings = share.settings
    async with contextlib.AsyncExitStack() as stack:
        drives = []
        for number, (folder, size) in enumerate(settings.drive):
            limits = settings.drive_limit, settings.drive_write_budget
            drive = Drive(
                number, open_folder(folder), size, *limits, key, clock=monotonic, wall_clock=time
            )
            drives.append(stack.enter_context(contextlib.closing(drive)))
        try:
            index = Index(settings.block_limit)
        except MemoryError:
            raise SetupError("this host has no memory for that index; lower --max-blocks") from None
        ram = await asyncio.to_thread(Ram, settings.ram, index)
        stack.callback(ram.close)
        flash = Flash(index, ram, drives)
        await flash.start()
        stack.push_async_callback(flash.stop)
        above_flash = settings.ram if drives else 0
        policy = Lru(index) if settings.eviction == "lru" else Adaptive(index, above_flash)
        await asyncio.to_thread(policy.recovered)
        log.info(
            "%s%s of RAM, %s on %d drives, %d blocks recovered",
            f"tenant {name}: " if name else "",
            show_size(settings.ram),
            show_size(sum(drive.size for drive in drives)),
            len(drives),
            index.count,
        )
        admission = Admission(index, flash, settings.headroom, link, Quota(share.bytes_per_s))
        yield Store(
            index,
            policy,
            ram,
            flash,
            admission,
            pin_bytes=share.pin_bytes,
            max_age_s=settings.max_age,
        )
