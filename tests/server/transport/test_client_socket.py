import asyncio
import socket
import threading
import time

import pytest

from kvstore.wire.sealed import SealedSocket
from kvstore_server.monitoring.lane_stats import LaneStats
from kvstore_server.transport.client_socket import ClientSocket
from kvstore_server.transport.io_threads import IoThreads
from tests.blocks import KIB, MIB, contents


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


@pytest.mark.parametrize(("call_bytes", "on_loop"), [(KIB, True), (2 * MIB, False)])
def test_the_loop_sends_no_part_of_a_large_call_however_small(call_bytes, on_loop):
    class Watched(socket.socket):
        def sendmsg(self, *given):
            senders.add(threading.current_thread())
            return super().sendmsg(*given)

    async def run():
        client = ClientSocket(sock, IoThreads(), LaneStats(), time.monotonic)
        await client.write([memoryview(b"frame"), memoryview(bytes(KIB))], call_bytes)

    senders, (near, far) = set(), socket.socketpair()
    with Watched(fileno=near.detach()) as sock, far:
        asyncio.run(run())
        assert far.recv(2 * KIB) == b"frame" + bytes(KIB)
    assert [sender is threading.current_thread() for sender in senders] == [on_loop]
