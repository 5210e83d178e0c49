"""Sizes and rates as people write them."""

import re
from typing import Annotated, ClassVar

from pydantic import BeforeValidator, ByteSize, TypeAdapter, ValidationError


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


def _one_second(rate: object) -> str:
    """`25Gb/s` and `25Gbps` are bits, as links are sold."""
    size = re.sub(r"(?i)\s*(/\s*|(?<=b)p)s\s*$", "", str(rate))
    return re.sub(r"(?<=[KMGT])b$", "bit", size)


Rate = Annotated[Size, BeforeValidator(_one_second)]


def parse_size(text: str) -> int:
    try:
        return int(TypeAdapter(Size).validate_python(text))
    except ValidationError:
        raise ValueError(f"{text!r} is not a size, such as 512MiB or 3TB") from None


def show_size(count: float) -> str:
    return ByteSize(count).human_readable(separator=" ")
