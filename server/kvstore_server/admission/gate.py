"""Admits new conversations while average demand leaves headroom.

A conversation's load comes later, in the reads of its next turns. A gate that simply reopened would
let a crowd in before it felt them, and swing. So once it has closed, it reopens at a pace: the
rate of admissions so far, scaled by how much of the budget those have been using.
"""

import math
from collections import deque
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

from kvstore.arrays import Array

AVERAGE_S = 10.0

_HISTORY_S = 120.0  # long enough to see whole conversations
_CALM_S = 10.0  # without a refusal, and the pace is lifted
_RIPPLE_S = 4.0
_RIPPLE = 1.25  # of the budget, as are the next three
_REOPEN_AT = 0.9
_PACE_FOR = 0.8
_UNPACED_BELOW = 0.25
_MOST_MODELS = 64
_PEAK_WINDOW_S = 60


class Resource(IntEnum):
    FLASH = 0
    LINK_OUT = 1
    LINK_IN = 2


def _each_resource() -> Array:
    return np.zeros(len(Resource))


@dataclass
class _Model:
    demand: Array = field(default_factory=_each_resource)  # bytes a second, over AVERAGE_S
    admitted: float = 0.0  # conversations a second, over _HISTORY_S
    used: float = 0.0  # of its budget, over _HISTORY_S
    calm_s: float = 0.0  # since the last refusal
    over_s: float = 0.0  # since it was last within its budget
    closed_for_s: float = 0.0
    pace: float = math.inf  # admissions a second
    credit: float = 0.0


class Gate:
    def __init__(self, headroom: float, now: float) -> None:
        self.headroom = headroom
        self.capacity = np.full(len(Resource), np.inf)
        self.demand = _each_resource()
        self._models: dict[int, _Model] = {}
        self._updated = self._second_began = now
        self._this_second = _each_resource()
        self._seconds = deque([_each_resource()], _PEAK_WINDOW_S)

    @property
    def peak(self) -> Array:
        """The demand in the busiest second of the last minute."""
        peak: Array = np.max(self._seconds, axis=0)
        return peak

    @property
    def used(self) -> float:
        """The share of its budget that the busiest resource uses. Over 1 there is no headroom."""
        return float((self.demand / self.capacity).max()) * self.headroom

    @property
    def state(self) -> str:
        models = self._models.values()
        if self.headroom <= 1:
            return "off"
        if any(model.closed_for_s for model in models):
            return "closed"
        return "paced" if any(model.pace < math.inf for model in models) else "open"

    def has_room(self, share: float = 1.0) -> bool:
        return self.headroom <= 1 or self.used < share

    def charge(self, model: int, resource: Resource, count: int) -> None:
        self._model(model).demand[resource] += count / AVERAGE_S
        self._this_second[resource] += count

    def admit(self, model: int) -> float:
        """0 if a new conversation may start, or else the seconds after which to ask again."""
        state = self._model(model)
        if state.pace < math.inf:
            if state.closed_for_s or state.credit < 1:
                state.calm_s = 0.0
                return state.closed_for_s or min((1 - state.credit) / state.pace, AVERAGE_S)
            state.credit -= 1
        state.admitted += 1 / _HISTORY_S
        return 0.0

    def update(self, now: float, capacity: list[float]) -> None:
        """Call several times a second. A resource with no known limit has infinite capacity."""
        elapsed, self._updated = now - self._updated, now
        decay = math.exp(-elapsed / AVERAGE_S)
        self.capacity = np.array(capacity)
        if now - self._second_began >= 1:
            self._seconds.append(self._this_second / (now - self._second_began))
            self._this_second, self._second_began = _each_resource(), now

        for tag, model in list(self._models.items()):
            model.demand *= decay
            if model.admitted < 1e-3 and model.demand.max() < 1e3:
                del self._models[tag]
        self.demand = sum((model.demand for model in self._models.values()), _each_resource())
        budget = self.capacity / self.headroom if self.headroom > 1 else np.inf
        for model in self._models.values():
            # What the others leave, but never nothing, or a new model could not warm up.
            left, least = budget - (self.demand - model.demand), budget / (2 * len(self._models))
            _steer(model, float((model.demand / np.maximum(left, least)).max()), elapsed)

    def _model(self, tag: int) -> _Model:
        if tag not in self._models and len(self._models) >= _MOST_MODELS:
            tag = 0  # the rest share one
        if (model := self._models.get(tag)) is None:
            model = self._models[tag] = _Model()
        return model


def _steer(model: _Model, used: float, elapsed: float) -> None:
    decay = math.exp(-elapsed / _HISTORY_S)
    model.admitted *= decay
    model.used += (used - model.used) * (1 - decay)
    model.calm_s += elapsed
    model.over_s = model.over_s + elapsed if used > 1 else 0.0
    # The average ripples with each burst, and a ripple must not close an open gate.
    ripple = model.pace == math.inf and used < _RIPPLE and model.over_s < _RIPPLE_S
    if used > (_REOPEN_AT if model.closed_for_s else 1) and not ripple:
        model.closed_for_s = max(AVERAGE_S * math.log(used / _REOPEN_AT), 0.1)
        model.pace, model.credit, model.calm_s = 0.0, 1.0, 0.0
    elif used < _UNPACED_BELOW or model.calm_s > _CALM_S:
        model.closed_for_s, model.pace = 0.0, math.inf
    elif model.pace < math.inf:
        model.closed_for_s = 0.0
        model.pace = max(model.admitted * _PACE_FOR / model.used, 1 / AVERAGE_S)
        model.credit = min(model.credit + model.pace * elapsed, max(2 * model.pace, 2))
