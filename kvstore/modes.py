"""What may be done with a model's blocks."""

from enum import StrEnum

import numpy as np


class Mode(StrEnum):
    ON = "on"
    READ_ONLY = "read-only"
    OFF = "off"


MODES = tuple(Mode)  # by their numbers in a SETTING
SETTING = np.dtype([("model", "<u4"), ("mode", "<u4"), ("set_ns", "<i8")])
