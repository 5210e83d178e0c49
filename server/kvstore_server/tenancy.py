"""Gives the lanes a process's Stores, and keeps house for them."""

import asyncio
import itertools
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from kvstore.v1 import kvstore_pb2 as pb
from kvstore_server.api import Api
from kvstore_server.host import heap
from kvstore_server.security import tenants
from kvstore_server.store import Store
from kvstore_server.transport.access import Authenticator, Tenant
from kvstore_server.transport.framed_server import FramedServer
from kvstore_server.waiting import Clock

_TICK_S = 0.1
_TICKS_A_SWEEP = 5  # of the connections and the heap


def tenants_of(
    stores: Mapping[str, Store], node: pb.HelloReply, leftovers: Mapping[Path, str]
) -> dict[str, Tenant]:
    """`leftovers` is as from `tenants.leftovers`."""
    served = {}
    for name, store in stores.items():
        unused = [f for f, owner in leftovers.items() if owner == name or owner not in stores]
        folder_on = partial(tenants.folder_of, name or tenants.DEFAULT)
        served[name] = Tenant(store, Api(store, node, name, unused, folder_on))
    return served


async def keep_house(
    authenticator: Authenticator,
    server: FramedServer,
    clock: Clock,
    on_tick: Callable[[], None] = lambda: None,
) -> None:
    for tick in itertools.count():
        on_tick()
        for tenant in authenticator.tenants.values():
            tenant.store.tick()
            tenant.watchdog.check(clock(), tenant.store)
        if not tick % _TICKS_A_SWEEP:
            server.close_overstayers()
            heap.trim()
        await asyncio.sleep(_TICK_S)
