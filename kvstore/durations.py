"""Lengths of time as people write them."""

import re
from typing import Annotated

from pydantic import BeforeValidator

_UNITS = {
    1: "s sec secs second seconds",
    60: "m min mins minute minutes",
    3600: "h hr hrs hour hours",
    86_400: "d day days",
    604_800: "w week weeks",
}
_SECONDS = {unit: seconds for seconds, units in _UNITS.items() for unit in units.split()}
_PART = r"(\d+(?:\.\d+)?)\s*([a-z]+)\s*"
_LONGEST_S = 3650 * 86_400


def parse_duration(given: object) -> float:
    """The seconds in `90`, `45m`, `1h30m` or `7 days`."""
    text = re.sub(r"^[\d.]+$", r"\g<0>s", str(given).strip().lower())
    parts = re.findall(_PART, text) if re.fullmatch(f"({_PART})+", text) else []
    seconds = sum(float(count) * _SECONDS.get(unit, float("nan")) for count, unit in parts)
    if not 1 <= seconds <= _LONGEST_S:
        raise ValueError(f"{given!r} is not a time from 1s to 3650d, such as 45m, 12h or 7d")
    return seconds


Duration = Annotated[float, BeforeValidator(parse_duration)]
