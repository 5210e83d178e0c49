"""What may be done with a model's blocks."""

from enum import StrEnum

import numpy as np


class Mode(StrEnum):
    ON = "on"
    READ_ONLY = "read-only"
    OFF = "off"


MODES = tuple(Mode)  # on the wire, a mode is its position here
# One model's mode as nodes and clients exchange it. Of two for one model, the one set later wins.
SETTING = np.dtype([("model", "<u4"), ("mode", "<u4"), ("set_ns", "<i8")])
