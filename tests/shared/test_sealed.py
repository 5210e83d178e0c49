"""The records of the encrypted `tcp` lane, and the socket that carries them."""

import contextlib
import hmac
import socket
import threading
import tracemalloc

import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from hypothesis import given, settings
from hypothesis import strategies as st

from kvstore.views import skip
from kvstore.wire import framing, records, sealed
from kvstore.wire.records import HEADER, MAX_DATA_BYTES, TAG_BYTES, RecordCipher, RecordError
from kvstore.wire.sealed import SealedSocket
from tests.blocks import KIB, MIB, contents

OURS, THEIRS = bytes(range(32)), bytes(range(32, 64))


def seal(cipher, data, header=None):
    header = header or HEADER.pack(len(data) + TAG_BYTES)
    cipher.seal(header, data, body := bytearray(len(data) + TAG_BYTES))
    return header + body


@contextlib.contextmanager
def beside_the_wire():
    """A sealed socket, and the plain one at its other end."""
    near, wire = socket.socketpair()
    with SealedSocket.over(near, OURS, THEIRS) as sock, wire:
        yield sock, wire


@contextlib.contextmanager
def sealed_pair():
    with beside_the_wire() as (sock, wire), SealedSocket.over(wire, THEIRS, OURS) as other:
        yield sock, other


def patiently(call, *arguments):
    while True:
        with contextlib.suppress(BlockingIOError):
            return call(*arguments)


def views(data, lengths):
    return [piece.data for piece in np.split(data, np.cumsum(lengths)) if len(piece)]


def test_the_records_of_rfc_8448():
    """The client's data and its closing alert, from section 3. TLS ends each with its type."""
    secret = bytes.fromhex("9e40646ce79a7f9dc05af8889bce6552875afa0b06df0087f792ebb7c17504a5")
    expected = {
        bytes(range(50)) + b"\x17": (
            "1703030043a23f7054b62c94d0affafe8228ba55cbefacea42f914aa66bcab3f2b9819a8a5b46b395bd5"
            "4a9a20441e2b62974e1f5a6292a2977014bd1e3deae63aeebb21694915e4"
        ),
        b"\x01\x00\x15": "1703030013c9872760655666b74d7ff1153efd6db6d0b0e3",
    }
    sealer, opener = RecordCipher(secret), RecordCipher(secret)
    for data, in_hex in expected.items():
        record = bytes.fromhex(in_hex)
        assert seal(sealer, data, record[:5]) == record
        opener.open(record[:5], record[5:], opened := bytearray(len(data)))
        assert opened == data


def test_the_records_of_the_docs():
    with beside_the_wire() as (sock, wire):
        for in_hex in (
            "150000004d6d8b52c4cd5bfbddf5d89feafb9734ff4060dd54",
            "150000003d985273c2b985e014e029cfad19186c24fe78ce11",
        ):
            sock.send(b"hello")
            assert wire.recv(100).hex() == in_hex


def test_both_sides_move_to_the_next_key_before_one_has_sealed_too_much(monkeypatch):
    def expand(secret, label, length):
        info = bytes([0, length, 6 + len(label)]) + b"tls13 " + label + b"\0"
        return hmac.digest(secret, info + b"\1", "sha256")[:length]

    assert records.BYTES_PER_KEY <= 64 << 30
    monkeypatch.setattr(records, "BYTES_PER_KEY", 3 * (len(b"hello") + TAG_BYTES))
    sealer, opener, secret = RecordCipher(OURS), RecordCipher(OURS), OURS
    for _ in range(3):
        aead, iv = AESGCM(expand(secret, b"key", 16)), expand(secret, b"iv", 12)
        for number in range(3):
            header, body = (record := seal(sealer, b"hello"))[:4], record[4:]
            assert aead.decrypt(iv[:-1] + bytes([iv[-1] ^ number]), body, header) == b"hello"
            opener.open(header, body, opened := bytearray(5))
            assert opened == b"hello"
        secret = expand(secret, b"traffic upd", 32)


def flipped(record, place):
    return record[:place] + bytes([record[place] ^ 1]) + record[place + 1 :]


FAULTS = {
    "altered length": lambda first, second, third: flipped(second, 0) + third,
    "altered data": lambda first, second, third: flipped(second, 100),
    "altered tag": lambda first, second, third: flipped(second, len(second) - 1),
    "repeated": lambda first, second, third: first,
    "swapped": lambda first, second, third: third + second,
    "cut short": lambda first, second, third: second[:-1],
    "oversized": lambda *_: HEADER.pack(MAX_DATA_BYTES + TAG_BYTES + 1),
    "empty": lambda *_: HEADER.pack(TAG_BYTES) + bytes(TAG_BYTES),
}


@pytest.mark.parametrize("size", [200, 33 * KIB])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_record_gives_no_bytes_and_ends_the_connection(fault, size):
    cipher, target = RecordCipher(THEIRS), memoryview(bytearray(size + 1))
    first, second, third = (seal(cipher, bytes([n]) * size) for n in (1, 2, 3))
    with beside_the_wire() as (sock, wire):
        wire.sendall(first + FAULTS[fault](first, second, third) + third)
        assert patiently(sock.recv, size) == bytes([1]) * size
        with pytest.raises(RecordError):
            patiently(sock.recvmsg_into, [target])
        assert not any(target)
        assert wire.recv(1) == b""
        with contextlib.suppress(RecordError):  # the genuine record behind it is refused too
            assert patiently(sock.recv, size) == b""


def test_a_reflected_record_is_refused():
    with beside_the_wire() as (sock, wire):
        sock.send(b"hello")
        wire.sendall(wire.recv(100))
        with pytest.raises(RecordError):
            sock.recv(100)


@pytest.mark.parametrize("arrived", [2, 100, 40 * KIB])
def test_a_record_cut_off_by_the_end_of_the_connection_gives_no_bytes(arrived):
    with beside_the_wire() as (sock, wire):
        wire.sendall(seal(RecordCipher(THEIRS), bytes(50 * KIB))[:arrived])
        wire.close()
        assert patiently(sock.recv, 100) == b""


def test_only_a_whole_record_counts_as_buffered():
    cipher = RecordCipher(THEIRS)
    stream = b"".join(seal(cipher, data) for data in (b"ab", b"c", b"d"))
    with beside_the_wire() as (sock, wire):
        wire.sendall(stream[:-1])
        assert [(sock.recv(1), sock.buffered) for _ in range(3)] == [
            (b"a", True),
            (b"b", True),
            (b"c", False),
        ]
        wire.sendall(stream[-1:])
        assert sock.recv(1) == b"d"


def test_a_call_that_cannot_finish_its_record_gives_the_client_its_turn():
    with sealed_pair() as (sock, other):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 32 * KIB)
        for each in sock, other:
            framing.set_timeouts(each, 0.01)
        with pytest.raises(BlockingIOError):
            sock.send(bytes(MAX_DATA_BYTES))
        for _ in range(2):
            with pytest.raises(BlockingIOError):
                other.recv(1)


def test_idle_connections_hold_no_buffers():
    def use(sock, other):
        assert sock.send(data) == len(data)
        assert patiently(other.recv, 1) + other.recv(len(data)) == data

    data = bytes(100 * KIB)
    with contextlib.ExitStack() as stack:
        pairs = [stack.enter_context(sealed_pair()) for _ in range(20)]
        use(*pairs[0])
        tracemalloc.start()
        stack.callback(tracemalloc.stop)
        for pair in pairs:
            use(*pair)
        ours = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/wire/*")])
        assert sum(trace.size for trace in ours.traces) < len(pairs) * KIB


@settings(max_examples=25)
@given(*[st.lists(st.integers(1, 700 * KIB), min_size=1, max_size=8)] * 2)
def test_bytes_arrive_whole_however_they_are_cut_and_however_often_a_send_blocks(sizes, cuts):
    def receive():
        todo = views(received, cuts)
        while todo:
            todo = skip(todo, patiently(other.recvmsg_into, todo)[0])

    sent = contents(1, sum(sizes))[0]
    received = np.zeros_like(sent)
    with sealed_pair() as (sock, other):
        (thread := threading.Thread(target=receive, daemon=True)).start()
        todo = views(sent, sizes)
        while todo:
            todo = skip(todo, patiently(sock.sendmsg, todo, (), socket.MSG_DONTWAIT))
        thread.join()
    assert np.array_equal(sent, received)


def records_of(sent, sizes, busy):
    """What each record holds when a thread sends these bytes, cut into views of these sizes."""

    def send():
        sock.send_all(views(sent, sizes), lambda: None, busy=busy)
        sock.shutdown(socket.SHUT_WR)

    cipher, opened = RecordCipher(OURS), []
    with beside_the_wire() as (sock, wire), wire.makefile("rb") as stream:
        threading.Thread(target=send, daemon=True).start()
        while header := stream.read(HEADER.size):
            body = stream.read(records.record_bytes(header) - HEADER.size)
            cipher.open(header, body, data := bytearray(len(body) - TAG_BYTES))
            opened.append(data)
    return opened


@settings(max_examples=25)
@given(st.lists(st.integers(1, 300 * KIB) | st.integers(1, 5 * MIB), max_size=6), st.booleans())
def test_a_thread_sends_bytes_whole_however_they_are_cut(sizes, busy):
    sent = contents(1, sum(sizes) + 1)[0]
    assert b"".join(records_of(sent, sizes, busy)) == sent.tobytes()


def test_only_so_many_sends_of_a_busy_process_have_long_records(monkeypatch):
    def lengths(busy):
        return list(map(len, records_of(np.ones(8 * MIB, np.uint8), [8 * MIB], busy)))

    monkeypatch.setattr(sealed, "_long_sends", threading.Semaphore(1))
    assert lengths(busy=False) == [MIB] * 8
    assert lengths(busy=True) == lengths(busy=True) == [4 * MIB] * 2
    with sealed._long_sends:
        assert lengths(busy=True) == [MIB] * 8


def test_records_grow_within_a_long_payload_and_are_short_again_after_its_reply():
    def receive():
        while patiently(other.recv, MIB):
            pass

    with sealed_pair() as (sock, other):
        (thread := threading.Thread(target=receive, daemon=True)).start()
        for _ in range(2):
            assert [sock.send(bytes(MIB)) for _ in range(10)] == [MIB // 2] * 9 + [MIB]
            other.send(b".")
            assert sock.recv(1) == b"."
        sock.shutdown(socket.SHUT_WR)
        thread.join()
