"""Checks each request of the contract, and turns it into calls on the Store."""

import math
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np

from kvstore import Keys, ProtocolError, protocol
from kvstore.arrays import Array, total
from kvstore.keys import DIGEST, KEY_BYTES, LINEAGE
from kvstore.modes import Mode
from kvstore.names import OTHER, is_name
from kvstore.protocol import MASK, MAX_BLOCK_BYTES, ORIGIN, POSITION, SIZE, Method, unpack
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.framing import INLINE_BYTES
from kvstore_server.admission.control import Caller
from kvstore_server.api.administration import Administration
from kvstore_server.counters import Traffic
from kvstore_server.erasure.visibility import Sender
from kvstore_server.eviction.tree import orphaned_share
from kvstore_server.holds.reading import Part, Reading
from kvstore_server.store import Receiver, Store

_DEFAULT_WAIT_MS = 2000


@dataclass
class Put:
    keys: Keys
    sizes: Array
    sender: Sender
    request: pb.PutRequest


class Api:
    """One tenant's. `node` is what all tenants of a node say in Hello, and is shared by them."""

    def __init__(
        self,
        store: Store,
        node: pb.HelloReply,
        tenant: str = "",
        unused_folders: Sequence[Path] = (),
    ) -> None:
        self.store, self.tenant = store, tenant
        self._node = node
        self._started = monotonic()
        self._version = version("llm-kvstore")
        administration = Administration(store, unused_folders)
        # The methods that answer at once, with one message.
        self.instant: dict[Method, Callable[[Any], Any]] = {
            protocol.HELLO: self.hello,
            protocol.MATCH: self._match,
            protocol.CONTAINS: lambda request: _mask(store.contains(_digests(request))),
            protocol.OFFER: self._offer,
            protocol.PREFETCH: lambda request: _mask(store.prefetch(_digests(request))),
            protocol.GET_SMALL: self._get_small,
            protocol.DELETE: self._delete,
            protocol.PIN: self._pin,
            protocol.STATS: self._stats,
            protocol.LOCATE: self._locate,
            protocol.SCAN: administration.scan,
            protocol.DRAIN: self._drain,
        }
        # Those that answer with one message too, but may wait, or need to know who calls.
        self.awaited: dict[Method, Callable[[Any, Caller], Awaitable[Any]]] = {
            protocol.ESTIMATE: self._estimate,
            protocol.FLUSH: self._flush,
            protocol.CLEAR: administration.clear,
            protocol.SET_MODE: administration.set_mode,
        }

    def hello(self, request: pb.HelloRequest) -> pb.HelloReply:
        if request.protocol != protocol.VERSION:
            raise ProtocolError(
                f"this node speaks protocol {protocol.VERSION}, not {request.protocol}"
            )
        if request.run_id not in (b"", self._node.run_id):
            raise ProtocolError("this is another node, or it has restarted")
        reply = self._greeting()
        if not request.run_id:
            reply.modes = self.store.modes.packed
        return reply

    def caller(self, client_id: bytes, host: str | None) -> Caller:
        """`host` is None on the shm lane."""
        return Caller(client_id[:32], host is not None and self.store.admission.link.carries(host))

    def parse_put(self, request: pb.PutRequest) -> Put:
        digests = _digests(request)
        sizes = unpack("sizes", request.sizes, SIZE, len(digests))
        if np.count_nonzero(sizes < 1) or total(sizes) > MAX_BLOCK_BYTES:
            raise ProtocolError(f"a put's blocks must be 1 B or more, and {MAX_BLOCK_BYTES} in all")
        raw = request.lineage or bytes(len(digests) * LINEAGE.itemsize)
        lineage = unpack("lineage", raw, LINEAGE, len(digests))
        return Put(Keys(digests, lineage), sizes, self._sender(request, len(digests)), request)

    async def put(self, put: Put, receive: Receiver, caller: Caller) -> pb.PutReply:
        store, request = self.store, put.request
        if not request.admitted:
            digests, lineage, model = put.keys.digests, put.keys.lineage, self._tag(request.model)
            # If all are new, the policy need hear of them only once, when they are added.
            if 1 in (held := store.contains(digests)).tobytes():
                store.offer(digests, model)
            retry_s, mode = store.admit(
                digests, held, lineage, continuing=request.continuing, copy=request.copy
            )
            if retry_s or (0 not in held.tobytes() and total(put.sizes) <= INLINE_BYTES):
                return pb.PutReply(
                    mask=held.tobytes(), retry_ms=math.ceil(retry_s * 1000), mode=mode
                )
        held = await store.put(put.keys, put.sizes, _deadline(request), receive, caller, put.sender)
        index = self.store.index
        first = index.find_one(put.keys[0]) if len(held) else 0
        return pb.PutReply(mask=held.tobytes(), before_parent=index.lacks_parent(first))

    def read(self, request: pb.GetRequest, caller: Caller) -> Reading:
        digests = _digests(request)
        sizes = unpack("sizes", raw, SIZE, len(digests)) if (raw := request.sizes) else None
        earlier = unpack("earlier_keys", request.earlier_keys, DIGEST)
        deadline, model = _deadline(request), self._tag(request.model)
        return self.store.read(digests, sizes, deadline, request.borrow, caller, earlier, model)

    def _tag(self, label: str) -> int:
        return self.store.names.learn(label) if label else 0

    def _sender(self, request: pb.PutRequest, count: int) -> Sender:
        sender = Sender(self._tag(request.writer))
        if 0 < request.offered_at < sender.began:
            sender.began = request.offered_at
        if request.copy:
            raw = request.origins or bytes(count * ORIGIN.itemsize)
            sender.origins = unpack("origins", raw, ORIGIN, count)
            for name in request.names[: protocol.MAX_COPIED_NAMES]:
                self._tag(name)
        return sender

    async def _estimate(self, request: pb.KeysRequest, caller: Caller) -> pb.EstimateReply:
        count, count_bytes, seconds = self.store.estimate(_digests(request), caller)
        return pb.EstimateReply(count=count, bytes=count_bytes, seconds=seconds)

    def describe(self, reading: Reading, part: Part) -> pb.GetReply:
        return pb.GetReply(
            positions=part.positions.astype(POSITION).tobytes(),
            sizes=part.sizes.tobytes(),
            checksums=self.store.index.checksum.take(part.slots).tobytes(),
            last=reading.done,
            wrong_sizes=reading.wrong_sizes,
            cut=reading.cut,
        )

    async def _flush(self, request: pb.FlushRequest, _: Caller) -> pb.FlushReply:
        return pb.FlushReply(synced=await self.store.flash.flush(_deadline(request, np.inf)))

    def _match(self, request: pb.KeysRequest) -> pb.MatchReply:
        count = self.store.match(digests := _digests(request), None, self._tag(request.model))
        last = count and self.store.index.find_one(digests[count - 1].tobytes())
        return pb.MatchReply(count=count, tip=self.store.admission.conversation_ends.is_end(last))

    def _offer(self, request: pb.OfferRequest) -> pb.OfferReply:
        lineage = unpack(
            "first_lineage", request.first_lineage or bytes(LINEAGE.itemsize), LINEAGE, 1
        )
        held = self.store.offer(digests := _digests(request), self._tag(request.model))
        retry_s, mode = self.store.admit(
            digests, held, lineage, continuing=request.continuing, copy=request.copy
        )
        return pb.OfferReply(
            mask=held.tobytes(), retry_ms=math.ceil(retry_s * 1000), mode=mode, clock=monotonic()
        )

    def _get_small(self, request: pb.GetSmallRequest) -> pb.GetSmallReply:
        if len(key := request.key) != KEY_BYTES:
            raise ProtocolError(f"key has {len(key)} bytes, not {KEY_BYTES}")
        if (found := self.store.read_small(key, request.size, self._tag(request.model))) is None:
            return pb.GetSmallReply(absent=True)
        return pb.GetSmallReply(data=found[0], checksum=found[1])

    def _delete(self, request: pb.DeleteRequest) -> pb.MaskReply:
        return _mask(self.store.delete(_digests(request), corrupt=request.corrupt))

    def _pin(self, request: pb.PinRequest) -> pb.MaskReply:
        if not request.seconds >= 0:
            raise ProtocolError(f"seconds must be 0 or more, not {request.seconds}")
        if len(request.client_id) > 32:
            raise ProtocolError("client_id is longer than 32 bytes")
        return _mask(self.store.pin(request.client_id, _digests(request), request.seconds))

    def _locate(self, request: pb.LocateRequest) -> pb.LocateReply:
        digests, index = _digests(request), self.store.index
        slots = self.store.visibility.find(digests)
        held = slots.astype(bool)
        if request.owned:
            # The policy learns from misses too, so it must not see those of other nodes.
            shown = np.logical_or(held, unpack("owned", request.owned, MASK, len(held)))
            spare = unpack("spare", request.spare or bytes(len(held)), MASK, len(held))
            if shown.any():
                self.store.match(digests[shown], spare[shown], self._tag(request.model))
        reply = pb.LocateReply(
            mask=held.tobytes(),
            checksums=index.checksum.take(slots).tobytes(),
            tips=self.store.admission.conversation_ends.are_ends(slots).tobytes(),
        )
        if request.origins:
            origins = index.origins(slots)
            reply.origins = origins.tobytes()
            tags = np.union1d(origins["writer"][held], index.models(slots[held]))[
                : protocol.MAX_COPIED_NAMES
            ]
            reply.names.extend(map(self.store.names.label, tags.tolist()))
        return reply

    def _drain(self, request: pb.DrainRequest) -> pb.HelloReply:
        self._node.draining = request.draining
        return self._greeting()

    def _greeting(self) -> pb.HelloReply:
        store = self.store
        reply = pb.HelloReply(
            put_bytes=store.put_bytes,
            max_block_bytes=store.max_block_bytes,
            weight=max(store.ram.space.size, sum(drive.size for drive in store.flash.drives)),
        )
        reply.MergeFrom(self._node)
        return reply

    def _stats(self, _: pb.StatsRequest) -> pb.StatsReply:
        store = self.store
        drives = [drive.stats() for drive in store.flash.drives]
        return pb.StatsReply(
            version=self._version,
            uptime_s=monotonic() - self._started,
            blocks=store.index.count,
            max_blocks=store.index.max_blocks,
            evicted_blocks=store.index.evicted_blocks,
            ram_bytes=store.ram.space.size,
            ram_used_bytes=store.ram.space.used,
            flash_bytes=sum(drive.size_bytes for drive in drives if not drive.fault),
            flash_used_bytes=sum(drive.used_bytes for drive in drives),
            unwritten_bytes=store.flash.unwritten_bytes,
            pinned_bytes=store.pins.bytes,
            lent_bytes=store.lent_bytes,
            drives=drives,
            node_id=self._node.node_id,
            draining=self._node.draining,
            tenant=self.tenant,
            admission=store.admission.stats(),
            orphaned_share=orphaned_share(store.index),
            refused_blocks=store.counters.refused_blocks,
            corrupt_blocks=store.counters.corrupt_blocks,
            cleared_blocks=store.eraser.cleared_blocks,
            expired_blocks=store.eraser.expired_blocks,
            max_age_s=store.eraser.max_age_s,
            models=self._models(),
            **asdict(store.counters.total()),
        )

    def _models(self) -> Iterator[pb.ModelStats]:
        counters, modes = self.store.counters, self.store.modes
        for model in counters.by_model | modes.settings:
            setting, traffic = modes.settings.get(model), counters.by_model.get(model, Traffic())
            name = self.store.names.label(model)
            if setting and not is_name(name):
                name = setting.label
            yield pb.ModelStats(name=name, mode=modes.of(model), **asdict(traffic))
        if counters.other != Traffic():
            yield pb.ModelStats(name=OTHER, mode=Mode.ON, **asdict(counters.other))


def _mask(mask: Array) -> pb.MaskReply:
    return pb.MaskReply(mask=mask.tobytes())


def _digests(request: Any) -> Array:
    return unpack("keys", request.keys, DIGEST)


def _deadline(request: Any, longest_s: float = protocol.MAX_WAIT_S) -> float:
    wait_s: float = (request.timeout_ms or _DEFAULT_WAIT_MS) / 1000
    return monotonic() + min(wait_s, longest_s)
