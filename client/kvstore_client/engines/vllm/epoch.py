"""The *epoch*: the part of each key that names the engine's weights, which can change as it runs.

    verified ---- a pause, a sleep, a reset of a cache or a call to the workers -> unverified
    unverified -- a request needs the model, so each worker hashes its weights --> verified

That round of hashing is a *check*. Checks are numbered, so that a late answer to an old one is not
taken for the latest. Nothing is looked up or saved while the epoch is unverified.

vLLM keeps its own prefix cache across an update. Blocks computed on top of those would mix old and
new weights, and must not reach other engines. So after a change, this engine uses a private name
until its cache has been empty.
"""

import uuid
from typing import Any

from kvstore_client.engines.identity import digest
from kvstore_client.engines.vllm.messages import WorkerReport
from kvstore_client.engines.vllm.metrics import logger


class Epoch:
    def __init__(self, pool: Any, workers: int) -> None:
        self.check = 0  # the latest check that the workers were asked for
        self._needed_check = 0  # the check that would verify the epoch
        self._unanswered: set[int] = set()  # the ranks that have yet to answer that one
        self._pool = pool
        self._weights = dict.fromkeys(range(workers), "")  # by rank; empty if never changed
        self._shared_name = self._private_name = ""
        self._changed_at = 0  # the first step with the present weights
        self._empty_at = 0  # the last step that began with nothing in the engine's cache

    @property
    def name(self) -> str | None:
        """None while unverified."""
        if self._unanswered:
            return None
        return self._shared_name if self._empty_at >= self._changed_at else self._private_name

    def mark_unverified(self) -> None:
        self._needed_check += 1
        self._unanswered = set(self._weights)

    def before_admission(self, step: int) -> None:
        """A request is about to be given blocks in this step."""
        self.before_forward()
        if not self._pool.get_usage() and not len(self._pool.cached_block_hash_to_block):
            self._empty_at = step

    def before_forward(self) -> None:
        """Only now are the workers asked, since a sleeping engine cannot read its weights."""
        self.check = self._needed_check

    def receive(self, report: WorkerReport) -> None:
        for answer in report.weights:
            if answer.name != self._weights[answer.rank]:
                self._change(answer.rank, answer.name, answer.step)
            if answer.check == self._needed_check:
                self._unanswered.discard(answer.rank)
        if self._needed_check in report.outdated_checks:
            self.mark_unverified()

    def _change(self, rank: int, name: str, step: int) -> None:
        if step > self._changed_at:
            logger.info("kvstore: the weights have changed, and so have this engine's keys")
            if step > self._empty_at:
                logger.warning(
                    "kvstore: this engine shares nothing until its prefix cache is reset"
                )
        self._weights[rank], self._changed_at = name, max(self._changed_at, step)
        self._shared_name = digest(self._weights) if any(self._weights.values()) else ""
        self._private_name = uuid.uuid4().hex
