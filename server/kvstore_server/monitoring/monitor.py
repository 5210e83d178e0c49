"""The HTTP port of --metrics. It runs on the loop, so a scrape never races the node's state."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError

from kvstore_server.host import peers
from kvstore_server.host.lobby import Lobby
from kvstore_server.monitoring import metrics

log = logging.getLogger(__name__)
# aiohttp would log a traceback for each caller that does not speak HTTP.
log.addFilter(lambda r: not (r.exc_info and isinstance(r.exc_info[1], HttpProcessingError)))

_TEXT_FORMAT = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}


class _Connection(web.RequestHandler):
    """None has a token, so each stays in the lobby until it closes or must make way."""

    def __init__(self, server: web.Server, lobby: Lobby["_Connection"], most: int) -> None:
        options: dict[str, Any] = {"access_log": None, "logger": log}
        super().__init__(server, loop=asyncio.get_running_loop(), **options)
        self.peer = peers.Peer()
        self._lobby, self._most = lobby, most

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        with contextlib.suppress(OSError):  # it has gone already, as the first read will show
            self.peer = peers.identify(transport.get_extra_info("socket"))
        self._lobby.add(self, self.peer)
        for other in self._lobby.trim(self._most):
            if other.transport:
                other.transport.abort()

    def connection_lost(self, exc: BaseException | None) -> None:
        self._lobby.discard(self)
        super().connection_lost(exc)


@contextlib.asynccontextmanager
async def serving(
    listeners: list[socket.socket],
    node: metrics.Source,
    most_connections: int,
    *,
    public_names: bool,
) -> AsyncIterator[None]:
    """Without `public_names`, only the node's user and root see tenants' and models' names."""
    health = node.health
    # One scrape at a time. The port needs no token, so a flood of them must not starve the lanes.
    scraping = asyncio.Lock()

    async def scrape(request: web.Request) -> web.Response:
        connection = request.protocol
        assert isinstance(connection, _Connection)
        named = public_names or connection.peer.is_owner
        async with scraping:
            page = await metrics.scrape(node, named=named)
        return web.Response(body=page, headers=_TEXT_FORMAT)

    async def alive(_: web.Request) -> web.Response:
        return web.Response(text=f"{health.state}\n")

    async def ready(_: web.Request) -> web.Response:
        return web.Response(text=f"{health.state}\n", status=200 if health.ready else 503)

    app = web.Application()
    app.add_routes(
        [web.get("/metrics", scrape), web.get("/healthz", alive), web.get("/readyz", ready)]
    )
    runner = web.AppRunner(app, shutdown_timeout=1, handler_cancellation=True)
    await runner.setup()
    try:
        assert runner.server
        connect = partial(_Connection, runner.server, Lobby(), most_connections)
        with contextlib.ExitStack() as stack:
            for listener in listeners:
                server = await asyncio.get_running_loop().create_server(
                    connect, sock=listener, backlog=1024
                )
                stack.callback(server.close)
            yield
    finally:
        await runner.cleanup()
