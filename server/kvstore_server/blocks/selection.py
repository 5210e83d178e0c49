"""Which blocks a clear is for."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Self

import numpy as np

from kvstore.arrays import Lineage, Mask, among
from kvstore.keys import follows_another
from kvstore.names import UNKNOWN
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_server.index import Index, Rows, Tags


@dataclass(frozen=True, eq=False)
class Selection:
    """Each array has sorted tags, and an empty one allows any."""

    models: Tags
    salts: Tags
    writers: Tags
    _: KW_ONLY
    followers: bool = False  # a block that follows another in its prompt counts as the writers'
    absent_followers: bool = False  # the same, but only on a drive that is away

    @classmethod
    def of(cls, request: pb.ClearRequest) -> Self:
        models, salts, writers = [*request.models], [*request.salts], [*request.writers]
        # A block whose source the index had no number for might be from any model or writer.
        models, writers = ([*tags, UNKNOWN] if tags else [] for tags in (models, writers))
        tags = (np.unique(np.array(each, np.uint32)) for each in (models, salts, writers))
        return cls(*tags, followers=request.followers, absent_followers=request.absent_followers)

    def as_request(self) -> pb.ClearRequest:
        models, salts, writers = (tags.tolist() for tags in (self.models, self.salts, self.writers))
        return pb.ClearRequest(
            models=models, salts=salts, writers=writers, followers=self.followers
        )

    def for_absent_drives(self, *, with_opaque: bool) -> Self:
        """Nobody can look at their blocks, so it covers those that would be in doubt."""
        wide = self.with_opaque() if with_opaque else self
        return replace(wide, followers=self.followers or self.absent_followers)

    def with_opaque(self) -> Self:
        """It also covers the blocks whose salt is not known."""
        salts = np.union1d(self.salts, np.uint32(UNKNOWN)) if len(self.salts) else self.salts
        return replace(self, salts=salts)

    def covers(self, lineage: Lineage, writers: Tags | int) -> Mask:
        following = self.followers and follows_another(lineage["parent"], lineage["depth"])
        each_writer = np.broadcast_to(writers, len(lineage))
        return self._covers(lineage["model"], lineage["salt"], each_writer, following)

    def covers_slots(self, index: Index, slots: Rows) -> Mask:
        following = self.followers and index.follows_another(slots)
        return self._covers(index.models(slots), index.salt[slots], index.writers(slots), following)

    def of_any_writer(self) -> Self:
        return replace(self, writers=self.writers[:0])

    def _covers(self, models: Tags, salts: Tags, writers: Tags, following: Mask | bool) -> Mask:
        covered = np.ones(len(models), bool)
        for tags, wanted in (models, self.models), (salts, self.salts):
            if len(wanted):
                covered &= among(tags, wanted)
        if len(self.writers):
            covered &= among(writers, self.writers) | following
        return covered


EVERY_BLOCK = Selection.of(pb.ClearRequest())
