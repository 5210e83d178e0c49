"""Nodes enforce their own modes. Where one missed a change, or joined later, the client does."""

import numpy as np

from kvstore.modes import SETTING


def disputed(packed: list[bytes]) -> dict[int, int]:
    """From each node's modes: the models that they disagree on, and the mode that was set last."""
    nodes = [np.frombuffer(raw, SETTING, len(raw) // SETTING.itemsize).tolist() for raw in packed]
    in_order = sorted((row for rows in nodes for row in rows), key=lambda row: row[2])
    latest = {model: number for model, number, _ in in_order}
    known = [{model: number for model, number, _ in rows} for rows in nodes]
    return {m: number for m, number in latest.items() if any(k.get(m, 0) != number for k in known)}
