"""Takes up changes to the files that hold tokens and certificates."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from kvstore_server.errors import SetupError

log = logging.getLogger(__name__)


@dataclass
class _Followed:
    paths: list[Path]
    reread: Callable[[], object]
    in_use: object
    last_seen: object = None


class Rereader:
    def __init__(self) -> None:
        self._followed: list[_Followed] = []

    def follow(self, paths: Iterable[Path | None], reread: Callable[[], object]) -> None:
        """Call this before the files are first read, so that no change is missed."""
        given = list(filter(None, paths))
        self._followed.append(_Followed(given, reread, _versions(given)))

    def check(self) -> None:
        for files in self._followed:
            before, files.last_seen = files.last_seen, _versions(files.paths)
            if files.last_seen == before != files.in_use:  # at rest, so not half written
                files.in_use = before
                try:
                    files.reread()
                except SetupError as error:
                    log.error("%s; keeping what was read before", error)


def _versions(paths: list[Path]) -> object:
    try:
        return [(stat.st_ino, stat.st_ctime_ns, stat.st_size) for stat in map(Path.stat, paths)]
    except OSError as error:
        return error.errno
