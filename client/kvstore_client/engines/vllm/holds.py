"""Keeps the engine from reusing blocks while they are being saved.

A hold is a reference in vLLM's block pool. It outlasts whatever else happens to the block: its
request ending or being preempted, or a window sliding past it.
"""

from dataclasses import dataclass
from typing import Any

from kvstore_client.engines.vllm.messages import Saved, Transfer


@dataclass
class _SaveHold:
    save: Transfer
    blocks: list[Any]
    workers: int  # that have not finished
    whole: bool = True  # each worker that has finished stored all of its share


class SaveHolds:
    def __init__(self, pool: Any, workers: int) -> None:
        self._pool = pool
        self._workers = workers
        self._holds: dict[int, _SaveHold] = {}

    def __bool__(self) -> bool:
        return bool(self._holds)

    def take(self, save: Transfer) -> None:
        blocks = [self._pool.blocks[block] for part in save.blocks for block in part.ids]
        self._pool.touch(blocks)
        self._holds[save.number] = _SaveHold(save, blocks, self._workers)

    def release(self, saved: Saved) -> tuple[Transfer, bool] | None:
        """One worker has finished. After the last, gives the save and whether all was stored."""
        if (hold := self._holds.get(saved.number)) is None:
            return None
        hold.workers, hold.whole = hold.workers - 1, hold.whole and saved.whole
        if hold.workers:
            return None
        # Tail first, which is the order in which the pool should evict them.
        self._pool.free_blocks(reversed(self._holds.pop(saved.number).blocks))
        return hold.save, hold.whole

    def release_local(self) -> None:
        """Waits for the saves that run in this process, and releases them without a report."""
        for number, hold in list(self._holds.items()):
            if hold.save.running and self._workers == 1:
                self.release(Saved(number, whole=hold.save.running.exception() is None))

    def will_free_blocks(self) -> bool:
        return any(block.ref_cnt == 1 for hold in self._holds.values() for block in hold.blocks)
