import asyncio
import socket
import time

from kvstore.wire.sealed import SealedSocket
from kvstore_server.monitoring.lane_stats import LaneStats
from kvstore_server.transport.client_socket import ClientSocket
from kvstore_server.transport.io_threads import IoThreads
from tests.blocks import KIB, contents


def test_a_thread_finishes_the_record_that_the_loop_began():
    async def run():
        threads = IoThreads()
        sender, receiver = (ClientSocket(s, threads, LaneStats(), time.monotonic) for s in (a, b))

        async def send():
            await sender.write([block.data for block in blocks], blocks.nbytes)
            await sender.write([memoryview(b"end")])

        return await asyncio.gather(send(), receiver.read(blocks.nbytes + 3))

    blocks, secrets = contents(4, 20 * KIB), (b"a" * 32, b"b" * 32)
    near, far = socket.socketpair()
    near.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 8 * KIB)
    with SealedSocket.over(near, *secrets) as a, SealedSocket.over(far, *secrets[::-1]) as b:
        assert asyncio.run(run())[1] == blocks.tobytes() + b"end"
