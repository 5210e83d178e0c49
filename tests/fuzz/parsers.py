"""The parsers that take bytes and do no I/O."""

import contextlib

import numpy as np

from kvstore import ProtocolError, protocol
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire import chunks, framing
from kvstore_server.flash.format import layout
from kvstore_server.flash.format.cipher import Cipher
from kvstore_server.flash.format.layout import Coding
from kvstore_server.flash.format.roster import Roster
from kvstore_server.flash.recovery import readable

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


_PARSERS = frame, message, chunk, packed, address, roster, records


def run(data):
    if data:
        with contextlib.suppress(ProtocolError):
            _PARSERS[data[0] % len(_PARSERS)](data[1:])
