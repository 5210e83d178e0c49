"""The node's log, on stderr: JSON lines, or plain text for a person at a terminal."""

import logging
import sys
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic

from pythonjsonlogger.json import JsonFormatter

from kvstore.commands import printable

_WINDOW_S = 10.0
_LINES_A_WINDOW = 5


def configure(level: str, shard: int | None = None) -> None:
    handler = logging.StreamHandler()
    if shard is not None:
        handler.addFilter(_FromShard(shard))
    handler.setFormatter(_TextFormatter() if sys.stderr.isatty() else _json_formatter())
    handler.addFilter(RateLimit())
    logging.basicConfig(level=level.upper(), handlers=[handler])
    logging.captureWarnings(True)


class _FromShard(logging.Filter):
    def __init__(self, number: int) -> None:
        super().__init__()
        self._number = number

    def filter(self, record: logging.LogRecord) -> bool:
        record.shard = self._number
        return True


@dataclass
class _LineCount:
    end: float
    lines: int = 0


class RateLimit(logging.Filter):
    """Bounds the warnings from each line of code, so that no client can flood the log.

    The next one to pass says how many were `suppressed`. An error is limited only if it has a
    traceback: the others each report something new, such as a failed drive.
    """

    def __init__(self, clock: Callable[[], float] = monotonic) -> None:
        super().__init__()
        self._clock = clock
        self._windows: dict[tuple[str, int], _LineCount] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno != logging.WARNING and not record.exc_info:
            return True
        place, now = (record.pathname, record.lineno), self._clock()
        window = self._windows.get(place)
        if window is None or now >= window.end:
            if window and window.lines > _LINES_A_WINDOW:
                record.suppressed = window.lines - _LINES_A_WINDOW
            window = self._windows[place] = _LineCount(now + _WINDOW_S)
        window.lines += 1
        return window.lines <= _LINES_A_WINDOW


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        count = getattr(record, "suppressed", 0)
        more = f" (and {count:,} like it before)" if count else ""
        shard = f"shard {record.shard}: " if hasattr(record, "shard") else ""
        message = shard + printable(record.message) + more
        return f"{self.formatTime(record)} {record.levelname} {message}"


def _json_formatter() -> logging.Formatter:
    names = {"levelname": "level", "name": "logger", "exc_info": "traceback"}
    return JsonFormatter(["levelname", "name", "message"], rename_fields=names, timestamp="time")
