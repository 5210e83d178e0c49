"""Ways to learn what an engine does not tell its plug-ins."""

import inspect
import traceback
from collections.abc import Callable, Iterator
from functools import partial, wraps
from types import FrameType
from typing import Any


def before(owner: Any, name: str, notify: Callable[..., object]) -> Callable[[], None]:
    """Calls `notify` ahead of a method, with the same arguments. Returns what undoes this."""
    method = getattr(owner, name)

    @wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        notify(*args, **kwargs)
        return method(*args, **kwargs)

    setattr(owner, name, wrapper)
    return partial(setattr, owner, name, method)


def after(owner: Any, name: str, notify: Callable[[], object]) -> None:
    """Calls `notify` whenever a method has returned."""
    method = getattr(owner, name)

    @wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        notify()
        return result

    setattr(owner, name, wrapper)


def calling_frames() -> Iterator[FrameType]:
    """From the nearest outwards."""
    return (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))


def find_on_stack(kind: type) -> Any:
    """The nearest object of this kind whose method has led to this call, or None."""
    callers = (frame.f_locals.get("self") for frame in calling_frames())
    return next((caller for caller in callers if isinstance(caller, kind)), None)
