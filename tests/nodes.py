"""Real nodes for tests."""

import contextlib
import signal

import psutil

from kvstore_client.local import LocalNode
from tests.blocks import eventually
from tests.forking import ForkedProcess


class ForkedNode(LocalNode):
    """It starts several times sooner. To measure a node's memory, use a LocalNode instead."""

    module = "kvstore_server"

    def _spawn(self, flags, environment):
        return ForkedProcess(self.module, flags, environment, self._log)


@contextlib.contextmanager
def frozen(node):
    node.process.send_signal(signal.SIGSTOP)
    eventually(lambda: psutil.Process(node.process.pid).status() == psutil.STATUS_STOPPED)
    try:
        yield
    finally:
        node.process.send_signal(signal.SIGCONT)


def shards_of(node):
    """The processes of its shards that run, by their numbers."""
    found = {}
    for child in psutil.Process(node.process.pid).children():
        with contextlib.suppress(psutil.Error, IndexError, ValueError):  # it starts, or has ended
            found[int(child.cmdline()[-2])] = child
    return found


def break_drive(folder):
    """Its data file goes, and the node cannot make another, so the drive stays out."""
    (folder / "kvstore.data").unlink()
    (folder / "kvstore.data").mkdir()
