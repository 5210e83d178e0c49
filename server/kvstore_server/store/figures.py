"""Gathers a Store's figures from its parts."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import islice

import numpy as np

from kvstore.arrays import Array, Positions, total
from kvstore.caches import MAX_UNDESCRIBED
from kvstore.modes import Mode
from kvstore.names import OTHER, UNKNOWN, Names, is_name
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_server.admission.control import Admission
from kvstore_server.blocks.loans import Loans
from kvstore_server.blocks.pins import Pins
from kvstore_server.blocks.states import BlockStates
from kvstore_server.cluster.participant import Participant
from kvstore_server.erasure.descriptions import Descriptions
from kvstore_server.erasure.eraser import Eraser
from kvstore_server.erasure.modes import Modes
from kvstore_server.erasure.visibility import Visibility
from kvstore_server.eviction.tree import orphaned_share
from kvstore_server.flash import Flash
from kvstore_server.index import CacheTotals
from kvstore_server.keeping.keeps import Keeps
from kvstore_server.ram import Arena
from kvstore_server.store.counters import MAX_MODELS, Counters, Traffic
from kvstore_server.store.write import PutHandler
from kvstore_server.waiting import Clock


@dataclass(eq=False, kw_only=True)
class Figures:
    node: pb.HelloReply
    states: BlockStates
    arena: Arena
    flash: Flash
    pins: Pins
    loans: Loans
    keeps: Keeps
    admission: Admission
    puts: PutHandler
    eraser: Eraser
    visibility: Visibility
    cluster: Participant
    counters: Counters
    modes: Modes
    names: Names
    descriptions: Descriptions
    clock: Clock
    started: float

    def read(self, *, small: bool) -> pb.StatsReply:
        """A copy of them all. `small` is `Store.is_small`."""
        index, arena = self.states.index, self.arena
        drives = [drive.stats() for drive in self.flash.drives]
        cluster, totals = self.cluster.stats(), index.sources.by_cache()
        cluster.unconfirmed_blocks = self.visibility.count_unconfirmed()
        # In stripes, any parent may be elsewhere.
        striped = self.flash.siblings.shards or (small and len(cluster.members) > 1)
        return pb.StatsReply(
            node_id=self.node.node_id,
            host_id=self.node.host_id,
            draining=self.node.draining,
            uptime_s=self.clock() - self.started,
            blocks=index.count,
            max_blocks=index.max_blocks,
            evicted_blocks=self.states.evicted_blocks,
            ram_bytes=arena.size,
            ram_used_bytes=arena.space.used,
            flash_bytes=sum(drive.size_bytes for drive in drives if not drive.fault),
            flash_used_bytes=sum(drive.used_bytes for drive in drives),
            unwritten_bytes=self.states.queued_bytes,
            pinned_bytes=self.pins.bytes,
            lent_bytes=self.loans.bytes,
            kept_bytes=self.keeps.kept_bytes,
            keep_quota_bytes=self.keeps.quota_bytes,
            drives=drives,
            admission=self.admission.stats(),
            orphaned_share=0 if striped else orphaned_share(index),
            refused_blocks=self.puts.refused_blocks,
            corrupt_blocks=self.eraser.corrupt_blocks,
            cleared_blocks=self.eraser.cleared_blocks,
            expired_blocks=self.visibility.expired_blocks,
            max_age_s=self.visibility.max_age_s,
            models=self._model_stats(totals),
            caches=self._cache_stats(totals),
            cluster=cluster,
            **asdict(self.counters.total()),
        )

    def _model_stats(self, totals: CacheTotals) -> Iterator[pb.ModelStats]:
        counters, modes = self.counters, self.modes
        models, which = np.unique(totals.models, return_inverse=True)
        held = np.bincount(which, totals.bytes, len(models)).astype(np.int64)
        # After a restart, a model may have blocks although no call has named it.
        largest = models[_largest(held * ((models != 0) & (models != UNKNOWN)), MAX_MODELS)]
        listed = dict.fromkeys([*counters.by_model, *largest.tolist()])
        listed = dict.fromkeys([*islice(listed, MAX_MODELS), *modes.settings])
        rows = np.isin(models, list(listed))
        held_by_model = dict(zip(models[rows].tolist(), held[rows].tolist(), strict=True))
        for model in listed:
            name = self.names.label(model)
            if not is_name(name) and model in modes.settings:  # a setting never forgets its name
                name = modes.settings[model].label
            yield pb.ModelStats(
                name=name,
                mode=modes.of(model),
                held_bytes=held_by_model.get(model, 0),
                **asdict(counters.by_model.get(model, Traffic())),
            )
        if (rest := int(held[~rows].sum())) or counters.other != Traffic():
            yield pb.ModelStats(name=OTHER, mode=Mode.ON, held_bytes=rest, **asdict(counters.other))

    def _cache_stats(self, totals: CacheTotals) -> Iterator[pb.CacheStats]:
        described, others = self.descriptions.by_cache(), totals.bytes + (totals.hits > 0)
        places = {cache: totals.place_of(*cache) for cache in described}
        for place in places.values():
            others[place] = 0
        for row in _largest(others, MAX_UNDESCRIBED).tolist():
            places[totals.models.item(row), totals.tags.item(row)] = slice(row, row + 1)
        for (model, tag), place in places.items():
            descriptions = described.get((model, tag), [])
            yield pb.CacheStats(
                model=descriptions[0].model if descriptions else self.names.label(model),
                tag=tag,
                blocks=total(totals.blocks[place]),
                held_bytes=total(totals.bytes[place]),
                hits=total(totals.hits[place]),
                descriptions=descriptions,
            )


def _largest(values: Array, count: int) -> Positions:
    """Where the largest are, without any that is 0."""
    rows = values.nonzero()[0]
    return rows if len(rows) <= count else rows[values[rows].argpartition(-count)[-count:]]
