"""The part of each key that follows the engine's weights, which can change while it runs.

    known ----- the caches are reset, or a worker sees an update -----> in doubt
    in doubt -- a request needs the model, so each worker hashes its weights --> known

Nothing is looked up, loaded or saved while it is in doubt.
"""

import uuid
from typing import Any

from kvstore_client.engines.identity import digest
from kvstore_client.engines.vllm.messages import Report
from kvstore_client.engines.vllm.metrics import logger


class Epoch:
    def __init__(self, pool: Any, workers: int) -> None:
        self.check = 0  # the number of the last one that the workers were asked for
        self._needed = 0
        self._pool = pool
        self._workers = workers
        self._answers: dict[int, str] = {}  # to the needed check, by rank
        self._known = True
        self._weights = ""  # empty for those that the engine started with
        self._name = ""

    @property
    def name(self) -> str | None:
        """None while in doubt."""
        if not self._known:
            return None
        if self._name != self._weights and self._cache_is_empty():
            self._name = self._weights
        return self._name

    def doubt(self) -> None:
        self._needed, self._known = self._needed + 1, False
        self._answers.clear()

    def settle_soon(self) -> None:
        """Call this when the model is about to run. A sleeping engine cannot read its weights."""
        self.check = self._needed

    def receive(self, report: Report) -> None:
        self._answers |= {w.rank: w.name for w in report.weights if w.check == self._needed}
        if not self._known and len(self._answers) == self._workers:
            self._settle(digest(self._answers) if any(self._answers.values()) else "")
        if self._needed in report.updated_since:
            self.doubt()

    def _settle(self, weights: str) -> None:
        self._known = True
        if weights != self._weights:
            # The engine's own cache may hold blocks from the old weights, and would save them. So
            # until that has been emptied, it uses keys that no other engine has.
            self._weights, self._name = weights, uuid.uuid4().hex
            logger.info("kvstore: the weights have changed, and so have this engine's keys")

    def _cache_is_empty(self) -> bool:
        return not self._pool.get_usage() and not len(self._pool.cached_block_hash_to_block)
