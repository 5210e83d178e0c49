"""Sizes, rates and lengths of time as people write them."""

import re
from typing import Annotated, ClassVar

from pydantic import BeforeValidator, ByteSize, TypeAdapter, ValidationError

_TIME_UNITS = {
    1: "s sec secs second seconds",
    60: "m min mins minute minutes",
    3600: "h hr hrs hour hours",
    86_400: "d day days",
    604_800: "w week weeks",
}
_SECONDS = {unit: seconds for seconds, units in _TIME_UNITS.items() for unit in units.split()}
_TIME_PART = r"(\d+(?:\.\d+)?)\s*([a-z]+)\s*"
_LONGEST_S = 3650 * 86_400


class Size(ByteSize):
    """`64GB` is decimal. `64GiB`, `64Gi` and `64G` are binary, as in Docker, dd and fio."""

    byte_sizes: ClassVar[dict[str, float]] = ByteSize.byte_sizes | {  # type: ignore[misc]
        letter + suffix: 1024**power
        for power, letter in enumerate("kmgtp", 1)
        for suffix in ("", "i")
    }
    # Anchored, or "1,5G" would pass as one byte.
    byte_string_pattern = r"^\s*(\d*\.?\d+)\s*([a-zA-Z]+)?\s*$"
    byte_string_re = re.compile(byte_string_pattern)


def _as_size_per_second(rate: object) -> str:
    """Drops the `/s` of a rate. `25Gb/s` and `25Gbps` are bits, as links are sold."""
    size = re.sub(r"(?i)\s*(/\s*|(?<=b)p)s\s*$", "", str(rate))
    return re.sub(r"(?<=[KMGT])b$", "bit", size)


Rate = Annotated[Size, BeforeValidator(_as_size_per_second)]


def parse_size(text: str) -> int:
    try:
        return int(TypeAdapter(Size).validate_python(text))
    except ValidationError:
        raise ValueError(f"{text!r} is not a size, such as 512MiB or 3TB") from None


def show_size(count: float) -> str:
    return ByteSize(count).human_readable(separator=" ")


def parse_duration(given: object) -> float:
    """The seconds in `90`, `45m`, `1h30m` or `7 days`."""
    text = re.sub(r"^[\d.]+$", r"\g<0>s", str(given).strip().lower())
    parts = re.findall(_TIME_PART, text) if re.fullmatch(f"({_TIME_PART})+", text) else []
    seconds = sum(float(count) * _SECONDS.get(unit, float("nan")) for count, unit in parts)
    if not 1 <= seconds <= _LONGEST_S:
        raise ValueError(f"{given!r} is not a time from 1s to 3650d, such as 45m, 12h or 7d")
    return seconds


Duration = Annotated[float, BeforeValidator(parse_duration)]
