"""The HTTP port of --metrics. It runs on the loop, so a scrape never races the node's state."""

import contextlib
import socket
from collections.abc import AsyncIterator, Mapping

from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.aiohttp import make_aiohttp_handler

from kvstore_server.api import Api
from kvstore_server.health import Health
from kvstore_server.lane_stats import LaneStats
from kvstore_server.metrics import NodeCollector


@contextlib.asynccontextmanager
async def serving(
    listener: socket.socket,
    health: Health,
    lanes: Mapping[str, LaneStats],
    apis: Mapping[str, Api],
) -> AsyncIterator[None]:
    """`apis` is by tenant, and may change."""
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(NodeCollector(health, lanes, apis))

    async def alive(_: web.Request) -> web.Response:
        return web.Response(text=f"{health.state}\n")

    async def ready(_: web.Request) -> web.Response:
        return web.Response(text=f"{health.state}\n", status=200 if health.ready else 503)

    app = web.Application()
    app.router.add_get("/metrics", make_aiohttp_handler(registry))
    app.router.add_get("/healthz", alive)
    app.router.add_get("/readyz", ready)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        yield
    finally:
        await runner.cleanup()
