"""This node's part in a survey of the cluster's copies: it gives a sample, and keeps the result.

The sample is of the blocks with the lowest fingerprints, so every node picks the same blocks. A
fingerprint is not a key, and lets nobody read a block.
"""

import numpy as np

from kvstore.arrays import Mask
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_server.erasure.visibility import Visibility
from kvstore_server.index import Index, Rows
from kvstore_server.turns import in_turns
from kvstore_server.waiting import Clock

_SAMPLE_BLOCKS = 2048  # about as many are listed
_EVERY_S = 60.0
_HIGHEST = 2**64 - 1


class Sampler:
    def __init__(self, index: Index, visibility: Visibility) -> None:
        self._index, self._visibility = index, visibility

    async def sample(self) -> pb.SampleReply:
        index = self._index
        highest = _HIGHEST * _SAMPLE_BLOCKS // max(index.count, _SAMPLE_BLOCKS)

        def low(rows: Rows) -> Mask:
            return (index.fingerprint[rows] <= np.uint64(highest)) & index.alive(rows)

        prints = bytearray()
        async for found in in_turns(index.scan(low)):
            # Clients choose keys, so any number of them may be low.
            slots = found[: max(4 * _SAMPLE_BLOCKS - len(prints) // 8, 0)]
            served = self._visibility.find(index.digests(slots)) != 0
            prints += index.fingerprint[slots[served]].tobytes()
        return pb.SampleReply(fingerprints=bytes(prints), highest=highest)


class Surveys:
    def __init__(self, clock: Clock) -> None:
        self._clock, self._result = clock, pb.Survey()
        self._sampled_at = self._surveyed_at = clock()

    @property
    def is_due(self) -> bool:
        """It stays so only until one client begins a survey, so the others make none."""
        return self._clock() - self._sampled_at >= _EVERY_S

    def note_sample(self) -> None:
        self._sampled_at = self._clock()

    def note(self, result: pb.Survey) -> None:
        self._result, self._surveyed_at = result, self._clock()

    def last_result(self) -> pb.Survey:
        result = self._result
        age_s = self._clock() - self._surveyed_at
        return pb.Survey(blocks=result.blocks, short_blocks=result.short_blocks, age_s=age_s)
