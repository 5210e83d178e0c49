"""Whether processes keep their memory, descriptors and threads flat."""

import contextlib
import statistics
from collections import defaultdict
from pathlib import Path

import psutil

from tests.blocks import MIB

# Pools grow to their busiest moment, so each measure may rise by this much, and by a tenth.
_ALLOWED = {"MiB": 8, "descriptors": 10, "threads": 6, "arenas": 1}


class Usage:
    def __init__(self):
        self._samples = defaultdict(list)

    def sample(self, name, pid):
        with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError):  # reported elsewhere
            process = psutil.Process(pid)
            memory = process.memory_info()
            self._samples[name].append(
                {
                    "MiB": (memory.rss - memory.shared) / MIB,  # arenas are counted apart
                    "descriptors": process.num_fds(),
                    "threads": process.num_threads(),
                    "arenas": Path(f"/proc/{pid}/maps").read_text().count("kvstore-arena"),
                }
            )

    def changes(self):
        """Each measure's median in the run's second quarter and in its last, and if it is flat."""
        for name, samples in self._samples.items():
            quarter = max(len(samples) // 4, 1)
            for measure, allowed in _ALLOWED.items():
                early, late = (
                    statistics.median(sample[measure] for sample in part)
                    for part in (samples[quarter : 2 * quarter], samples[-quarter:])
                )
                yield name, measure, early, late, late <= 1.1 * early + allowed
