"""The contract's limits and methods, and how its packed arrays are read."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from kvstore.arrays import Array, Origins
from kvstore.errors import ProtocolError
from kvstore.v1 import kvstore_pb2 as pb

VERSION = 1
SHARD_AWAY = "its shard is restarting"  # the fault of a drive that may itself be sound
DEFAULT_ADDRESS = "127.0.0.1:7400"
SERVICE = "kvstore.v1.KVStore"
RUN_KEY = "kvstore-run"  # in a gRPC call's metadata: the only run of the node that may take it

MAX_KEYS = 16_384
MAX_BLOCK_BYTES = 256 << 20
SMALL_BYTES = 32 << 10  # the most payload in a reply to GetSmall
MAX_COPIED_NAMES = 64  # of writers and models, that travel with a copy
MAX_CONTINUING_KEYS = 1024  # after a conversation's end, that a node remembers from one match
MAX_LISTED_SOURCES = 512  # in the reply to a clear, whose names must fit in a frame
MAX_MATCH_COUNTS = 256  # in one Hello
MAX_WAIT_S = 60.0
MAX_KEEP_NAME_BYTES = 128
MAX_KEEP_S = 3650 * 86_400
TRACE_LEASE_S = 10.0  # a node ends a trace that has not been read for this long
ERASURE_ID_BYTES = 8
MAX_HINTED_CLEARS = 16  # in one message, since each takes a scan of the index
COPY_S = 5.0  # the longest time from reading a block on one node to storing its copy on another

# Signed, since NumPy turns a mix of int64 and uint64 into floats. No valid value needs the top bit.
SIZE = POSITION = np.dtype("<i4")
OFFSET = np.dtype("<i8")
CHECKSUM = FINGERPRINT = np.dtype("<u8")
TAG = np.dtype("<u4")
CACHE_TAG = np.dtype("<u2")
MASK = np.dtype(bool)
BIRTH = np.dtype("<u4")  # when a block was first stored, in seconds since 1970
# What a copy keeps of the original: its checksum, who wrote it, when, and for which cache. In a
# message, the first three are in `origins`, and the last is in `caches`.
PACKED_ORIGIN = np.dtype([("checksum", "<u8"), ("writer", TAG), ("born", BIRTH)])
ORIGIN = np.dtype([*PACKED_ORIGIN.descr, ("cache", CACHE_TAG)])
_ORIGIN_PARTS = np.dtype([("origins", f"V{PACKED_ORIGIN.itemsize}"), ("caches", CACHE_TAG)])


@dataclass(frozen=True, eq=False)
class Method:
    code: int  # its number in a frame
    name: str
    request: Any
    reply: Any
    admin: bool = False  # a tenant's token is not enough

    @property
    def path(self) -> str:
        return f"/{SERVICE}/{self.name}"


HELLO = Method(1, "Hello", pb.HelloRequest, pb.HelloReply)
ATTACH = Method(2, "Attach", pb.HelloRequest, pb.HelloReply)
MATCH = Method(3, "Match", pb.KeysRequest, pb.MatchReply)
CONTAINS = Method(4, "Contains", pb.KeysRequest, pb.MaskReply)
OFFER = Method(5, "Offer", pb.OfferRequest, pb.OfferReply)
PUT = Method(6, "Put", pb.PutRequest, pb.PutReply)
GET = Method(7, "Get", pb.GetRequest, pb.GetReply)
DELETE = Method(8, "Delete", pb.DeleteRequest, pb.MaskReply)
PREFETCH = Method(9, "Prefetch", pb.KeysRequest, pb.MaskReply)
PIN = Method(10, "Pin", pb.PinRequest, pb.MaskReply)
FLUSH = Method(11, "Flush", pb.FlushRequest, pb.FlushReply)
STATS = Method(12, "Stats", pb.StatsRequest, pb.StatsReply)
GET_SMALL = Method(13, "GetSmall", pb.GetSmallRequest, pb.GetSmallReply)
DESCRIBE = Method(15, "Describe", pb.DescribeRequest, pb.DescribeReply)
LOCATE = Method(20, "Locate", pb.LocateRequest, pb.LocateReply)
SCAN = Method(21, "Scan", pb.ScanRequest, pb.ScanReply, admin=True)
DRAIN = Method(22, "Drain", pb.DrainRequest, pb.HelloReply, admin=True)
SYNC = Method(23, "Sync", pb.SyncRequest, pb.SyncReply)
HINTS = Method(24, "Hints", pb.HintsRequest, pb.HintsReply)
APPLY = Method(25, "Apply", pb.ApplyRequest, pb.ApplyReply)
SAMPLE = Method(26, "Sample", pb.SampleRequest, pb.SampleReply)
ESTIMATE = Method(14, "Estimate", pb.KeysRequest, pb.EstimateReply)
CLEAR = Method(30, "Clear", pb.ClearRequest, pb.ClearReply, admin=True)
SET_MODE = Method(31, "SetMode", pb.SetModeRequest, pb.SetModeReply, admin=True)
TRACE = Method(40, "Trace", pb.TraceRequest, pb.TraceReply, admin=True)
KEEP = Method(45, "Keep", pb.KeepRequest, pb.KeepReply)
RELEASE = Method(46, "Release", pb.ReleaseRequest, pb.ReleaseReply)
LIST_KEEPS = Method(47, "ListKeeps", pb.ListKeepsRequest, pb.ListKeepsReply)
LIST_KEPT = Method(48, "ListKept", pb.ListKeptRequest, pb.ListKeptReply)
ATTEND = Method(50, "Attend", pb.AttendRequest, pb.AttendReply)
FORGET_DRIVE = Method(61, "ForgetDrive", pb.ForgetDriveRequest, pb.ForgetDriveReply, admin=True)

METHODS = {method.code: method for method in globals().values() if isinstance(method, Method)}


def unpack(field: str, raw: bytes, dtype: np.dtype[Any], count: int | None = None) -> Array:
    """A packed field as an array, which must have `count` entries if that is given."""
    entries, rest = divmod(len(raw), dtype.itemsize)
    if rest or (count is not None and entries != count):
        wanted = "a multiple of" if count is None else f"{count} times"
        raise ProtocolError(f"{field} has {len(raw)} bytes, not {wanted} {dtype.itemsize}")
    if entries > MAX_KEYS:
        raise ProtocolError(f"{field} has {entries} entries; the limit is {MAX_KEYS}")
    if dtype is MASK and raw.translate(None, b"\0\1"):
        raise ProtocolError(f"{field} has a byte that is neither 0 nor 1")
    return np.frombuffer(raw, dtype)


def pack_origins(origins: Origins) -> tuple[bytes, bytes]:
    """As a message's `origins` and `caches`."""
    parts = origins.view(_ORIGIN_PARTS)
    return parts["origins"].tobytes(), parts["caches"].tobytes()


def unpack_origins(origins: bytes, caches: bytes, count: int) -> Origins:
    """Older nodes and clients leave out `caches`."""
    parts = np.zeros(count, _ORIGIN_PARTS)
    parts["origins"] = unpack("origins", origins, _ORIGIN_PARTS["origins"], count)
    if caches:
        parts["caches"] = unpack("caches", caches, CACHE_TAG, count)
    return parts.view(ORIGIN)


def check_keep(name: Any, seconds: Any = 1) -> None:
    """Raises ValueError unless a keep may have this name and this time."""
    printable = isinstance(name, str) and name.isprintable()
    if not (printable and 0 < len(name.encode()) <= MAX_KEEP_NAME_BYTES):
        raise ValueError(
            f"a keep's name must be printable text of 1 to {MAX_KEEP_NAME_BYTES} bytes"
        )
    number = isinstance(seconds, Real) and not isinstance(seconds, bool)
    if not (number and 0 < seconds <= MAX_KEEP_S):
        raise ValueError("a keep's seconds must be a number over 0, and 3,650 days at most")


def split_address(address: str) -> tuple[str, int]:
    """The host, without brackets, and port of HOST:PORT or [IPV6]:PORT."""
    host, _, port = address.strip().rpartition(":")
    bracketed = host.startswith("[") and host.endswith("]")
    host = host[1:-1] if bracketed else host
    plain = host and not set(host) & set("/,[] \t\n\0") and (":" in host) == bracketed
    if not (plain and port.isascii() and port.isdigit() and int(port) < 65536):
        raise ValueError(f"{address!r} is not HOST:PORT, such as {DEFAULT_ADDRESS}")
    return host, int(port)


def address_list(text: str) -> list[str]:
    """The entries between commas, blanks and line ends. If there are none, the text itself."""
    return text.replace(",", " ").split() or [text]


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
