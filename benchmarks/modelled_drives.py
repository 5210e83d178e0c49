"""A node whose drives have set speeds, of which it is not told. Run it like `kvstore-server`.

A drive is a folder whose name ends in its speed, such as `a@200`, in MB/s. The model serves one
transfer at a time, in the order of arrival. The bytes do go to real files, and the syncs are real.
"""

import functools
import re
import threading
import time
from collections import defaultdict
from pathlib import Path

from kvstore.arrays import Offsets, Sizes, total
from kvstore_server import main
from kvstore_server.flash.device import aio
from kvstore_server.flash.device.files import Files

_busy_until: dict[str, float] = defaultdict(float)  # by drive, whichever tenant's folder is used
_lock = threading.Lock()


class ModelledFiles(Files):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        [(self._drive, speed)] = re.findall(r"(.*)@(\d+)", str(folder))
        self._bytes_per_s = int(speed) * 1e6

    def transfer(
        self, operation: int, addresses: aio.Addresses, lengths: Sizes, offsets: Offsets
    ) -> aio.Results:
        with _lock:
            start = max(_busy_until[self._drive], time.monotonic())
            _busy_until[self._drive] = end = start + total(lengths) / self._bytes_per_s
        results = super().transfer(operation, addresses, lengths, offsets)
        time.sleep(max(end - time.monotonic(), 0))
        return results


if __name__ == "__main__":
    main.run = functools.partial(main.run, open_folder=ModelledFiles)
    main.main()
