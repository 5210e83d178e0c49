"""The parsers that need no node and no drive."""

import contextlib
import socket

import numpy as np

from kvstore import ProtocolError, checksums, memory, protocol
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire import chunks, framing
from kvstore.wire.records import RecordError
from kvstore.wire.sealed import SealedSocket
from kvstore_server.flash.format import layout
from kvstore_server.flash.format.cipher import Cipher
from kvstore_server.flash.format.layout import Coding
from kvstore_server.flash.format.roster import Roster
from kvstore_server.flash.recovery import readable
from kvstore_server.transport import in_place
from tests.fuzz.choices import Choices

_CIPHER = Cipher(bytes(32))
_CIPHER.adopt(bytes(16))


def frame(data):
    if len(data) >= framing.HEADER.size:
        _, length = framing.parse_header(data)
        assert length <= framing.MAX_MESSAGE_BYTES


def message(data):
    for method in protocol.METHODS.values():
        for kind in method.request, method.reply:
            with contextlib.suppress(ProtocolError):
                framing.parse_message(kind, data)


def chunk(data):
    """The short cut must agree with protobuf."""
    assert chunks.decode(pb.GetReply, chunks.encode([memoryview(data)]))[1] == data
    for kind in pb.GetReply, pb.PutRequest:
        parsed, payload = chunks.decode(kind, data)
        assert kind.FromString(data) == (parsed or kind(data=bytes(payload)))


def packed(data):
    assert protocol.unpack("field", data, protocol.ORIGIN).tobytes() == data


def address(data):
    try:
        place = protocol.split_address(data.decode(errors="replace"))
    except ValueError as error:
        assert "is not HOST:PORT" in str(error)
    else:
        assert protocol.split_address(protocol.join_address(*place)) == place


def roster(data):
    """A check is no signature, so the entries behind a good one may be anything."""
    known = Roster(4096)
    known.merge(data)
    entry, lists = (
        layout.ROSTER_ENTRY.pack(data[:16], -1),
        layout.ROSTER_ENTRY.pack(b"\xff" * 16, 2**62),
    )
    for body in data, entry + lists + data:
        known.merge(layout.with_check(layout.ROSTER_LENGTH.pack(len(body)) + body))
    known.owed(data[:16])
    (again := Roster(4096)).merge(raw := known.encode())
    assert again.encode() == raw
    assert _CIPHER.decode_roster(data) == b""


def records(data):
    _, found, _ = Coding().decode_records(data)
    for record in found[readable(found, 1 << 30)]:
        assert 0 <= int(record["offset"]) <= (1 << 30) - int(record["size"])
    assert not np.any(_CIPHER.decode_records(data)[2])


def sealed(data):
    """Whatever becomes of the records, what is opened is the start of what was sent."""
    choices, secret, got = Choices(data), bytes(32), b""
    sent = [b"." + choices.blob() for _ in range(3)]
    ours, theirs = socket.socketpair()
    with SealedSocket.over(ours, secret, secret) as sender, theirs:
        wire = b"".join(sender.send(part) and choices.spoil(theirs.recv(4096)) for part in sent)
    ours, theirs = socket.socketpair()
    with theirs:
        theirs.sendall(wire)
    with SealedSocket.over(ours, secret, secret) as receiver, contextlib.suppress(RecordError):
        for _ in range(100):
            with contextlib.suppress(BlockingIOError):
                got += receiver.recv(1 + choices.below(64))
    assert b"".join(sent).startswith(got)


def extents(data):
    """Of a put in place. If it is taken, the hashes are those of the bytes that were stored."""
    choices, room = Choices(data), memoryview(bytearray(8))
    ours, theirs = socket.socketpair()
    with ours, theirs, open(memory.create("fuzz", 16), "rb") as file:
        for _ in range(1 + choices.below(3)):
            offset = choices.number(63) if choices.rarely() else choices.below(16) - 1
            length, fds = choices.pick([4, 8, 3, 5, 0, 9]), [file.fileno()] * choices.below(2)
            extent = framing.EXTENT.pack(offset, length) + choices.take(0 if fds else length)
            socket.send_fds(theirs, [choices.spoil(extent)], fds)
        theirs.sendall(framing.DONE)
        theirs.shutdown(socket.SHUT_WR)
        with contextlib.suppress(EOFError, OSError):
            hashes = in_place.receive(ours, [room], np.array([3, 5]), lambda: None)
            assert hashes.tolist() == checksums.hash_each([room[:3], room[3:]]).tolist()


_PARSERS = frame, message, chunk, packed, address, roster, records, sealed, extents


def run(data):
    if data:
        with contextlib.suppress(ProtocolError):
            _PARSERS[data[0] % len(_PARSERS)](data[1:])
