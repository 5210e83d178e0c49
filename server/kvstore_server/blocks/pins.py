"""Pins: holds that a client asks for, which end at a set time or when the client goes.

A pin keeps a block in RAM, but not at one offset.
"""

import numpy as np
from numpy.typing import NDArray

from kvstore.arrays import Mask, among, total
from kvstore_server.blocks.states import BlockStates
from kvstore_server.index import Slots
from kvstore_server.space import footprints

_PIN = np.dtype([("slot", np.intp), ("until", np.float64)])
_MAX_PINS = 1 << 18


class Pins:
    def __init__(self, states: BlockStates, limit_bytes: int) -> None:
        self.bytes = 0  # a block counts once, however many clients pin it
        self._states, self._index = states, states.index
        self._limit_bytes = limit_bytes
        self._by_client: dict[bytes, NDArray[np.void]] = {}  # records of _PIN
        self._hold = states.hold(np.empty(0, np.intp), fixed=False)
        self._next_expiry = np.inf  # or earlier

    @property
    def slots(self) -> Slots:
        """Every block that anyone pins."""
        return self._hold.slots

    def pin(self, client: bytes, slots: Slots, until: float) -> Mask:
        """Pins the leading blocks that the limits allow. Returns which are pinned.

        The new time replaces any that this client gave for them before.
        """
        self.unpin_removed()  # or those would count against the limits
        mine = self._by_client.get(client, np.empty(0, _PIN))
        again = among(mine["slot"], np.sort(slots))
        mine, replaced = mine[~again], mine["slot"][again]
        others = sum(len(pins) for owner, pins in self._by_client.items() if owner != client)

        wanted = np.zeros(len(slots), bool)  # each block once, and no misses
        wanted[np.unique(slots, return_index=True)[1]] = True
        wanted &= slots != 0
        cost = footprints(self._index.size[slots]) * (wanted & ~among(slots, self._hold.slots))
        fits = (cost == 0) | (self.bytes + cost.cumsum() <= self._limit_bytes)
        granted = slots[wanted & fits][: max(_MAX_PINS - others - len(mine), 0)]

        new = np.empty(len(granted), _PIN)
        new["slot"], new["until"] = granted, until
        if len(granted := np.sort(granted)) or len(replaced):
            self._by_client[client] = np.concatenate((mine, new))
        self._hold.extend(added := granted[~among(granted, self._hold.slots)])
        self.bytes += total(footprints(self._index.size[added]))
        self._next_expiry = min(self._next_expiry, until)
        if not among(replaced, granted).all():
            self._end_holds()
        return among(slots, granted)

    def expire(self, now: float) -> None:
        if now >= self._next_expiry:
            self._by_client = {c: pins[pins["until"] > now] for c, pins in self._by_client.items()}
            self._end_holds()

    def unpin_all(self, client: bytes) -> None:
        if self._by_client.pop(client, None) is not None:
            self._end_holds()

    def unpin_removed(self) -> None:
        """Ends the pins on removed blocks, which would otherwise keep their space."""
        alive = self._index.alive
        if self._states.removed_blocks and not alive(self._hold.slots).all():
            self._by_client = {c: pins[alive(pins["slot"])] for c, pins in self._by_client.items()}
            self._end_holds()

    def _end_holds(self) -> None:
        """On the blocks that nobody pins any more."""
        self._by_client = {client: pins for client, pins in self._by_client.items() if len(pins)}
        lists = self._by_client.values()
        self._next_expiry = min((pins["until"].min() for pins in lists), default=np.inf)
        pinned = np.concatenate([np.empty(0, np.intp), *(pins["slot"] for pins in lists)])
        staying = among(self._hold.slots, np.sort(pinned))
        self.bytes -= total(footprints(self._index.size[self._hold.slots[~staying]]))
        self._hold.shrink(staying)
