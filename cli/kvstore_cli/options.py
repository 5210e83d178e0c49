"""Options that several commands take."""

from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Option

from kvstore.protocol import MAX_BLOCK_BYTES
from kvstore.units import parse_duration, parse_rate, parse_size, show_size

# Not /tmp, which is often memory and may refuse O_DIRECT.
DEFAULT_SCRATCH = Path("/var/tmp")


def target_option(description: str) -> Any:
    return Option("--target", "-t", metavar="TARGET", envvar="KVSTORE_TARGET", help=description)


Json = Annotated[bool, Option("--json", help="Print the report as JSON.")]
Target = Annotated[str | None, target_option("The store. Default: a throwaway local node.")]
Patience = Annotated[
    float, Option(min=0, metavar="SECONDS", help="Give up if no block is taken for this long.")
]
Scratch = Annotated[
    Path,
    Option(
        metavar="FOLDER",
        envvar="KVSTORE_SCRATCH",
        help="Where to put the throwaway drives. Its file system needs O_DIRECT.",
    ),
]


def tier_bytes(text: str) -> int:
    return _size(text, 1 << 20, 1 << 47)


def block_bytes(text: str) -> int:
    return _size(text, 1, MAX_BLOCK_BYTES)


def bytes_per_s(text: str, *, of_link: bool = False) -> int:
    try:
        rate = parse_rate(text, of_link=of_link)
    except ValueError as error:
        raise BadParameter(str(error)) from None
    if not 1e6 <= rate <= 1e15:
        raise BadParameter(f"{text!r} is not a rate of 1MB/s or more, such as 7GB/s or 25Gbit/s")
    return rate


def duration_s(text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise BadParameter(str(error)) from None


def _size(text: str, least: int, most: int) -> int:
    try:
        size = parse_size(text)
    except ValueError as error:
        raise BadParameter(str(error)) from None
    if not least <= size <= most:
        raise BadParameter(f"{text!r} is not between {show_size(least)} and {show_size(most)}")
    return size
