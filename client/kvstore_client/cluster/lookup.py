"""Where a batch's blocks are: one round trip, to every node that may hold any of them."""

from collections.abc import Iterator
from functools import partial
from time import monotonic

import numpy as np

from kvstore import Keys
from kvstore.arrays import Array
from kvstore.modes import Mode
from kvstore.protocol import ORIGIN
from kvstore_client.cluster.members import View
from kvstore_client.cluster.modes import overruled
from kvstore_client.cluster.peer import Job, Peer, wait_for_all, wait_for_one
from kvstore_client.deadline import Deadline
from kvstore_client.node_client import NodeClient

# Once an owner has said no, the other nodes get this share of the call's time to say yes.
_PATIENCE = 1 / 8
BRIEF_S = 0.02  # for an answer that would only be a better choice


class Lookup:
    """Its arrays have a row for each key and a column for each candidate.

    Answers are written into them as they come, also after the waiting is over.
    """

    def __init__(
        self,
        view: View,
        keys: Keys,
        replicas: int,
        deadline: Deadline,
        *,
        use: bool = False,
        origins: bool = False,
    ) -> None:
        """With `use`, the nodes take this as a match. `origins` are for copying."""
        self.view, self.keys, self.replicas = view, keys, replicas
        self.candidates = view.candidates(keys.lineage["route"], replicas)
        self.width: int = self.candidates.shape[1]
        self.held: Array = np.zeros(self.candidates.shape, bool)
        self.checksums = np.zeros(self.candidates.shape, np.uint64)
        self.origins = np.zeros(self.candidates.shape if origins else 0, ORIGIN)
        self._hidden = overruled(view, keys, Mode.OFF)
        self._tips = np.zeros_like(self.held)
        self._replied = np.zeros(len(view.peers), bool)
        self._deadline = deadline
        self._patient_until = monotonic() + deadline.remaining_s * _PATIENCE
        self._jobs = {
            number: view.peers[number].start(partial(self._ask, number, use), deadline)
            for number in _distinct(self.candidates)
        }

    @property
    def replied(self) -> Array:
        return self._replied[self.candidates]

    @property
    def writable(self) -> Array:
        return self.replied & (self.candidates < self.view.active)

    def wait(self, copies: int = 1, *, prefix: bool = False) -> Array:
        """Which keys have so many copies. With `prefix`, all after a miss may be wrongly False."""
        while True:
            pending = self._pending()  # before `held` is read, or an answer could fall between
            found: Array = np.count_nonzero(self.held, axis=1) >= copies
            rows = (~found).nonzero()[0][: 1 if prefix else None]
            if not (pending and len(rows)):
                return found
            silent = np.zeros(len(self.view.peers), bool)
            silent[list(pending)] = True
            candidates = self.candidates[rows]
            in_doubt = silent[candidates].any(axis=1)
            if monotonic() >= self._patient_until:
                in_doubt &= ~self._replied[candidates[:, : self.replicas]].any(axis=1)
            if not (in_doubt.any() and wait_for_one(pending.values(), self._deadline)):
                return found

    def ends_at_tip(self, count: int) -> bool:
        """Whether the first so many keys, which are held, end where a conversation does."""
        return count > 0 and bool(self._tips[count - 1, self.held[count - 1]].all())

    def wait_for_first_choices(self) -> None:
        """Reads that keep to one copy leave the RAM of the others' nodes to other blocks."""
        first = (self._jobs[number] for number in _distinct(self.candidates[:, :1]))
        wait_for_all(first, self._deadline, monotonic() + BRIEF_S)

    def first_holders(self, rows: Array | slice = slice(None)) -> Array:
        """The cells that these rows would be read from."""
        chosen = np.zeros_like(self.held)
        chosen[rows] = best(self.held[rows].copy(), self.ranks()[rows])
        return chosen

    def shares(self, chosen: Array) -> Iterator[tuple[Peer, Array]]:
        """Each node that is among the chosen cells, with its rows."""
        rows, nodes = chosen.nonzero()[0], self.candidates[chosen]
        for number in _distinct(nodes):
            yield self.view.peers[number], rows[nodes == number]

    def ranks(self, shuffled: Array | None = None) -> Array:
        """The candidates' order, lowest first. In `shuffled` rows it is drawn anew, by weight."""
        ranks = np.tile(np.arange(float(self.width)), (len(self.held), 1))
        if shuffled is not None and shuffled.any():
            draws = np.random.default_rng().exponential(1 / self.view.weights)
            ranks[shuffled] = draws.argsort().argsort()[self.candidates[shuffled]]
        return ranks

    def _pending(self) -> dict[int, Job]:
        return {number: job for number, job in self._jobs.items() if not job.done}

    def _ask(self, number: int, use: bool, node: NodeClient, deadline: Deadline) -> None:
        cells = rows, columns = (self.candidates == number).nonzero()
        owned = (columns < self.replicas) & (number < self.view.active)
        masks = {"owned": owned, "spare": owned & (columns > 0)} if use else {}
        digests, origins = self.keys.digests.take(rows, axis=0), bool(self.origins.size)
        model = self.keys.model if use else ""
        if answer := node.locate(digests, deadline, model=model, origins=origins, masks=masks):
            if origins:
                self.origins[cells] = answer.origins
            self.checksums[cells], self._tips[cells] = answer.checksums, answer.tips
            self.held[cells] = answer.mask & ~self._hidden[rows]
            self._replied[number] = True


def best(allowed: Array, ranks: Array, count: int = 1) -> Array:
    """A mask of each row's `count` allowed cells of lowest rank."""
    columns = np.where(allowed, ranks, np.inf).argsort(axis=1)[:, :count]
    chosen = np.zeros_like(allowed)
    chosen[np.arange(len(allowed))[:, None], columns] = True
    return chosen & allowed


def _distinct(numbers: Array) -> list[int]:
    distinct: list[int] = np.bincount(numbers.ravel()).nonzero()[0].tolist()
    return distinct
