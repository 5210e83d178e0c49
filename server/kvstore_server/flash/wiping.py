"""Overwrites stretches of a data file with zeros. This runs in the drive's threads.

It reads first. So the live blocks that share a page are written back as they were, which a crash
cannot spoil, and pages that are clean already cost no wear.
"""

from dataclasses import dataclass

import numpy as np

from kvstore.arrays import Array, run_starts
from kvstore_server.flash import aio
from kvstore_server.flash.files import Files
from kvstore_server.flash.transfers import aligned_buffer, write_runs
from kvstore_server.space import PAGE, ranges


@dataclass
class Wiped:
    read_bytes: int
    written_bytes: int
    whole: bool  # False if a page that it shares with a live block could not be read


def wipe(files: Files, starts: Array, ends: Array, taken: Array) -> Wiped:
    """Leaves alone the pages that the `taken` extents touch."""
    pages = np.unique(ranges(starts // PAGE, (ends - 1) // PAGE + 1))
    buffer = np.asarray(aligned_buffer(len(pages) * PAGE))

    def runs(which: Array) -> tuple[Array, Array, Array]:
        first = run_starts(np.diff(pages[which]) == 1)
        lengths = np.diff(first, append=len(which)) * PAGE
        return buffer.ctypes.data + which[first] * PAGE, lengths, pages[which[first]] * PAGE

    addresses, lengths, offsets = runs(np.arange(len(pages)))
    results = files.transfer(aio.READ, addresses, lengths, offsets)
    unread = (results < 0).repeat(lengths // PAGE)
    stale, covered = np.zeros(len(pages), bool), np.zeros(len(pages), bool)
    used = buffer.reshape(-1, PAGE).max(axis=1) > 0
    places = pages.searchsorted(starts // PAGE) * PAGE + starts % PAGE
    for start, end in zip(places.tolist(), (places + ends - starts).tolist(), strict=True):
        covered[-(-start // PAGE) : end // PAGE] = True
        if buffer[start:end].max():
            buffer[start:end] = 0
            stale[start // PAGE : -(-end // PAGE)] = True

    begun = np.sort(taken[0]).searchsorted((pages + 1) * PAGE)
    ours = begun == np.sort(taken[1]).searchsorted(pages * PAGE, "right")
    due = (ours & np.where(unread, covered, stale & used)).nonzero()[0]
    written_bytes = write_runs(files, *runs(due)) if len(due) else 0
    whole = not (ours & unread & ~covered).any()
    return Wiped(int(results.clip(min=0).sum()), written_bytes, whole)
