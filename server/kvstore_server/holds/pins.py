"""Pins: holds that end at a set time, or when their client goes."""

import numpy as np

from kvstore.arrays import Array
from kvstore_server.index import Index
from kvstore_server.space import footprints

_PIN = np.dtype([("slot", np.intp), ("until", np.float64)])
_MOST_PINS = 1 << 18


class Pins:
    def __init__(self, index: Index, limit_bytes: int) -> None:
        self.bytes = 0
        self._index = index
        self._limit_bytes = limit_bytes
        self._by_client: dict[bytes, Array] = {}
        self._held = np.empty(0, np.intp)  # one hold for a block, however many pin it
        self._next_expiry = np.inf

    def pin(self, client: bytes, slots: Array, until: float) -> Array:
        """Pins the leading blocks that the limits allow. Returns which are pinned."""
        mine = self._by_client.get(client, np.empty(0, _PIN))
        mine = mine[~np.isin(mine["slot"], slots)]
        others = sum(len(pins) for owner, pins in self._by_client.items() if owner != client)

        first = np.zeros(len(slots), bool)
        first[np.unique(slots, return_index=True)[1]] = True
        first &= slots != 0
        cost = footprints(self._index.size[slots]) * (first & ~np.isin(slots, self._held))
        fits = (cost == 0) | (self.bytes + cost.cumsum() <= self._limit_bytes)
        granted = slots[first & fits][: max(_MOST_PINS - others - len(mine), 0)]

        new = np.empty(len(granted), _PIN)
        new["slot"], new["until"] = granted, until
        self._by_client[client] = np.concatenate((mine, new))
        self._update()
        return np.isin(slots, granted)

    def expire(self, now: float) -> None:
        if now >= self._next_expiry:
            self._by_client = {c: pins[pins["until"] > now] for c, pins in self._by_client.items()}
            self._update()

    def forget(self, client: bytes) -> None:
        if self._by_client.pop(client, None) is not None:
            self._update()

    def drop_removed(self) -> None:
        """Ends the pins on deleted blocks, so that their space comes back."""
        if not self._index.alive(self._held).all():
            self._update()

    def _update(self) -> None:
        index = self._index
        kept = {c: pins[index.alive(pins["slot"])] for c, pins in self._by_client.items()}
        self._by_client = {client: pins for client, pins in kept.items() if len(pins)}
        pins = np.concatenate([np.empty(0, _PIN), *self._by_client.values()])
        before, self._held = self._held, np.unique(pins["slot"])
        self._next_expiry = pins["until"].min(initial=np.inf)
        self.bytes = int(footprints(index.size[self._held]).sum())
        index.hold(self._held)
        index.release(before)
