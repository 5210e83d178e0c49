"""Checks that calls end by their deadlines."""

import contextlib
import time

# A busy host can take this long to run a thread whose timer has fired.
SLACK_S = 0.2


@contextlib.contextmanager
def ends_within(seconds):
    began = time.monotonic()
    yield
    late_s = time.monotonic() - began - seconds
    assert late_s < SLACK_S, f"it ended {late_s:.2f} s after its deadline of {seconds} s"
