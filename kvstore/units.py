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
_RATE = re.compile(r"(?i)\s*(\d*\.?\d+)\s*([kmgtp]i?)??(bit|b)?\s*(/\s*s|(?<=[bt])ps)?\s*")
_LEAST_BARE_LINK_RATE = 2_000_000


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
    """Drops the `/s` of a rate, and refuses one that could mean either bits or bytes.

    `25Gb/s` and `25gbps` are bits, as links are sold. `25GB/s` and `25GBps` are bytes.
    """
    if not (parts := _RATE.fullmatch(str(rate))):
        return str(rate)
    count, prefix, unit, per = parts.groups("")
    as_sold = unit == "b" and (per.lower() == "ps" or prefix in ("K", "M", "G", "T"))
    if as_sold or unit.lower() == "bit":
        return f"{count}{prefix}bit"
    if (unit == "B" and per != "PS") or not unit:
        return f"{count}{prefix}{unit}"
    if "i" in prefix.lower() and (unit != "b" or prefix.islower()):  # `200mib/s`
        return f"{count}{prefix}B"
    raise _bits_or_bytes(rate, count + prefix.capitalize())


def _checked_link_rate(rate: object) -> object:
    """To people a `25G` link has bits, and /sys gives its speed as a bare number of Mbit/s."""
    if (parts := _RATE.fullmatch(str(rate))) and not parts[3]:
        count, prefix = parts[1], parts[2]
        if prefix and "i" not in prefix.lower():
            raise _bits_or_bytes(rate, count + prefix.upper())
        if not prefix and 0 < float(count) < _LEAST_BARE_LINK_RATE:
            raise ValueError(f"{rate!r} has no unit; write {count}Mbit/s or {count}B/s")
    return rate


def _bits_or_bytes(rate: object, size: str) -> ValueError:
    return ValueError(f"{rate!r} could be bits or bytes; write {size}bit/s or {size}B/s")


Rate = Annotated[Size, BeforeValidator(_as_size_per_second)]
LinkRate = Annotated[Rate, BeforeValidator(_checked_link_rate)]


def parse_rate(text: str, *, of_link: bool = False) -> int:
    """In bytes a second."""
    size = _as_size_per_second(_checked_link_rate(text) if of_link else text)
    try:
        return parse_size(size)
    except ValueError:
        raise ValueError(f"{text!r} is not a rate, such as 7GB/s or 25Gbit/s") from None


def parse_size(text: str) -> int:
    try:
        return int(TypeAdapter(Size).validate_python(text))
    except ValidationError:
        raise ValueError(f"{text!r} is not a size, such as 512MiB or 3TB") from None


def show_size(count: float) -> str:
    return ByteSize(count).human_readable(separator=" ")


def parse_duration(given: object) -> float:
    """The seconds in `90`, `45m`, `1h30m` or `7 days`."""
    if months := re.fullmatch(r"\s*([\d.]+)\s*M\s*", str(given)):
        raise ValueError(f"{given!r} could be minutes or months; write {months[1]}min, or use days")
    text = re.sub(r"^[\d.]+$", r"\g<0>s", str(given).strip().lower())
    parts = re.findall(_TIME_PART, text) if re.fullmatch(f"({_TIME_PART})+", text) else []
    seconds = sum(float(count) * _SECONDS.get(unit, float("nan")) for count, unit in parts)
    if not 1 <= seconds <= _LONGEST_S:
        raise ValueError(f"{given!r} is not a time from 1s to 3650d, such as 45m, 12h or 7d")
    return seconds


Duration = Annotated[float, BeforeValidator(parse_duration)]
