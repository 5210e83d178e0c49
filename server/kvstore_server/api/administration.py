"""The calls by which an operator lists, clears and switches off a Store's blocks."""

import asyncio
import logging
from collections.abc import Sequence
from pathlib import Path
from time import monotonic

from kvstore import ProtocolError
from kvstore.modes import MODES, Mode
from kvstore.names import MAX_NAME
from kvstore.protocol import MAX_KEYS
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_server.admission.control import Caller
from kvstore_server.erasure.eraser import Selection
from kvstore_server.flash.format.layout import DATA
from kvstore_server.store import Store

log = logging.getLogger(__name__)

_MOST_LISTED = 512  # their names must fit in a frame


class Administration:
    def __init__(self, store: Store, unused_folders: Sequence[Path]) -> None:
        self._store, self._unused_folders = store, unused_folders

    def scan(self, request: pb.ScanRequest) -> pb.ScanReply:
        index = self._store.index
        end = max((part.stop for part in index.stretches()), default=0)
        stop = min(request.cursor + MAX_KEYS, end)
        slots = index.alive(slice(request.cursor, stop)).nonzero()[0] + request.cursor
        return pb.ScanReply(
            keys=index.digests(slots).tobytes(),
            sizes=index.size[slots].tobytes(),
            lineage=index.lineage(slots).tobytes(),
            cursor=stop if stop < end else 0,
        )

    async def clear(self, request: pb.ClearRequest, _: Caller) -> pb.ClearReply:
        store, label = self._store, self._store.names.label
        named = len(request.models) + len(request.salts) + len(request.writers)
        if request.everything == bool(named):
            raise ProtocolError("a clear takes models, salts or writers, or else `everything`")
        if named > MAX_KEYS:
            raise ProtocolError(f"a clear has {named} tags; the limit is {MAX_KEYS}")
        selection = Selection.of(request)
        if request.dry_run:
            outcome = await store.eraser.survey(selection)
        else:
            outcome = await store.eraser.clear(selection, monotonic() + request.timeout_ms / 1000)
            log.info("cleared %d blocks", outcome.blocks.total())
        return pb.ClearReply(
            blocks=outcome.blocks.total(),
            bytes=outcome.bytes.total(),
            sources=[
                pb.SourceStats(
                    model=label(model),
                    writer=label(writer),
                    blocks=outcome.blocks[model, writer],
                    bytes=count_bytes,
                )
                for (model, writer), count_bytes in outcome.bytes.most_common(_MOST_LISTED)
            ],
            opaque_models=map(label, sorted(outcome.opaque_models)[: _MOST_LISTED // 8]),
            erased=outcome.erased,
            held_blocks=outcome.held_blocks,
            failed_drives=[str(drive.files.folder) for drive in store.flash.drives if drive.fault],
            unused_folders=[str(f) for f in self._unused_folders if (f / DATA).exists()],
        )

    async def set_mode(self, request: pb.SetModeRequest, _: Caller) -> pb.SetModeReply:
        store = self._store
        if request.mode not in MODES:
            raise ProtocolError(f"mode must be one of {', '.join(MODES)}")
        if not 0 < len(request.model) <= MAX_NAME:
            raise ProtocolError(f"model must have 1 to {MAX_NAME} characters")
        model = store.names.learn(request.model)
        store.modes.set(store.names.label(model), Mode(request.mode))
        log.info("model %r is now %s", request.model, request.mode)
        saved = await asyncio.shield(store.state_file.save())
        return pb.SetModeReply(saved=saved, in_use=model in store.counters.by_model)
