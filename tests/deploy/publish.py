"""Forwards loopback ports, as Docker does for published ones. Takes PORT:HOST:PORT."""

import asyncio
import contextlib
import functools
import sys


async def copy(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(ConnectionError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()


async def forward(host, port, reader, writer):
    far_reader, far_writer = await asyncio.open_connection(host, port)
    await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))


async def main():
    for published, host, port in (rule.split(":") for rule in sys.argv[1:]):
        await asyncio.start_server(functools.partial(forward, host, port), "127.0.0.1", published)
    await asyncio.Event().wait()


asyncio.run(main())
