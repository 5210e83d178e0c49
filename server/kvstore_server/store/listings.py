"""The Store's calls that list and describe blocks, for a client that copies or clears them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kvstore.arrays import Digests, Mask, Origins, Sizes
from kvstore.keys import Keys
from kvstore.names import Names
from kvstore.protocol import MAX_COPIED_NAMES, MAX_KEYS
from kvstore_server.blocks.selection import Selection
from kvstore_server.erasure.eraser import Eraser
from kvstore_server.erasure.visibility import Visibility
from kvstore_server.index import Index, Slots, Tags
from kvstore_server.store.group import commits_before_each_call


class SelectedPage(NamedTuple):
    keys: Keys
    sizes: Sizes
    cursor: int
    selected: Mask  # the blocks that the clear would remove
    writers: Tags
    labels: list[str]


@commits_before_each_call
class Listings:
    def __init__(
        self,
        index: Index,
        visibility: Visibility,
        eraser: Eraser,
        names: Names,
        commit: Callable[[], None],
    ) -> None:
        self._index, self._visibility, self._eraser = index, visibility, eraser
        self._names, self._commit = names, commit

    def origins(self, digests: Digests) -> tuple[Origins, list[str]]:
        """What a copy of each block must keep, and the labels of their models and writers."""
        slots = self._visibility.find(digests)
        return self._index.origins(slots), self._labels(slots[slots != 0])

    def scan(self, cursor: int) -> tuple[Keys, Sizes, int]:
        """A page of all the blocks, and the cursor for the next page, or 0 after the last."""
        slots, cursor = self._page(cursor)
        return self._keys(slots), self._index.size[slots], cursor

    def scan_for(self, selection: Selection, cursor: int) -> SelectedPage:
        """Like `scan`, for the blocks of a clear's models and salts, whoever wrote them."""
        self._eraser.note_scan()
        index, (slots, cursor) = self._index, self._page(cursor)
        slots = slots[selection.of_any_writer().covers_slots(index, slots)]
        page = self._keys(slots), index.size[slots], cursor
        selected = selection.covers_slots(index, slots)
        return SelectedPage(*page, selected, index.writers(slots), self._labels(slots))

    def _page(self, cursor: int) -> tuple[Slots, int]:
        stop = min(cursor + MAX_KEYS, end := self._index.end)
        slots = self._index.alive(slice(cursor, stop)).nonzero()[0] + cursor
        return self._visibility.without_lost(slots), stop if stop < end else 0

    def _keys(self, slots: Slots) -> Keys:
        return Keys(self._index.digests(slots), self._index.lineage(slots))

    def _labels(self, slots: Slots) -> list[str]:
        """Of some of these blocks' models and writers."""
        tags = np.union1d(self._index.writers(slots), self._index.models(slots))[:MAX_COPIED_NAMES]
        return [self._names.label(tag) for tag in tags.tolist()]
