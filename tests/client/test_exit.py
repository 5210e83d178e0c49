"""A program may end while its client is at work in the background."""

import subprocess
import sys

# A copy to another node calls np.union1d, whose C++ aborts if Python ends the thread inside it.
PROGRAM = """
import threading, time
import numpy as np
import kvstore_client
from kvstore_client.threads import ThreadPool

def work():
    np.union1d(tags := np.arange(20_000, dtype=np.uint32), tags)
    ends = time.monotonic() + 0.1
    started.set()
    while time.monotonic() < ends:
        np.union1d(tags, tags)
    print("done")

started = threading.Event()
ThreadPool(1).submit(work)
started.wait()
"""


def test_an_exit_waits_for_work_that_is_under_way():
    ended = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "done\n", "")
