"""Each model's mode, and when it was set."""

from collections.abc import Iterable
from time import time_ns
from typing import NamedTuple

import numpy as np

from kvstore import ProtocolError
from kvstore.arrays import Array
from kvstore.modes import MODES, SETTING, Mode
from kvstore.names import UNKNOWN, tag_of

_MOST_SETTINGS = 256


class Setting(NamedTuple):
    label: str
    mode: Mode
    set_ns: int


class Modes:
    """A return to `on` is kept too, so that it outranks what an absent node or drive remembers."""

    def __init__(self) -> None:
        self.settings: dict[int, Setting] = {}
        self._update()

    def of(self, model: int) -> Mode:
        return setting.mode if (setting := self.settings.get(model)) else Mode.ON

    def set(self, label: str, mode: Mode) -> None:
        settings, model = self.settings, tag_of(label)
        if model not in settings and len(settings) >= _MOST_SETTINGS:
            spare = [tag for tag, setting in settings.items() if setting.mode is Mode.ON]
            if not spare:
                raise ProtocolError(f"{_MOST_SETTINGS} models are off or read-only; turn one on")
            del settings[min(spare, key=lambda tag: settings[tag].set_ns)]
        latest_ns = settings[model].set_ns if model in settings else 0
        self.merge([Setting(label, mode, max(time_ns(), latest_ns + 1))])

    def merge(self, settings: Iterable[Setting]) -> None:
        in_order = sorted((*self.settings.values(), *settings), key=lambda each: each.set_ns)
        self.settings = {tag_of(setting.label): setting for setting in in_order}
        self._update()

    def _update(self) -> None:
        rows = [(tag, MODES.index(s.mode), s.set_ns) for tag, s in self.settings.items()]
        self.packed = np.array(rows, SETTING).tobytes()
        self.unreadable = self._models(Mode.OFF)
        self.unwritable = self._models(Mode.OFF, Mode.READ_ONLY)

    def _models(self, *modes: Mode) -> Array:
        tags = [tag for tag, setting in self.settings.items() if setting.mode in modes]
        return np.array(sorted([*tags, UNKNOWN]) if tags else [], np.uint32)
