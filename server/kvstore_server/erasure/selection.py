"""The blocks that a clear is for."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from kvstore.arrays import Array, among
from kvstore.names import UNKNOWN
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_server.index import Index


@dataclass(frozen=True, eq=False)
class Selection:
    """Each array has sorted tags, and an empty one allows any."""

    models: Array
    salts: Array
    writers: Array

    @classmethod
    def of(cls, request: pb.ClearRequest) -> Self:
        # A block whose source the index had no room for might be from any model or writer.
        models, writers = (
            [*tags, UNKNOWN] * bool(tags) for tags in (request.models, request.writers)
        )
        return cls(*(np.unique(np.array(t, np.uint32)) for t in (models, request.salts, writers)))

    def covers(self, models: Array, salts: Array, writers: Array) -> Array:
        covered = np.ones(len(models), bool)
        for tags, wanted in (models, self.models), (salts, self.salts), (writers, self.writers):
            if len(wanted):
                covered &= among(tags, wanted)
        return covered

    def covers_slots(self, index: Index, slots: Array | slice) -> Array:
        return self.covers(index.models(slots), index.salt[slots], index.writers(slots))
