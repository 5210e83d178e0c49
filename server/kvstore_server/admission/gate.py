"""Admits new conversations while average demand leaves headroom.

Each resource has a *budget*: its capacity divided by the headroom. The gate keeps a moving average
of the demand on each, and is in one of three states for each model:

    open ---(clearly over budget)---> closed <---(over budget)---.
      ^                                 '---(back under)---> paced
      '------------------(all who ask would fit, little demand, or nobody reads)

A refusal protects readers. So the gate does not close while there are none, and puts wait for room.

Two things make this harder than comparing a number with a limit.

The average is noisy. Conversations arrive at random, so a load that is within the budget is often
measured above it. An open gate therefore closes only when the excess is too large to be chance.

A conversation's load comes later, in the reads of its next turns. A gate that simply reopened would
let a crowd in before it felt them, and swing. So it reopens at a *pace*: the rate of admissions so
far, scaled by how much of the budget those have been using.
"""

import math
from collections import deque
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

ByResource = NDArray[np.float64]  # a figure for each Resource

AVERAGE_S = 10.0
_HISTORY_S = 120.0  # long enough to see whole conversations
_PEAK_WINDOW_S = 60
_MAX_MODELS = 64

# These are shares of the budget.
_BURST = 1.25  # a burst may lift the average this high, for up to _BURST_S
_REOPEN_AT = 0.9
_PACE_FOR = 0.8
_UNPACED_BELOW = 0.25

_BURST_S = 4.0
_CALM_S = 10.0  # a paced gate opens after this long without a refusal that it needed

_STANDARD_ERRORS = 3.5  # an excess of fewer is put down to chance
_MIN_SAMPLE = 4  # conversations over _HISTORY_S; with fewer, demand is taken as measured
_MAX_CHANCE = 0.75  # of the way from the budget to capacity; beyond that, reads would queue


class Resource(IntEnum):
    FLASH = 0
    LINK_OUT = 1
    LINK_IN = 2


def _zeros() -> ByResource:
    return np.zeros(len(Resource))


@dataclass
class _ModelGate:
    """The gate of one model. It is open if `pace` is infinite, and closed if `closed_for_s`."""

    demand: ByResource = field(default_factory=_zeros)  # bytes a second, over AVERAGE_S
    recent_admissions: float = 0.0  # conversations a second, over AVERAGE_S
    usual_admissions: float = 0.0  # the same over _HISTORY_S
    recent_refusals: float = 0.0  # over AVERAGE_S
    all_would_fit: bool = False  # at the load that recent conversations have brought
    usual_load: float = 0.0  # the share of its budget in use, over _HISTORY_S
    calm_s: float = 0.0  # since the last refusal that it needed
    over_s: float = 0.0  # since it was last within its budget
    # The load beyond the budget, summed over time, less what quieter moments have made up for.
    surplus_s: float = 0.0
    surplus_age_s: float = 0.0  # since that was last 0
    closed_for_s: float = 0.0  # how long demand would take to fall to _REOPEN_AT
    pace: float = math.inf  # admissions a second
    credit: float = 0.0  # admissions that the pace has earned, as in a token bucket

    def admit(self) -> float:
        if self.pace < math.inf:
            if self.closed_for_s or self.credit < 1:
                self.recent_refusals += 1 / AVERAGE_S
                if not self.all_would_fit:
                    self.calm_s = 0.0
                return self.closed_for_s or min((1 - self.credit) / self.pace, AVERAGE_S)
            self.credit -= 1
        self.recent_admissions += 1 / AVERAGE_S
        self.usual_admissions += 1 / _HISTORY_S
        return 0.0

    def update(self, load: float, elapsed_s: float, headroom: float, *, has_readers: bool) -> None:
        """`load` is the share of its budget that the model uses now."""
        decay, recent_decay = math.exp(-elapsed_s / _HISTORY_S), math.exp(-elapsed_s / AVERAGE_S)
        self.recent_admissions *= recent_decay
        self.recent_refusals *= recent_decay
        self.usual_admissions *= decay
        # When capacity collapses, earlier demand looks far larger than all that the node can do.
        # Remembering that would hold the pace down for many minutes after a slow spell.
        possible = min(load, headroom)
        self.usual_load += (possible - self.usual_load) * (1 - decay)
        # The pace remembers minutes. This sees in seconds that a drive is quick again, or that
        # conversations have become lighter.
        asked = self.recent_admissions + self.recent_refusals
        self.all_would_fit = load * asked < _REOPEN_AT * self.recent_admissions
        self.calm_s += elapsed_s
        self.over_s = self.over_s + elapsed_s if load > 1 else 0.0
        self.surplus_s = max(self.surplus_s + (possible - 1) * elapsed_s, 0.0) * has_readers
        self.surplus_age_s = self.surplus_age_s + elapsed_s if self.surplus_s else 0.0

        if (has_readers or self.closed_for_s) and self._must_be_closed(load, headroom):
            self.closed_for_s = max(AVERAGE_S * math.log(load / _REOPEN_AT), 0.1)
            self.pace, self.credit, self.calm_s = 0.0, 1.0, 0.0
        elif not has_readers or load < _UNPACED_BELOW or self.calm_s > _CALM_S:
            self.closed_for_s, self.pace = 0.0, math.inf
        elif self.pace < math.inf:
            self.closed_for_s = 0.0
            self.pace = max(self.usual_admissions * _PACE_FOR / self.usual_load, 1 / AVERAGE_S)
            self.credit = min(self.credit + self.pace * elapsed_s, max(2 * self.pace, 2))

    def _must_be_closed(self, load: float, headroom: float) -> bool:
        if self.closed_for_s:
            return load > _REOPEN_AT
        if self.pace < math.inf or load <= 1:
            return load > 1
        is_burst = load < _BURST and self.over_s < _BURST_S
        near_capacity = load > 1 + _MAX_CHANCE * (headroom - 1)
        return not is_burst and (near_capacity or self._is_beyond_chance(load))

    def _is_beyond_chance(self, load: float) -> bool:
        """Whether the excess is too large, or has lasted too long, to be sampling error.

        A count of n random arrivals has a standard error of 1 / sqrt(n) of itself. A moving average
        is worth the arrivals of twice its time.
        """
        if self.usual_admissions * _HISTORY_S < _MIN_SAMPLE:
            return True
        rate = max(self.recent_admissions, self.usual_admissions)
        short_s, long_s = 2 * AVERAGE_S, 2 * AVERAGE_S + self.surplus_age_s
        errors_now = (load - 1) * math.sqrt(rate * short_s)
        errors_over_time = self.surplus_s / long_s * math.sqrt(rate * long_s)
        return max(errors_now, errors_over_time) > _STANDARD_ERRORS


class Gate:
    def __init__(self, headroom: float, now: float) -> None:
        self.headroom = headroom
        self.capacity: ByResource = np.full(len(Resource), np.inf)  # bytes a second, as is demand
        self.demand = _zeros()
        self.read_at = -math.inf  # when someone last wanted blocks from flash or over the link
        self.is_open = True  # to every model, until the next update
        self.is_quiet = False  # it is open, and has had no call since the last update
        self._models: dict[int, _ModelGate] = {}  # by tag
        self._updated = self._second_began = now
        self._this_second = _zeros()
        self._seconds = deque([_zeros()], _PEAK_WINDOW_S)

    @property
    def remembers_traffic(self) -> bool:
        return bool(self._models)

    @property
    def peak(self) -> ByResource:
        """The demand in the busiest second of the last minute."""
        peak: ByResource = np.max(self._seconds, axis=0)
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
        """Counts bytes that were moved for a model."""
        self._model(model).demand[resource] += count / AVERAGE_S
        self._this_second[resource] += count

    def admit(self, model: int) -> float:
        """0 if a new conversation may start, or else the seconds after which to ask again."""
        return self._model(model).admit()

    def update(self, now: float, capacity: list[float]) -> None:
        """Call several times a second. A resource with no known limit has infinite capacity."""
        elapsed_s, self._updated = now - self._updated, now
        decay = math.exp(-elapsed_s / AVERAGE_S)
        self.capacity = np.array(capacity)
        if now - self._second_began >= 1:
            self._seconds.append(self._this_second / (now - self._second_began))
            self._this_second, self._second_began = _zeros(), now

        for tag, model in list(self._models.items()):
            model.demand *= decay
            if model.usual_admissions < 1e-3 and model.demand.max() < 1e3:  # it has gone quiet
                del self._models[tag]
        self.demand = sum((model.demand for model in self._models.values()), _zeros())
        budget = self.capacity / self.headroom if self.headroom > 1 else np.inf
        for model in self._models.values():
            # A model's budget is what the others leave. It has a floor, or a new model could never
            # warm up beside one that takes everything.
            left, floor = budget - (self.demand - model.demand), budget / (2 * len(self._models))
            load = float((model.demand / np.maximum(left, floor)).max())
            model.update(load, elapsed_s, self.headroom, has_readers=now - self.read_at < AVERAGE_S)
        self.is_quiet = self.is_open = self.state in ("open", "off")

    def _model(self, tag: int) -> _ModelGate:
        self.is_quiet = False
        if tag not in self._models and len(self._models) >= _MAX_MODELS:
            tag = 0  # the rest share one gate
        if (model := self._models.get(tag)) is None:
            model = self._models[tag] = _ModelGate()
        return model
