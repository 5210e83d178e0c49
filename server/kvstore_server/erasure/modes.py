"""Each model's mode, and when it was set."""

from collections.abc import Iterable
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from kvstore import ProtocolError
from kvstore.modes import MODES, SETTING, Mode
from kvstore.names import MAX_NAME, UNKNOWN, tag_of
from kvstore_server.index import Tags
from kvstore_server.waiting import Clock

_MAX_SETTINGS = 256


class ModeSetting(NamedTuple):
    label: Annotated[str, Field(max_length=MAX_NAME)]
    mode: Mode
    # Since 1970. Of two settings for one model, the later wins.
    set_ns: Annotated[int, Field(ge=0, lt=2**62)]


class Modes:
    """A return to `on` is kept too, or an older `off` on an absent node or drive would win."""

    def __init__(self, wall_clock: Clock) -> None:
        self.settings: dict[int, ModeSetting] = {}  # by the model's tag
        self._wall_clock = wall_clock
        self._summarise()

    def of(self, model: int) -> Mode:
        return setting.mode if (setting := self.settings.get(model)) else Mode.ON

    def set(self, label: str, mode: Mode) -> None:
        settings, model = self.settings, tag_of(label)
        if model not in settings and len(self.unwritable) > _MAX_SETTINGS:
            raise ProtocolError(f"{_MAX_SETTINGS} models are off or read-only; turn one on")
        # The new setting must win even if the wall clock has been set back.
        latest_ns = settings[model].set_ns if model in settings else 0
        self.merge([ModeSetting(label, mode, max(int(self._wall_clock() * 1e9), latest_ns + 1))])

    def merge(self, settings: Iterable[ModeSetting]) -> None:
        in_order = sorted((*self.settings.values(), *settings), key=lambda each: each.set_ns)
        latest = {tag_of(setting.label): setting for setting in in_order}
        # Beyond the limit, the oldest returns to `on` are forgotten first.
        kept = sorted(latest.items(), key=lambda s: (s[1].mode is not Mode.ON, s[1].set_ns))
        self.settings = dict(sorted(kept[-_MAX_SETTINGS:]))
        self._summarise()

    def _summarise(self) -> None:
        rows = [(tag, MODES.index(s.mode), s.set_ns) for tag, s in self.settings.items()]
        self.packed = np.array(rows, SETTING).tobytes()  # as Hello sends them
        self.unreadable = self._models(Mode.OFF)
        self.unwritable = self._models(Mode.OFF, Mode.READ_ONLY)

    def _models(self, *modes: Mode) -> Tags:
        """In order. A block whose model is not known might belong to any of them."""
        tags = [tag for tag, setting in self.settings.items() if setting.mode in modes]
        return np.array(sorted([*tags, UNKNOWN]) if tags else [], np.uint32)
