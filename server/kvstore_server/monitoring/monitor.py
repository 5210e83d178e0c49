"""The HTTP port of --metrics. It runs on the loop, so a scrape never races the node's state."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import AsyncIterator, Mapping

from aiohttp import web
from aiohttp.http import HttpProcessingError

from kvstore_server.monitoring import metrics
from kvstore_server.monitoring.health import Health
from kvstore_server.monitoring.lane_stats import LaneStats
from kvstore_server.store import Store

log = logging.getLogger(__name__)
# aiohttp would log a traceback for each caller that does not speak HTTP.
log.addFilter(lambda r: not (r.exc_info and isinstance(r.exc_info[1], HttpProcessingError)))

_TEXT_FORMAT = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}


@contextlib.asynccontextmanager
async def serving(
    listener: socket.socket,
    health: Health,
    lanes: Mapping[str, LaneStats],
    stores: Mapping[str, Store],
) -> AsyncIterator[None]:
    """`stores` is by tenant. It is empty while the node recovers its drives, and as it stops."""
    # One scrape at a time. The port needs no token, so a flood of them must not starve the lanes.
    scraping = asyncio.Lock()

    async def scrape(_: web.Request) -> web.Response:
        async with scraping:
            page = await metrics.scrape(health, lanes, stores)
        return web.Response(body=page, headers=_TEXT_FORMAT)

    async def alive(_: web.Request) -> web.Response:
        return web.Response(text=f"{health.state}\n")

    async def ready(_: web.Request) -> web.Response:
        return web.Response(text=f"{health.state}\n", status=200 if health.ready else 503)

    app = web.Application()
    app.add_routes(
        [web.get("/metrics", scrape), web.get("/healthz", alive), web.get("/readyz", ready)]
    )
    runner = web.AppRunner(
        app, access_log=None, logger=log, shutdown_timeout=1, handler_cancellation=True
    )
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        yield
    finally:
        await runner.cleanup()
