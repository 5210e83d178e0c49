"""A node in which SIGUSR1 makes a function raise an error.

BROKEN_PART names the function, and may add ` in THREAD` for one that several threads call.
"""

import functools
import os
import pkgutil
import signal
import threading

from kvstore_server import main
from tests.nodes import ForkedNode


class BrokenNode(ForkedNode):
    module = "tests.server.broken"

    def __init__(self, part, *flags, log):
        self._part = part
        super().__init__(*flags, log=log)

    def break_part(self):
        """The part's next call fails, and only that one."""
        self.process.send_signal(signal.SIGUSR1)

    def _spawn(self, flags, environment):
        return super()._spawn(flags, environment | {"BROKEN_PART": self._part})


if __name__ == "__main__":
    function, _, thread = os.environ["BROKEN_PART"].partition(" in ")
    owner_name, _, name = function.rpartition(".")
    working, faults = getattr(owner := pkgutil.resolve_name(owner_name), name), []

    @functools.wraps(working)
    def breakable(*arguments, **options):
        if faults and thread in ("", threading.current_thread().name):
            raise faults.pop()
        return working(*arguments, **options)

    setattr(owner, name, breakable)
    signal.signal(signal.SIGUSR1, lambda *_: faults.append(ZeroDivisionError("a planted fault")))
    main.main()
