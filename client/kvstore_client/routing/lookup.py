"""Where a batch's blocks are.

A lookup is a table with a row for each key, and a column for each of that key's candidates:

             owners       fallbacks     draining
    key 0  | c    a   |  d    b    e  |  f
    key 1  | b    e   |  a    c    d  |  f

A *cell* is a place in that table, numbered row by row. Each node gets one query, about all of its
cells. Nothing is asked before a caller waits. The table then fills in as the answers come, and the
caller waits only for those that matter.

A node with shards still has one cell for each key, but all its shards get that query, since a block
may be on any. The cell then stands for the shard that holds the block, or else would be given it.
"""

from collections.abc import Callable, Iterator
from enum import Enum, auto
from time import monotonic
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvstore import Keys, protocol
from kvstore.arrays import Births, Mask, Positions
from kvstore.events import Kind
from kvstore.keys import is_mixed
from kvstore.namespace import places_in_runs
from kvstore.placement import hosts_apart
from kvstore.protocol import BIRTH, CHECKSUM, ORIGIN
from kvstore_client.deadline import Deadline
from kvstore_client.node import queries
from kvstore_client.node.queries import Located, Query
from kvstore_client.node.writes import Offered
from kvstore_client.routing.jobs import BRIEF_S, Job, ask_briefly, wait_for_all, wait_for_one
from kvstore_client.routing.probed import ProbedNode
from kvstore_client.routing.shards import Shard
from kvstore_client.routing.topology import FALLBACKS, NodeNumbers, Topology

Cells = NDArray[np.signedinteger[Any]]
Preferences = NDArray[np.int32]  # for each column or cell; the lowest is chosen

# Once an owner has said no, the other nodes get this share of the call's time to say yes.
PATIENCE = 1 / 8
_NEVER = np.int32(1 << 30)


class Purpose(Enum):
    """Reads usually hit, so they ask the owners first. The others ask every candidate at once."""

    READ = auto()
    COPY = auto()  # a read that also needs the blocks' checksums and origins
    MATCH = auto()  # the nodes count it as a use
    PUT = auto()  # the nodes take it as the put's offer
    EVERY_COPY = auto()


class Lookup:
    """Only one thread at a time may use it. The jobs that it starts never touch its arrays."""

    def __init__(
        self,
        topology: Topology,
        keys: Keys,
        replicas: int,
        deadline: Deadline,
        purpose: Purpose = Purpose.READ,
        cached: int = 0,
    ) -> None:
        """`cached` is for a match: the caller has so many leading blocks already."""
        self.topology, self.keys, self.replicas = topology, keys, replicas
        self.candidates = topology.candidates(keys, replicas)
        self._places = topology.places(keys, self.candidates)  # indices into its `endpoints`
        self.width: int = self.candidates.shape[1]
        shape = self.candidates.shape
        self.held: Mask = np.zeros(shape, bool)
        self.replied: Mask = np.zeros(shape, bool)
        if purpose is Purpose.COPY:
            self.checksums, self.origins = np.zeros(shape, CHECKSUM), np.zeros(shape, ORIGIN)
        self._conversation_ends = np.zeros(shape, bool)
        self._short_of_headroom = False  # some node is
        self._offer_clocks: dict[ProbedNode, float] = {}
        self._traced_at: dict[ProbedNode, float] = {}
        self._born: Births | None = None  # for each cell, once a put has found some block held
        self._preferences: Preferences = np.arange(self.width, dtype=np.int32)
        self._deadline, self._purpose, self._cached = deadline, purpose, cached
        self._pending: list[tuple[Job[Any], Cells]] = []
        self.owners_first = purpose in (Purpose.READ, Purpose.COPY)
        if self.owners_first and topology.has_small_nodes:
            # Some runs are whole and some are striped, so the owners would often lack their blocks.
            self.owners_first = not places_in_runs(keys).any()
        self.first_columns = min(replicas, self.width) if self.owners_first else self.width
        self._unasked: Mask = np.ones(shape, bool)
        self._begun = False

    @property
    def writable(self) -> Mask:
        """The cells whose node has answered, and does not drain."""
        if self.topology.writable == len(self.topology.nodes):
            return self.replied
        return self.replied & (self.candidates < self.topology.writable)

    def begin(self, brief_s: float = BRIEF_S) -> None:
        """Asks the first columns, once. Answers that take over `brief_s` are left to `wait`."""
        if not self._begun:
            self._begun, first = True, np.zeros_like(self._unasked)
            first[:, : self.first_columns] = True
            self._ask((first & self._unasked).ravel().nonzero()[0], brief_s)

    def wait(self, copies: int = 1, *, prefix: bool = False) -> Mask:
        """Which keys have so many copies. With `prefix`, all after a miss may be wrongly False."""
        self.begin()
        while True:
            self.take_answers()
            found: Mask = count_each(self.held) >= copies
            rows = (~found).nonzero()[0]
            if not len(rows):
                return found
            if not self.widen(rows) and not (
                self._in_doubt(rows[:1] if prefix else rows)
                and wait_for_one((job for job, _ in self._pending), self._deadline)
            ):
                return found

    def wait_for_all(self) -> None:
        """Until each node that was asked has answered or failed, or the time is up."""
        self.begin()
        wait_for_all((job for job, _ in self._pending), self._deadline)
        self.take_answers()

    def widen(self, rows: Positions) -> bool:
        """Asks the other candidates of these rows too. False if they had all been asked."""
        if self._begun and self.first_columns == self.width:
            return False
        places, columns = self._unasked.take(rows, axis=0).nonzero()
        self._ask(rows.take(places) * self.width + columns)
        return len(places) > 0

    def note(self, cells: Cells, held: Mask) -> None:
        """Enters what the nodes have said of these cells in some other way."""
        if self.topology.has_shards:  # another shard may have what one lacks
            cells, held = cells[held], held[held]
        self.held.ravel()[cells] = held
        self.replied.ravel()[cells], self._unasked.ravel()[cells] = True, False

    def take_answers(self) -> None:
        """Enters those that have come late."""
        pending, self._pending = self._pending, []
        for job, cells in pending:
            if not job.done:
                self._pending.append((job, cells))
            elif (answer := job.result()) is not None:
                self._enter(job.node, cells, answer)

    def shuffle(self, rows: Positions) -> None:
        """Spreads these rows' load: draws the order of their candidates anew, by weight."""
        if len(rows):
            self.widen(rows)
            draws = np.random.default_rng().exponential(1 / self.topology.weights)
            self._preferences = np.tile(self._preferences, (len(self.held), 1))
            self._preferences[rows] = draws.argsort().argsort()[self.candidates[rows]]
            # Not every client looks beyond the fallbacks, so those columns stay last.
            self._preferences[rows, self.replicas + FALLBACKS :] += len(draws)

    def ends_conversation(self, count: int) -> bool:
        """Whether the first so many keys, which are held, end where a stored conversation does."""
        return count > 0 and bool(self._conversation_ends[count - 1, self.held[count - 1]].all())

    def finish_match(self, count: int) -> None:
        """Tells the nodes that the prefix has so many blocks, which none can see from its share."""
        keys, nodes = self.keys, self.topology.nodes
        if not self.candidates.size:
            return
        nodes[self.candidates.item(-1, 0)].note_match(keys.model, count, len(keys) - count)
        if self._traced_at:
            node, traced_at = next(iter(self._traced_at.items()))
            shares = len(self._traced_at) + len(self._pending)
            node.note_traced((keys.digests.copy(), Kind.MATCH, traced_at, count, shares, 0, 0))
        if self._short_of_headroom and count < len(keys) and self.ends_conversation(count):
            query = queries.continuing(keys.digests[count - 1 :])
            ask_briefly(
                ((nodes[number], query) for number in np.unique(self.candidates[count - 1 :])),
                self._deadline,
                self._deadline.remaining_s * PATIENCE,
                silent={job.node for job, _ in self._pending},
            )

    def cells(self, rows: Positions, columns: Positions) -> Cells:
        cells: Cells = (rows[:, None] * self.width + columns).ravel()
        return cells

    def cells_to_read(self, rows: Positions, but: Cells | None = None) -> Cells:
        """One cell for each of these rows that has a holder, other than those in `but`."""
        held, preferences = self.held, self._preferences
        if but is not None:
            (held := held.copy()).put(but, False)
        preferences = preferences if preferences.ndim == 1 else preferences[rows]
        return self._best(rows, held.take(rows, axis=0), preferences, 1)

    def cells_to_put(self, held: Mask) -> Cells:
        """`replicas` cells for each row, on different hosts as far as can be.

        Those that are `held` come first, needing no bytes.
        """
        preferences = self._preferences - held * np.int32(2 * len(self.topology.nodes))
        return self._best(np.arange(len(held)), held | self.writable, preferences, self.replicas)

    def births(self) -> Births | None:
        """For a put: when each held block was first stored, or else 0. None if none is held."""
        if self._born is None:
            return None
        # Less one, an unsigned 0 is the largest. So this is the earliest time that is not 0.
        earliest: Births = (self._born - np.uint32(1)).min(axis=1) + np.uint32(1)
        return earliest

    def in_node_order(self, cells: Cells) -> tuple[Cells, dict[ProbedNode, slice]]:
        """The cells with each node's together, and where those are.

        What is computed from these cells at once can then be sliced, which costs far less.
        """
        cells, shares = _grouped(cells, self._places.take(cells))
        return cells, {self.topology.endpoints[number]: its for number, its in shares.items()}

    def cells_by_node(self, cells: Cells) -> Iterator[tuple[ProbedNode, Cells]]:
        cells, shares = self.in_node_order(cells)
        return ((node, cells[share]) for node, share in shares.items())

    def rows_by_node(self, cells: Cells) -> dict[ProbedNode, Positions]:
        return {node: its // self.width for node, its in self.cells_by_node(cells)}

    def offers(self, cells: Cells) -> dict[ProbedNode, Offered]:
        """What each node that took this lookup as an offer said of its part of these cells."""
        return {
            node: Offered(self.held.take(its), self._offer_clocks[node])
            for node, its in self.cells_by_node(cells)
            if node in self._offer_clocks
        }

    def _best(self, rows: Positions, allowed: Mask, preferences: Preferences, count: int) -> Cells:
        """Each row's `count` most preferred cells, of those that are allowed."""
        if not allowed.size:
            return rows[:0]
        ranks = np.where(allowed, preferences, _NEVER)
        columns = ranks.argsort() if count > 1 else ranks.argmin(1, keepdims=True)
        if count > 1 and self.topology.hosts is not None:
            nodes = np.take_along_axis(self.candidates[rows], columns, axis=1)
            # A cell that is not allowed must stay behind, so give it the first one's host.
            nodes = np.where(np.take_along_axis(allowed, columns, axis=1), nodes, nodes[:, :1])
            columns = hosts_apart(columns, self.topology.hosts[nodes], count)
        columns = columns[:, :count]
        taken = allowed.take(self.cells(np.arange(len(rows)), columns))
        return self.cells(rows, columns).compress(taken)

    def _ask(self, cells: Cells, brief_s: float = BRIEF_S) -> None:
        if not len(cells):
            return
        patience_s = self._deadline.remaining_s * PATIENCE
        self._patient_until = monotonic() + patience_s
        self._unasked.ravel()[cells] = False
        topology, (cells, by_node) = self.topology, _grouped(cells, self.candidates.take(cells))
        asked = [(end, its) for node, its in by_node.items() for end in topology.serving(node)]
        query, shares = self._queries(cells), {topology.endpoints[end]: its for end, its in asked}
        answers, late = ask_briefly(
            ((topology.endpoints[end], query(share, end)) for end, share in asked),
            self._deadline,
            min(patience_s, brief_s),
            silent={job.node for job, _ in self._pending},
        )
        for node, answer in answers.items():
            self._enter(node, cells[shares[node]], answer)
        self._pending += ((job, cells[shares[job.node]]) for job in late)
        self.take_answers()

    def _queries(self, cells: Cells) -> Callable[[slice, int], Query[Any]]:
        """What makes the query about any share of these cells, for an endpoint of that number."""
        rows, purpose = cells // self.width, self._purpose
        digests, model = self.keys.digests.take(rows, axis=0), self.keys.model
        if purpose is Purpose.COPY:
            return lambda share, _: queries.locate(digests[share], origins=True)
        if purpose in (Purpose.READ, Purpose.EVERY_COPY):
            return lambda share, _: queries.mask(protocol.CONTAINS, digests[share])
        columns = cells - rows * self.width
        owned = columns < min(self.replicas, self.topology.writable)
        spare = (owned & (columns > 0)) | (rows < self._cached)
        if purpose is Purpose.PUT and is_mixed(self.keys.lineage):
            owned[:] = False  # a node would take the keys of a mixed put for one prompt
        owners = np.where(owned, self._places.take(cells), -1) if self.topology.has_shards else None

        def its(share: slice, end: int) -> Mask:
            return owned[share] if owners is None else owners[share] == end

        if purpose is Purpose.PUT:
            return lambda share, end: queries.locate(digests[share], model, offered=its(share, end))
        return lambda share, end: queries.locate(
            digests[share], model, share=True, owned=its(share, end), spare=spare[share]
        )

    def _enter(self, node: ProbedNode, cells: Cells, answer: Mask | Located) -> None:
        held = answer.held if isinstance(answer, Located) else answer
        its: Positions | slice = slice(None)
        if isinstance(node, Shard):
            number = self.topology.endpoint_numbers[node]
            its = (held | (self._places.take(cells) == number)).nonzero()[0]
            self._places.ravel()[cells := cells.take(its)] = number
        self.held.ravel()[cells], self.replied.ravel()[cells] = held[its], True
        if isinstance(answer, Located):
            self._conversation_ends.ravel()[cells] = answer.ends[its]
            self._short_of_headroom |= answer.short_of_headroom
            node.small = answer.small
            if answer.clock:
                self._offer_clocks[node] = answer.clock
            if answer.traced_at:
                self._traced_at[node] = answer.traced_at
            if answer.born is not None:
                if self._born is None:
                    self._born = np.zeros(self.held.shape, BIRTH)
                self._born.put(cells, (answer.born * held)[its])
            if self._purpose is Purpose.COPY:
                self.checksums.ravel()[cells] = answer.checksums[its]
                self.origins.ravel()[cells] = answer.origins[its]

    def _in_doubt(self, rows: Positions) -> bool:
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


def _grouped(cells: Cells, numbers: NodeNumbers) -> tuple[Cells, dict[int, slice]]:
    """The cells with those of each number together, and where those are."""
    counts = np.bincount(numbers)
    if len(present := counts.nonzero()[0].tolist()) > 1:
        cells = cells.take(numbers.astype(np.uint16).argsort(kind="stable"))  # a radix sort
    bounds = [0, *counts.cumsum().tolist()]
    return cells, {number: slice(bounds[number], bounds[number + 1]) for number in present}


def count_each(mask: Mask) -> NDArray[np.uint8]:
    """How many are True in each row. For short rows this is several times quicker than `sum`."""
    counts: NDArray[np.uint8] = np.einsum("ij->i", mask.view(np.uint8))
    return counts
