"""Where a batch's blocks are. Their owners are asked first, and the rest only if there is need."""

from collections.abc import Iterator
from time import monotonic

import numpy as np

from kvstore import Keys, protocol
from kvstore.arrays import Array
from kvstore.modes import Mode
from kvstore.protocol import CHECKSUM, ORIGIN
from kvstore_client.asking import Located, Question, locating, masking
from kvstore_client.cluster.jobs import Job, ask_each, wait_for_one
from kvstore_client.cluster.members import View
from kvstore_client.cluster.peer import Peer
from kvstore_client.deadline import Deadline

# Once an owner has said no, the other nodes get this share of the call's time to say yes.
_PATIENCE = 1 / 8
BRIEF_S = 0.02  # for an answer that may not be needed
_LAST = np.int32(1 << 30)


class Lookup:
    """Its arrays have a row for each key and a column for each candidate.

    `cells` are indexes into them when flattened, in the order of their rows.
    """

    def __init__(
        self,
        view: View,
        keys: Keys,
        replicas: int,
        deadline: Deadline,
        *,
        everyone: bool = False,
        use: bool = False,
        cached: int = 0,
        origins: bool = False,
    ) -> None:
        """`everyone` is asked at once where misses are usual, and says where conversations end.

        With `use`, they take this as a match, of which the caller has the first `cached` blocks.
        `origins`, and checksums, are for copying.
        """
        self.view, self.keys, self.replicas = view, keys, replicas
        self.candidates = view.candidates(keys.lineage["route"], replicas)
        self.width: int = self.candidates.shape[1]
        shape = self.candidates.shape
        self.held: Array = np.zeros(shape, bool)
        self.replied: Array = np.zeros(shape, bool)
        self._tips = np.zeros(shape, bool)
        if origins:
            self.checksums, self.origins = np.zeros(shape, CHECKSUM), np.zeros(shape, ORIGIN)
        self.ranks: Array = np.arange(self.width, dtype=_LAST.dtype)  # the lowest is preferred
        self._deadline, self._everyone, self._use, self._origins = deadline, everyone, use, origins
        self._cached = cached
        self._hidden = view.overruled(keys, Mode.OFF)
        self._pending: list[tuple[Job, Array]] = []  # each with its cells
        self._unasked = 0 if everyone else max(self.width - replicas, 0)  # the last columns
        self._widened = np.zeros(len(keys), bool)
        self._ask(self._cells(np.arange(len(keys)), np.arange(self.width - self._unasked)))

    @property
    def writable(self) -> Array:
        if self.view.active == len(self.view.peers):
            return self.replied
        return self.replied & (self.candidates < self.view.active)

    def wait(self, copies: int = 1, *, prefix: bool = False) -> Array:
        """Which keys have so many copies. With `prefix`, all after a miss may be wrongly False."""
        while True:
            self.take_answers()
            found: Array = count_each(self.held) >= copies
            rows = (~found).nonzero()[0]
            if not len(rows):
                return found
            if not self.widen(rows) and not (
                self._in_doubt(rows[:1] if prefix else rows)
                and wait_for_one((job for job, _ in self._pending), self._deadline)
            ):
                return found

    def is_settled(self, rows: Array) -> bool:
        """Whether each of these rows has a holder, or nobody left who is worth waiting for."""
        self.take_answers()
        self.widen(rows[~self.held[rows].any(axis=1)])
        return not self._in_doubt(rows[~self.held[rows].any(axis=1)])

    def widen(self, rows: Array) -> bool:
        """Asks the other candidates of these rows too. False if they had all been asked."""
        if not (self._unasked and len(rows := rows[~self._widened[rows]])):
            return False
        self._widened[rows] = True
        self._ask(self._cells(rows, np.arange(self.replicas, self.width)))
        return True

    def take_answers(self) -> None:
        """Enters those that have come. Only the caller's thread touches the arrays."""
        pending, self._pending = self._pending, []
        for job, cells in pending:
            if not job.done:
                self._pending.append((job, cells))
            elif (answer := job.result) is not None:
                if isinstance(answer, Located):
                    self._tips.ravel()[cells] = answer.tips
                    if self._origins:
                        self.checksums.ravel()[cells] = answer.checksums
                        self.origins.ravel()[cells] = answer.origins
                    answer = answer.mask
                if self._hidden is not None:
                    answer = answer & ~self._hidden[cells // self.width]
                self.held.ravel()[cells], self.replied.ravel()[cells] = answer, True

    def shuffle(self, rows: Array) -> None:
        """Draws the order of these rows' candidates anew, by weight."""
        if len(rows):
            self.widen(rows)
            draws = np.random.default_rng().exponential(1 / self.view.weights)
            self.ranks = np.tile(self.ranks, (len(self.held), 1))
            self.ranks[rows] = draws.argsort().argsort()[self.candidates[rows]]

    def ends_at_tip(self, count: int) -> bool:
        """Whether the first so many keys, which are held, end where a conversation does."""
        return count > 0 and bool(self._tips[count - 1, self.held[count - 1]].all())

    def holders(self, rows: Array, but: Array | None = None) -> Array:
        """The cells that these rows would be read from, other than those in `but`."""
        held = self.held
        if but is not None:
            (held := held.copy()).put(but, False)
        ranks = self.ranks if self.ranks.ndim == 1 else self.ranks[rows]
        return self._best(rows, held.take(rows, axis=0), ranks, 1)

    def homes(self, held: Array) -> Array:
        """The cells to put to. Holders come first: a put tells them that the block is in use."""
        ranks = self.ranks - held * np.int32(len(self.view.peers))
        return self._best(np.arange(len(held)), held | self.writable, ranks, self.replicas)

    def split(self, cells: Array) -> Iterator[tuple[Peer, Array]]:
        """Each node that is among these cells, with its own."""
        nodes = self.candidates.take(cells)
        counts = np.bincount(nodes)
        if len(numbers := counts.nonzero()[0].tolist()) > 1:
            cells = cells.take(nodes.astype(np.uint16).argsort(kind="stable"))  # a radix sort
        start = 0
        for number in numbers:
            yield self.view.peers[number], cells[start : (start := start + counts.item(number))]

    def shares(self, cells: Array) -> dict[Peer, Array]:
        """Each node that is among these cells, with its rows."""
        return {peer: some // self.width for peer, some in self.split(cells)}

    def _cells(self, rows: Array, columns: Array) -> Array:
        cells: Array = (rows[:, None] * self.width + columns).ravel()
        return cells

    def _best(self, rows: Array, allowed: Array, ranks: Array, count: int) -> Array:
        """Each row's `count` allowed cells of lowest rank."""
        if not allowed.size:
            return rows[:0]
        ranks = np.where(allowed, ranks, _LAST)
        columns = ranks.argsort()[:, :count] if count > 1 else ranks.argmin(1, keepdims=True)
        taken = allowed.take(self._cells(np.arange(len(rows)), columns))
        return self._cells(rows, columns).compress(taken)

    def _ask(self, cells: Array) -> None:
        patience_s = self._deadline.remaining_s * _PATIENCE
        self._patient_until = monotonic() + patience_s
        shares = dict(self.split(cells))
        questions = ((peer, self._question(some)) for peer, some in shares.items())
        silent = {job.peer for job, _ in self._pending}
        jobs = ask_each(questions, self._deadline, min(patience_s, BRIEF_S), silent)
        self._pending += zip(jobs, shares.values(), strict=True)
        self.take_answers()

    def _question(self, cells: Array) -> Question[Array] | Question[Located]:
        rows = cells // self.width
        digests = self.keys.digests.take(rows, axis=0)
        if self._use:
            columns = cells - rows * self.width
            owned = columns < min(self.replicas, self.view.active)
            spare = (owned & (columns > 0)) | (rows < self._cached)
            return locating(digests, {"owned": owned, "spare": spare}, model=self.keys.model)
        if self._everyone or self._origins:
            return locating(digests, origins=self._origins)
        return masking(protocol.CONTAINS, digests)

    def _in_doubt(self, rows: Array) -> bool:
        """Whether a node that has yet to answer is worth waiting for."""
        if not self._pending:
            return False
        awaited = np.zeros_like(self.held)
        for _, cells in self._pending:
            awaited.put(cells, True)
        in_doubt = awaited[rows].any(axis=1)
        if monotonic() >= self._patient_until:
            in_doubt &= ~self.replied[rows, : self.replicas].any(axis=1)
        return bool(in_doubt.any())


def count_each(mask: Array) -> Array:
    """How many are True in each row. For short rows this is several times quicker than `sum`."""
    counts: Array = np.einsum("ij->i", mask.view(np.uint8))
    return counts
