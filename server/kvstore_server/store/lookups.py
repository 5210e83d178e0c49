"""The Store's calls that ask after blocks by their keys, and move no bytes."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kvstore.arrays import Births, Checksums, Digests, Mask, Sizes, leading, total
from kvstore.modes import Mode
from kvstore_server.admission.control import Admission, Caller
from kvstore_server.erasure.modes import Modes
from kvstore_server.erasure.visibility import Visibility
from kvstore_server.eviction.deferred import DeferredPolicy
from kvstore_server.flash import Flash
from kvstore_server.index import Index, Slots
from kvstore_server.store.counters import Counters
from kvstore_server.store.group import commits_before_each_call
from kvstore_server.store.recorder import Recorder
from kvstore_server.waiting import Clock

# How long a load that nobody waits for may stay in a drive's queue.
_PREFETCH_TIMEOUT_S = 30.0
_MATCH_TIMEOUT_S = 5.0


class Whereabouts(NamedTuple):
    """What `locate` says of each key. Where a block is not stored, the rest means nothing."""

    stored: Mask
    checksums: Checksums
    ends_conversation: Mask
    born: Births


@commits_before_each_call
class Lookups:
    def __init__(
        self,
        index: Index,
        visibility: Visibility,
        modes: Modes,
        policy: DeferredPolicy,
        flash: Flash,
        admission: Admission,
        counters: Counters,
        recorder: Recorder,
        clock: Clock,
        commit: Callable[[], None],
    ) -> None:
        self._index, self._visibility, self._modes = index, visibility, modes
        self._policy, self._flash, self._admission = policy, flash, admission
        self._counters, self._recorder, self._clock = counters, recorder, clock
        self._commit = commit

    def contains(self, digests: Digests) -> Mask:
        return self._visibility.find(digests).astype(bool)

    def sizes(self, digests: Digests) -> Sizes:
        """0 where a block is not stored."""
        slots = self._visibility.find(digests)
        return np.where(slots, self._index.size.take(slots), 0)

    def match(self, digests: Digests, model: int = 0) -> tuple[int, bool]:
        """How many leading blocks are stored, and whether the last of them ends a conversation."""
        self._tell_policy(digests, slots := self._visibility.find(digests), model)
        return self._match(digests, slots, model)

    def count_match(self, model: int, matched: int, unmatched: int) -> None:
        traffic = self._counters.of(model)
        traffic.matched_blocks += matched
        traffic.unmatched_blocks += unmatched

    def count_unread(self, model: int, *, missing: int = 0, late: int = 0) -> None:
        """Blocks of a read that is refused before any get begins."""
        self._counters.of(model).misses += missing + late
        if late:
            self._admission.refusals["deadline"] += late

    def expect(self, digests: Digests) -> None:
        """A match over several nodes found that the first key ends a conversation."""
        self._admission.expect(total(self._visibility.find(digests[:1])), digests[1:])

    def locate(
        self,
        digests: Digests,
        owned: Mask | None,
        spare: Mask,
        model: int = 0,
        *,
        share: bool = False,
    ) -> Whereabouts:
        """A lookup of each key. With `owned`, it is also a match, or this node's `share` of one.

        `owned` are the keys that belong on this node, and `spare` those to be read from another.
        """
        slots = self._visibility.find(digests)
        stored = slots.astype(bool)
        if owned is not None:
            # The policy hears of the other nodes' keys too, so that all judge a prompt alike.
            ours = stored | owned
            self._tell_policy(digests, slots, model, None if ours.all() else ours)
            if share:
                self._load_leading(slots[ours], spare[ours])
            elif ours.any():
                self._match(digests[ours], slots[ours], model, spare[ours])
        ends = self._admission.conversation_ends.are_ends(slots)
        return Whereabouts(
            stored, self._index.checksum.take(slots), ends, self._index.births(slots)
        )

    def estimate(self, digests: Digests, caller: Caller) -> tuple[int, int, float]:
        """Of the leading blocks that are stored: their count, bytes, and seconds to read."""
        slots = self._visibility.find(digests)
        slots = slots[: leading(slots)]
        seconds, _ = self._admission.arrivals(caller, slots, np.inf)
        return len(slots), total(self._index.size[slots]), float(seconds.max(initial=0))

    def prefetch(self, digests: Digests) -> Mask:
        slots = self._visibility.find(digests)
        self._policy.prefetched(found := slots[slots != 0])
        self._flash.loader.prefetch(found, self._clock() + _PREFETCH_TIMEOUT_S)
        return slots.astype(bool)

    def _match(
        self, digests: Digests, slots: Slots, model: int, spare: Mask | None = None
    ) -> tuple[int, bool]:
        count = self._load_leading(slots, spare)
        self.count_match(model, count, len(slots) - count)
        if self._recorder.on:
            self._recorder.note_match(digests, count)
        last = slots.item(count - 1) if count else 0
        if at_end := self._admission.conversation_ends.is_end(last):
            self._admission.expect(last, digests[count:])
        return count, at_end

    def _tell_policy(
        self, digests: Digests, slots: Slots, model: int, ours: Mask | None = None
    ) -> None:
        # A model that is off misses on purpose. Counting that would teach the policy that it
        # evicts too early.
        if self._modes.of(model) is not Mode.OFF:
            self._policy.matched(digests, slots, ours)

    def _load_leading(self, slots: Slots, spare: Mask | None) -> int:
        """Starts to load the blocks that a match has found. Returns how many there are."""
        count = leading(slots)
        if self._flash.drives:  # a get usually follows, and the drives can work in between
            wanted = slots[:count] if spare is None else slots[:count][~spare[:count]]
            self._flash.loader.prefetch(wanted, self._clock() + _MATCH_TIMEOUT_S)
        return count
