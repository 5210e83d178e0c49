"""A payload is a list of byte views, so that it can be scattered and gathered without a copy."""

from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np

Views = list[memoryview]

# Below this, handing the GIL over and back costs more than the copy.
_UNLOCKED_COPY_BYTES = 32 << 10


def copy(target: memoryview, source: memoryview) -> None:
    if len(source) < _UNLOCKED_COPY_BYTES:
        target[:] = source
    else:
        np.asarray(target)[:] = source


class Cursor:
    """Walks through views as if they were one buffer."""

    def __init__(self, views: Iterable[memoryview]) -> None:
        self._views = deque(views)

    def __bool__(self) -> bool:
        return bool(self._views)

    def take(self, count: int) -> Views:
        """The next `count` bytes, or all that are left."""
        taken = []
        while count and self._views:
            view = self._views.popleft()
            if len(view) > count:
                self._views.appendleft(view[count:])
                view = view[:count]
            taken.append(view)
            count -= len(view)
        return taken

    def read_into(self, targets: Views) -> Views:
        """Copies the next bytes into the targets. Returns any part of them that stays unfilled."""
        sources = self._views
        for place, target in enumerate(targets):
            while wanted := len(target):
                if not sources:
                    return [target, *targets[place + 1 :]]
                if (size := len(source := sources.popleft())) > wanted:
                    sources.appendleft(source[wanted:])
                    copy(target, source[:wanted])
                    break
                copy(target[:size], source)
                target = target[size:]
        return []


def pieces(views: Views, piece_bytes: int) -> Iterator[Views]:
    """Cuts a payload into pieces of this size. The last may be shorter."""
    if len(views) == 1:  # the usual case, and twice as quick without a cursor
        for start in range(0, len(view := views[0]), piece_bytes):
            yield [view[start : start + piece_bytes]]
        return
    cursor = Cursor(views)
    while cursor:
        yield cursor.take(piece_bytes)


def skip(views: Views, count: int) -> Views:
    """What is left after the first `count` bytes."""
    for place, view in enumerate(views):
        if count < len(view):
            return [view[count:], *views[place + 1 :]]
        count -= len(view)
    return []


def copy_into(data: bytes, targets: Views) -> tuple[Views, bytes]:
    """Copies bytes, such as those that a socket read ahead, into the targets, in order.

    Returns the targets that are still to be filled, and the bytes that did not fit.
    """
    done = 0
    for place, target in enumerate(targets):
        piece = data[done : done + len(target)]
        target[: len(piece)] = piece
        if len(piece) < len(target):
            return [target[len(piece) :], *targets[place + 1 :]], b""
        done += len(piece)
    return [], data[done:]
