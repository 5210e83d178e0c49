"""Nodes enforce their own modes. Where one missed a change, or joined later, the client does."""

from weakref import WeakKeyDictionary

import numpy as np

from kvstore import Keys
from kvstore.arrays import Array
from kvstore.modes import MODES, SETTING, Mode
from kvstore_client.cluster.members import View

_disputes: "WeakKeyDictionary[View, dict[int, int]]" = WeakKeyDictionary()


def overruled(view: View, keys: Keys, *modes: Mode) -> Array:
    """The keys whose model the nodes disagree on, and that was last set to one of these modes."""
    if (latest := _disputes.get(view)) is None:
        latest = _disputes[view] = _disputed([peer.hello.modes for peer in view.peers])
    covered = np.zeros(len(keys), bool)
    for model, number in latest.items():
        if number in map(MODES.index, modes):
            covered |= keys.lineage["model"] == model
    return covered


def _disputed(packed: list[bytes]) -> dict[int, int]:
    nodes = [np.frombuffer(raw, SETTING, len(raw) // SETTING.itemsize).tolist() for raw in packed]
    in_order = sorted((row for rows in nodes for row in rows), key=lambda row: row[2])
    latest = {model: number for model, number, _ in in_order}
    known = [{model: number for model, number, _ in rows} for rows in nodes]
    return {m: number for m, number in latest.items() if any(k.get(m, 0) != number for k in known)}
