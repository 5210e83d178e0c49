"""The default policy: each block is kept for as long as blocks like it have been worth keeping.

LRU gives every block the same time. But a system prompt comes back in seconds, a conversation in
minutes, and a one-off prompt never. So this policy works in four steps:

1. It cuts each request into *stretches* of blocks with the same past (history.py), and gives each a
   *kind*, such as "the third turn of a conversation, after a short pause" (kinds.py).
2. It learns from the traffic how likely each kind is to be reused at each age (reuse.py).
3. It gives each kind the lifetime that brings the most hits for the room it takes (lifetimes.py).
4. It ranks each block by when its lifetime ends (ranks.py). An expired block stays until its room
   is needed, so with equal lifetimes this is LRU.

This file finds the requests among the calls. An engine makes several calls for one request: it
matches, perhaps again while the request waits, and then reads and puts. Counting each as a reuse
would teach the policy that every block comes back at once. So only the first call is a new request,
and the rest only renew the lifetimes that it gave.
"""

import numpy as np

from kvstore.arrays import Digests
from kvstore.keys import fingerprints
from kvstore_server.eviction.history import RING, History, KeySample
from kvstore_server.eviction.lifetimes import SHORTEST, LifetimeChooser
from kvstore_server.eviction.ranks import Ranker
from kvstore_server.eviction.reuse import ReuseModel
from kvstore_server.index import Index, Slots

# Ranking has a fixed cost, which would slow a small get. So small reads are ranked in batches.
_SMALL_READ, _MAX_DEFERRED = 8, 256  # blocks
_MAX_UNSTORED = 256  # requests
_HOT_USES = 8  # after this many uses, more in quick succession change nothing
_MIN_EVIDENCE = 32  # reuses, before the model is used at all
_EARLY_INTERVAL, _LATE_INTERVAL = 48, 384  # stretches between refits: at the start, and later
_REFITS_PER_LAP = 128  # at most, in one lap of the ring, since each refit scans it
_MAX_UNTALLIED_RUNS = 1 << 17  # bounds the memory that the history takes between refits


class Adaptive:
    def __init__(self, index: Index, ram_bytes: int = 0) -> None:
        """Give `ram_bytes` if RAM has flash below it, and it gets lifetimes of its own."""
        self._index, self._ram_bytes = index, ram_bytes
        self._history = History()
        self._model = ReuseModel(self._history)
        self._ranker = Ranker(index, tiered=ram_bytes > 0)
        self._deferred: list[int] = []  # the slots of small reads that are yet to be ranked
        # The last keys of requests whose blocks have not been put yet, oldest first.
        self._unstored: dict[int, None] = {}

    def matched(self, digests: Digests, slots: Slots) -> None:
        self._looked_up(digests, slots, matched=True)

    def offered(self, digests: Digests, slots: Slots) -> None:
        self._looked_up(digests, slots, matched=False)

    def read(self, slots: Slots) -> None:
        if len(slots) > _SMALL_READ:
            self.settle()
            self._read(slots)
        else:
            self._deferred += slots.tolist()
            if len(self._deferred) >= _MAX_DEFERRED:
                self.settle()

    def prefetched(self, slots: Slots) -> None:
        self.settle()
        if len(slots):
            self._read(slots)
            self._ranker.keep_in_ram(slots)

    def added(self, slots: Slots) -> None:
        if len(slots):
            sample = self._history.sample(self._index.fingerprint.take(slots))
            self._unstored.pop(sample.last_key, None)
            _, under_way = self._history.latest(sample.last_key)
            if len(sample.keys) and not under_way:  # no match or offer came before this put
                self._new_request(sample, slots, new=True)
            else:
                self._renew(sample, slots, new=True)
            if self._ranker.node.evicting_rank is not None and not self._ranker.node.turnover:
                self._refit()  # the node has just become full

    def settle(self) -> None:
        if self._deferred:
            slots = np.array(list(dict.fromkeys(self._deferred)), np.intp)
            self._deferred = []
            self._read(slots)

    def left_ram(self, slots: Slots) -> None:
        self._ranker.left_ram(slots)

    def evicted(self, slots: Slots) -> None:
        self._ranker.evicted(slots)

    def returned(self, slots: Slots) -> None:
        self._ranker.returned(slots)

    def recovered(self) -> None:
        self._ranker.recovered()
        self._history.make_room_for(self._index.count)

    def _looked_up(self, digests: Digests, slots: Slots, *, matched: bool) -> None:
        """A match, or else the offer before a put."""
        self.settle()
        if not len(slots):
            return
        sample = self._history.sample(fingerprints(digests))
        last, under_way = self._history.latest(sample.last_key)
        stored = slots.item(-1) != 0
        awaited = last and (last.last_key in self._unstored or (last.matched and not matched))
        if stored and not matched and (under_way or not len(sample.keys)):
            # A put of a prompt that is already stored. Its blocks may have come in any order.
            self._renew(sample, slots)
            self._ranker.order_chain(slots[slots != 0])
        elif not len(sample.keys) or (under_way and awaited):
            # A later call of a request that is under way, or one with nothing to learn from.
            if np.count_nonzero(slots):
                self._renew(sample, slots)
        elif not (stored and last and last.uses >= _HOT_USES and self._just_ranked(sample)):
            # A new request, unless it is so hot that one more use would change nothing.
            self._new_request(sample, slots, matched=matched)
            if not slots.item(sample.stop(len(sample.keys)) - 1):
                self._unstored[sample.last_key] = None
                if len(self._unstored) > _MAX_UNSTORED:
                    del self._unstored[next(iter(self._unstored))]

    def _read(self, slots: Slots) -> None:
        sample = self._history.sample(self._index.fingerprint.take(slots))
        last, under_way = self._history.latest(sample.last_key)
        follows_match = last and under_way and last.matched
        if last and (follows_match or last.uses >= _HOT_USES) and self._just_ranked(sample):
            return
        if follows_match or not len(sample.keys):
            self._renew(sample, slots)
        else:
            self._new_request(sample, slots)

    def _just_ranked(self, sample: KeySample) -> bool:
        """Whether ranking these again would make next to no difference."""
        history = self._history
        since = history.clock - SHORTEST * self._turnover() * self._ranker.ram_scale
        for key in sample.last_key, sample.keys.item(0):
            stretch, _ = history.latest(key)
            if not stretch or stretch.used_at < since or not stretch.lifetime:
                return False
        return True

    def _new_request(
        self, sample: KeySample, slots: Slots, *, matched: bool = False, new: bool = False
    ) -> None:
        """Learns from the request, and gives its blocks their lifetimes."""
        history, ranker = self._history, self._ranker
        stretches = history.split_request(sample)
        ranker.advance(len(sample.keys) / self._turnover())
        stops = [sample.stop(stretch.stop) for stretch in stretches]
        for stretch, stop in zip(stretches, stops, strict=True):
            ranker.compare_with_lru(stretch, stored=not new and slots.item(stop - 1) != 0)
        lifetimes = ranker.choose(stretches)
        history.record(sample, stretches, lifetimes, matched)
        ranker.assign(slots, stops, lifetimes, new=new)
        if self._refit_is_due():
            self._refit()

    def _renew(self, sample: KeySample, slots: Slots, *, new: bool = False) -> None:
        """Starts the lifetimes that these blocks were given again, and learns nothing from it."""
        stops, lifetimes = [], []
        lifetime = ram_lifetime = 0.0
        for stop, stretch in self._history.past_stretches(sample):
            lifetime = max(lifetime, stretch.lifetime)
            ram_lifetime = max(ram_lifetime, stretch.ram_lifetime)
            stops.append(sample.stop(stop))
            lifetimes.append((lifetime, ram_lifetime))
        if not stops:
            stops, lifetimes = [len(slots)], [(1.0, self._ranker.ram_scale)]
        self._ranker.assign(slots, stops[::-1], lifetimes[::-1], new=new)

    def _turnover(self) -> float:
        """Until the node is full, every block has lasted, so a turnover is all the time so far."""
        return self._ranker.node.turnover or self._history.clock or 1

    def _refit_is_due(self) -> bool:
        history, model = self._history, self._model
        stretches, ever = history.end - model.end, history.end - RING
        interval = max(min(ever // 8, _LATE_INTERVAL), _EARLY_INTERVAL)
        if stretches < max(interval, min(ever, RING) // _REFITS_PER_LAP):
            return False
        shortest = SHORTEST * self._turnover() * self._ranker.ram_scale
        return (
            history.clock - model.clock >= shortest
            or stretches > RING // 8
            or history.untallied_runs > _MAX_UNTALLIED_RUNS
        )

    def _refit(self) -> None:
        index, history, model, ranker = self._index, self._history, self._model, self._ranker
        history.make_room_for(index.count)
        if not history.clock:
            return
        model.update()
        full, ram_full = ranker.node.evicting_rank is not None, ranker.ram.evicting_rank is not None
        learned = (full or ram_full) and model.evidence >= _MIN_EVIDENCE
        chooser = LifetimeChooser(model) if learned else None
        if full:
            ranker.node.plan(history, chooser, index.count)
        if ram_full and len(sizes := index.size[index.sample(256)]):
            ranker.ram.plan(history, chooser, self._ram_bytes / max(float(sizes.mean()), 1))
            ranker.ram_scale = min(ranker.ram.turnover / self._turnover(), 1)
