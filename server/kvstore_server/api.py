"""The contract's calls: each checks its request, calls the Store, and packs the reply.

All lanes share them. The rules are the Store's.
"""

import logging
import math
from collections.abc import Awaitable, Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from kvstore import Keys, ProtocolError, protocol
from kvstore.arrays import Checksums, Mask, Sizes
from kvstore.keys import DIGEST, KEY_BYTES, LINEAGE
from kvstore.modes import MODES, Mode
from kvstore.names import MAX_NAME
from kvstore.protocol import (
    CHECKSUM,
    MASK,
    SIZE,
    SMALL_BYTES,
    Method,
    unpack,
)
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.views import Views
from kvstore_server import checks
from kvstore_server.admission.control import Caller
from kvstore_server.attention.attender import Attender
from kvstore_server.blocks.selection import Selection
from kvstore_server.flash.format.layout import DATA
from kvstore_server.store import Get, Put, Receiver, SmallPut, Store, when_sent

log = logging.getLogger(__name__)


class Api:
    def __init__(
        self,
        store: Store,
        node: pb.HelloReply,
        tenant: str = "",
        unused_folders: Sequence[Path] = (),
        folder_on: Callable[[Path], Path] = Path,
    ) -> None:
        """One tenant's. `node` is the part of Hello that is the same for all, and they share it.

        `unused_folders` may have this tenant's blocks, but no Store has them open. `folder_on`
        gives the tenant's folder on a drive.
        """
        self._store, self.node, self._tenant = store, node, tenant
        self._unused_folders, self._folder_on = unused_folders, folder_on
        self._version = version("llm-kvstore")
        # The methods that answer at once, with one message.
        self.instant: dict[Method, Callable[[Any], Any]] = {
            protocol.HELLO: self.hello,
            protocol.MATCH: self._match,
            protocol.CONTAINS: lambda request: _mask(
                store.lookups.contains(checks.digests(request))
            ),
            protocol.OFFER: self._offer,
            protocol.PREFETCH: lambda request: _mask(
                store.lookups.prefetch(checks.digests(request))
            ),
            protocol.GET_SMALL: self._get_small,
            protocol.DELETE: self._delete,
            protocol.PIN: self._pin,
            protocol.LOCATE: self._locate,
            protocol.SCAN: self._scan,
            protocol.DRAIN: self._drain,
            protocol.SYNC: self._sync,
            protocol.HINTS: self._hints,
            protocol.LIST_KEEPS: lambda _: store.list_keeps(),
            protocol.LIST_KEPT: lambda r: store.list_kept(r.name, r.version, r.start),
            protocol.TRACE: store.trace,
            protocol.DESCRIBE: self._describe,
        }
        # Those that answer with one message too, but may wait, or need to know who calls.
        self.awaited: dict[Method, Callable[[Any, Caller], Awaitable[Any]]] = {
            protocol.ESTIMATE: self._estimate,
            protocol.FLUSH: self._flush,
            protocol.STATS: self._stats,
            protocol.CLEAR: self._clear,
            protocol.APPLY: self._apply,
            protocol.SAMPLE: lambda *_: store.sample(),
            protocol.SET_MODE: self._set_mode,
            protocol.FORGET_DRIVE: self._forget_drive,
            protocol.KEEP: self._keep,
            protocol.RELEASE: self._release,
            protocol.ATTEND: Attender(store).attend,
        }
        # Get and Put carry bytes, which each lane moves in its own way, with the methods below.

    def hello(self, request: pb.HelloRequest) -> pb.HelloReply:
        checks.hello(request, self.node)
        for counts in request.matches:
            model = self._store.tag(counts.model)
            self._store.lookups.count_match(model, counts.matched_blocks, counts.unmatched_blocks)
        if page := request.traced:
            self._store.trace_matches(page)
        reply = self._greeting()
        if request.client_id:  # a probe has none, and looks for any change in the reply
            reply.clock = self._store.clock()
        if not request.run_id:
            reply.MergeFrom(self._store.standing())
        return reply

    def parse_put(self, request: pb.PutRequest, *, verify: bool = False) -> Put:
        return checks.put(request, self._store.tag, verify=verify)

    async def put(self, put: Put, receive: Receiver, caller: Caller) -> pb.PutReply:
        result = await self._store.put(put, receive, caller)
        return pb.PutReply(
            mask=result.stored.tobytes(),
            retry_ms=math.ceil(result.retry_s * 1000),
            mode=result.mode,
            before_parent=result.before_parent,
            clock=self._store.clock(),
            overtaken=result.overtaken,
        )

    async def put_small(
        self, request: pb.PutRequest, read: Callable[[int], Awaitable[bytes]], caller: Caller
    ) -> pb.PutReply | None:
        """None unless it is a put of one block that is worth receiving before it is admitted.

        `read` gives so many bytes of the payload: the block, and then its checksum.
        """
        size = int.from_bytes(sizes := request.sizes, "little")
        if len(sizes) != SIZE.itemsize or not 0 < size <= SMALL_BYTES:
            return None
        store, key, lineage = self._store, request.keys, request.lineage
        began = when_sent(request.offered_at, store.clock())
        payload = await read(size + CHECKSUM.itemsize)
        block, checksum = memoryview(payload)[:size], payload[size:]
        usual = not (request.admitted or request.copy or request.born)
        if usual and len(key) == KEY_BYTES and len(lineage) == LINEAGE.itemsize:
            store.tag(request.model)  # which learns its name
            origin = store.tag(request.writer), began, request.continuing, caller
            put = SmallPut(key, lineage, block, checksum, *origin, checks.cache_tag(request))
            if store.put_small(put):
                return pb.PutReply(mask=b"\1", clock=store.clock())

        async def receive(views: Views) -> Checksums:
            views[0][:] = block
            return np.frombuffer(checksum, CHECKSUM)

        request.offered_at = began
        return await self.put(self.parse_put(request), receive, caller)

    def get(self, request: pb.GetRequest, caller: Caller, *, verify: bool = False) -> Get:
        store, keys, sizes = self._store, request.keys, request.sizes
        model = store.tag(request.model)
        if (
            (len(keys), len(sizes)) == (KEY_BYTES, SIZE.itemsize)
            and not (verify or request.borrow or request.earlier_keys or caller.over_link)
            and (single := store.get_single(keys, int.from_bytes(sizes, "little"), model))
        ):
            return single
        digests = checks.digests(request)
        return store.get(
            digests,
            timeout_s=checks.timeout_s(request),
            sizes=unpack("sizes", sizes, SIZE, len(digests)) if sizes else None,
            earlier=unpack("earlier_keys", request.earlier_keys, DIGEST),
            caller=caller,
            model=model,
            borrow=request.borrow,
            tentative=request.tentative,
            verify=verify,
        )

    def _match(self, request: pb.KeysRequest) -> pb.MatchReply:
        count, tip = self._store.lookups.match(
            checks.digests(request), self._store.tag(request.model)
        )
        return pb.MatchReply(count=count, tip=tip)

    def _locate(self, request: pb.LocateRequest) -> pb.LocateReply:
        store, digests = self._store, checks.digests(request)
        owned = unpack("owned", request.owned, MASK, len(digests)) if request.owned else None
        spare = checks.optional("spare", request.spare, MASK, len(digests))
        found = store.lookups.locate(
            digests, owned, spare, store.tag(request.model), share=request.share
        )
        reply = pb.LocateReply(
            mask=found.stored.tobytes(),
            tips=found.ends_conversation.tobytes(),
            short_of_headroom=request.share and store.short_of_headroom,
            small=store.is_small,
        )
        if not request.no_checksums:
            reply.checksums = found.checksums.tobytes()
        if request.share and (traced_at := store.trace_share()):
            reply.traced_at = traced_at
        if request.continuing:
            store.lookups.expect(digests)
        if request.offered:
            ours = found.stored | unpack("offered", request.offered, MASK, len(digests))
            reply.clock = store.offer_if_open(digests[ours], store.tag(request.model))
            if 1 in reply.mask:
                reply.born = found.born.tobytes()
        if request.origins:
            origins, names = store.listings.origins(digests)
            reply.origins, reply.caches = protocol.pack_origins(origins)
            reply.names.extend(names)
        return reply

    async def _estimate(self, request: pb.KeysRequest, caller: Caller) -> pb.EstimateReply:
        count, count_bytes, seconds = self._store.lookups.estimate(checks.digests(request), caller)
        return pb.EstimateReply(count=count, bytes=count_bytes, seconds=seconds)

    def _get_small(self, request: pb.GetSmallRequest) -> pb.GetSmallReply:
        key = checks.key(request)
        found = self._store.get_small(key, request.size, self._store.tag(request.model))
        if found is None:
            return pb.GetSmallReply(absent=True)
        block, checksum = found
        return pb.GetSmallReply(data=block, checksum=checksum)

    def _pin(self, request: pb.PinRequest) -> pb.MaskReply:
        if not request.seconds >= 0:  # NaN fails this too
            raise ProtocolError(f"seconds must be 0 or more, not {request.seconds}")
        if len(request.client_id) > 32:
            raise ProtocolError("client_id is longer than 32 bytes")
        return _mask(self._store.pin(request.client_id, checks.digests(request), request.seconds))

    def _offer(self, request: pb.OfferRequest) -> pb.OfferReply:
        result, offered_at = self._store.offer(
            checks.digests(request),
            checks.optional("first_lineage", request.first_lineage, LINEAGE, 1),
            self._store.tag(request.model),
            continuing=request.continuing,
            copy=request.copy,
            mixed=request.mixed,
        )
        return pb.OfferReply(
            mask=result.stored.tobytes(),
            retry_ms=math.ceil(result.retry_s * 1000),
            mode=result.mode,
            clock=offered_at,
        )

    def _delete(self, request: pb.DeleteRequest) -> pb.MaskReply:
        digests, erasure_id = checks.digests(request), checks.erasure_id(request)
        return _mask(self._store.delete(digests, corrupt=request.corrupt, erasure_id=erasure_id))

    async def _flush(self, request: pb.FlushRequest, _: Caller) -> pb.FlushReply:
        flush = self._store.flush_deletes if request.deletes_only else self._store.flush
        synced = await flush(timeout_s=checks.timeout_s(request, math.inf))
        return pb.FlushReply(synced=synced, record_digest=self._store.record_digest())

    async def _stats(self, *_: object) -> pb.StatsReply:
        reply = self._store.stats()
        reply.version, reply.tenant = self._version, self._tenant
        return reply

    def _describe(self, request: pb.DescribeRequest) -> pb.DescribeReply:
        return pb.DescribeReply(refusal=self._store.describe(checks.descriptions(request)))

    def _scan(self, request: pb.ScanRequest) -> pb.ScanReply:
        if not request.HasField("clear"):
            return _page(*self._store.listings.scan(request.cursor))
        checks.clear(request.clear)
        page = self._store.listings.scan_for(Selection.of(request.clear), request.cursor)
        reply = _page(page.keys, page.sizes, page.cursor)
        reply.selected, reply.writers = page.selected.tobytes(), page.writers.tobytes()
        reply.names.extend(page.labels)
        return reply

    def _drain(self, request: pb.DrainRequest) -> pb.HelloReply:
        self.node.draining = request.draining
        return self._greeting()

    def _sync(self, request: pb.SyncRequest) -> pb.SyncReply:
        checks.sync(request)
        reply = self._store.sync(request)
        reply.hello.CopyFrom(self.hello(pb.HelloRequest(protocol=protocol.VERSION)))
        return reply

    def _hints(self, request: pb.HintsRequest) -> pb.HintsReply:
        checks.hints(request.keep)
        return self._store.hints(request)

    async def _apply(self, request: pb.ApplyRequest, _: Caller) -> pb.ApplyReply:
        checks.hints(request.hints)
        done = await self._store.apply(request.hints, timeout_s=checks.timeout_s(request))
        return pb.ApplyReply(done=done)

    async def _clear(self, request: pb.ClearRequest, _: Caller) -> pb.ClearReply:
        store, label = self._store, self._store.label
        checks.clear(request)
        selection, timeout_s = Selection.of(request), request.timeout_ms / 1000
        if request.dry_run:
            report = await store.preview(selection)
        else:
            report = await store.clear(
                selection, timeout_s=timeout_s, erasure_id=checks.erasure_id(request)
            )
            log.info("cleared %d blocks", report.blocks.total())
        return pb.ClearReply(
            blocks=report.blocks.total(),
            bytes=report.bytes.total(),
            sources=[
                pb.SourceStats(
                    model=label(model),
                    writer=label(writer),
                    blocks=report.blocks[model, writer],
                    bytes=count_bytes,
                )
                for (model, writer), count_bytes in report.bytes.most_common(
                    protocol.MAX_LISTED_SOURCES
                )
            ],
            opaque_models=map(
                label, sorted(report.opaque_models)[: protocol.MAX_LISTED_SOURCES // 8]
            ),
            erased=report.erased,
            held_blocks=report.held_blocks,
            failed_drives=store.failed_drives(),
            absent_drives=store.absent_drives(),
            unused_folders=[str(f) for f in self._unused_folders if (f / DATA).exists()],
        )

    async def _forget_drive(self, request: pb.ForgetDriveRequest, _: Caller) -> pb.ForgetDriveReply:
        drive = Path(request.drive)
        names = {str(drive), str(self._folder_on(drive))}
        forgotten, saved = await self._store.forget_drives(names)
        for name in forgotten:
            log.info("drive %r is gone for good", name)
        absent = self._store.absent_drives()
        return pb.ForgetDriveReply(forgotten=forgotten, saved=saved, absent_drives=absent)

    async def _set_mode(self, request: pb.SetModeRequest, _: Caller) -> pb.SetModeReply:
        if request.mode not in MODES:
            raise ProtocolError(f"mode must be one of {', '.join(MODES)}")
        if not 0 < len(request.model) <= MAX_NAME:
            raise ProtocolError(f"model must have 1 to {MAX_NAME} characters")
        saved, in_use = await self._store.set_mode(request.model, Mode(request.mode))
        log.info("model %r is now %s", request.model, request.mode)
        return pb.SetModeReply(saved=saved, in_use=in_use)

    async def _keep(self, request: pb.KeepRequest, _: Caller) -> pb.KeepReply:
        checks.keep(request)
        return await self._store.keep(
            request.keep, checks.digests(request), timeout_s=checks.timeout_s(request)
        )

    async def _release(self, request: pb.ReleaseRequest, _: Caller) -> pb.ReleaseReply:
        versions = range(request.oldest_version, (request.newest_version or 2**64) + 1)
        return await self._store.release(
            request.name, versions, timeout_s=checks.timeout_s(request)
        )

    def _greeting(self) -> pb.HelloReply:
        store = self._store
        reply = pb.HelloReply(
            put_bytes=store.put_bytes,
            max_block_bytes=store.max_block_bytes,
            weight=store.capacity_bytes,
            takes_descriptions=True,
        )
        reply.MergeFrom(self.node)
        return reply


def _page(keys: Keys, sizes: Sizes, cursor: int) -> pb.ScanReply:
    return pb.ScanReply(
        keys=bytes(keys), sizes=sizes.tobytes(), lineage=keys.lineage.tobytes(), cursor=cursor
    )


def _mask(mask: Mask) -> pb.MaskReply:
    return pb.MaskReply(mask=mask.tobytes())
