"""Checks the caller's host memory, in whatever form it came, and sees it as blocks."""

import sys
from collections.abc import Iterable, Iterator
from itertools import chain, islice, repeat
from operator import attrgetter
from typing import Any

import numpy as np

from kvstore.arrays import Array, Sizes
from kvstore.protocol import SIZE
from kvstore.views import Views
from kvstore_client.buffers.host import (
    Blocks,
    Rows,
    Scattered,
    Single,
    Strided,
    StridedRows,
    checked_size,
    flat,
)
from kvstore_client.deadline import STEP_ITEMS, Deadline

_NBYTES = attrgetter("nbytes")
_CHECKING_SHARE = 3 / 4  # of a call's time; it takes the rest to free the views that were made


def as_blocks(given: Any, count: int, deadline: Deadline, *, writable: bool) -> Blocks | Strided:
    """Checks the `blocks` of a put, or the `out` of a get_into, against the number of keys.

    Raises TimeoutError if a list is too long to check in time.
    """
    if isinstance(given, str | bytes | bytearray) or not hasattr(given, "__len__"):
        raise TypeError(
            f"expected an array, a tensor or a list of buffers, not {type(given).__name__}"
        )
    check_count(given, count)
    if not count or isinstance(given, list | tuple) or (array := as_array(given)) is None:
        return _from_list(given, deadline, writable)
    _check_writable(array, writable)
    if array.flags.c_contiguous:
        return Rows(flat(array), count)
    return StridedRows(array, writable, deadline)


def as_single(given: Any, writable: bool) -> Single | None:
    """The usual forms of a call's only block. None if it needs the checks of `as_blocks`."""
    if type(given) not in (np.ndarray, list) or not getattr(given, "ndim", 1) or len(given) != 1:
        return None
    try:
        view = memoryview(given[0] if isinstance(given, list) else given)
        usable = "O" not in view.format and not (writable and view.readonly)
        return Single(view.cast("B")) if usable else None
    except (TypeError, ValueError):
        return None


def as_scattered(blocks: list[Any]) -> Scattered:
    """For blocks that this client has read, which need no check."""
    views = [memoryview(block) for block in blocks]
    return Scattered(views, np.fromiter(map(len, views), SIZE, len(views)))


def check_count(given: Any, count: int) -> None:
    if len(given) != count:
        raise ValueError(f"there are {count} keys but {len(given)} buffers")


def checked_sizes(sizes: list[int]) -> Sizes:
    checked_size(min(sizes, default=1))
    checked_size(max(sizes, default=1))
    return np.array(sizes, SIZE)


def parts_in_steps(given: Any, counts: list[int], deadline: Deadline) -> Iterator[list[Any]]:
    """The buffers of a list's blocks, a few at a time. `counts` gets how many each block has."""

    def parts(blocks: list[Any]) -> Iterable[Any]:
        if not any(map(isinstance, blocks, repeat((list, tuple)))):
            counts.extend(repeat(1, len(blocks)))
            return blocks
        lists = [block if isinstance(block, list | tuple) else [block] for block in blocks]
        counts.extend(map(len, lists))
        return chain.from_iterable(lists)

    deadline = deadline.branch(deadline.remaining_s * _CHECKING_SHARE)
    return deadline.in_steps(chain.from_iterable(map(parts, deadline.in_steps(given))))


def block_sizes(part_sizes: list[int], counts: list[int]) -> Sizes:
    if counts.count(1) == len(counts):
        return checked_sizes(part_sizes)
    rest = iter(part_sizes)
    return checked_sizes([sum(islice(rest, count)) for count in counts])


def _from_list(given: Any, deadline: Deadline, writable: bool) -> Scattered | Strided:
    if len(given) <= STEP_ITEMS and (views := _plain_views(given, writable)):
        return Scattered(views, checked_sizes(list(map(len, views))))
    parts: list[Any] = []  # views of bytes, and any arrays that are strided
    counts: list[int] = []
    part_sizes: list[int] = []
    plain = True
    for buffers in parts_in_steps(given, counts, deadline):
        if (checked := _plain_views(buffers, writable)) is None:
            checked = [_checked_part(buffer, writable) for buffer in buffers]
            plain &= all(isinstance(part, memoryview) and len(part) for part in checked)
        parts += checked
        part_sizes += map(_NBYTES, checked)
    sizes = block_sizes(part_sizes, counts)
    if plain:
        return Scattered(parts, sizes, None if len(parts) == len(counts) else counts)
    ends = np.cumsum(counts)
    return Strided(
        lambda n: map(np.asarray, parts[ends[n] - counts[n] : ends[n]]), sizes, writable, deadline
    )


def _plain_views(buffers: Iterable[Any], writable: bool) -> Views | None:
    """The usual case, with little work for each buffer. None if any needs a closer look."""
    try:
        views = [memoryview(buffer) for buffer in buffers]
        kinds = set(map(attrgetter("format", "readonly"), views))
        if any("O" in kind or (writable and read_only) for kind, read_only in kinds):
            return None
        views = [view.cast("B") for view in views]
    except (TypeError, ValueError):  # a tensor, a stride, or a dtype that only NumPy knows
        return None
    return views if all(views) else None


def as_array(buffer: Any) -> Array | None:
    if isinstance(buffer, np.ndarray):
        return None if buffer.dtype.hasobject else np.asarray(buffer)
    if isinstance(buffer, memoryview):
        return np.asarray(buffer)
    torch = sys.modules.get("torch")  # whoever has a tensor has imported it
    if torch is None or not isinstance(buffer, torch.Tensor):
        return None
    if not buffer.is_cpu:
        raise TypeError(
            f"a tensor is on {buffer.device}; all must be on the CPU, or all on one CUDA device"
        )
    # NumPy lacks bfloat16 and the float8 types, and only the width matters here.
    same_width = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    array: Array = buffer.detach().view(same_width.get(buffer.element_size(), buffer.dtype)).numpy()
    return array


def _checked_part(buffer: Any, writable: bool) -> Any:
    """A view of its bytes, or an array if it is strided."""
    if (array := as_array(buffer)) is None:
        try:
            array = np.asarray(memoryview(buffer))
        except TypeError:
            raise TypeError(f"a block must be a buffer, not {type(buffer).__name__}") from None
        if array.dtype.hasobject:
            raise TypeError("a block must hold numbers, not Python objects")
    _check_writable(array, writable and array.size > 0)
    return flat(array).data if array.flags.c_contiguous else array


def _check_writable(array: Array, writable: bool) -> None:
    if writable and not array.flags.writeable:
        raise ValueError("an output buffer is read-only; use a bytearray, an array or a tensor")
