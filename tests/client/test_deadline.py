import time

import pytest

from kvstore_client.deadline import Deadline


def test_a_cancel_reaches_branches_and_waits_but_not_the_parent():
    root, interrupted = Deadline(60), []
    parent, sibling = root.branch(), root.branch()
    child = parent.branch()
    child.on_cancel(lambda: interrupted.append("before"))
    parent.cancel()
    child.on_cancel(lambda: interrupted.append("after"))

    assert interrupted == ["before", "after"]
    for deadline in parent, child, parent.branch():
        assert deadline.cancelled
        with pytest.raises(TimeoutError):
            deadline.next_wait_s()
    assert root.check() > 59 and sibling.check() > 59 and not root.cancelled


def test_a_branch_never_outlasts_its_parent():
    parent = Deadline(1)
    assert parent.branch(60).remaining_s <= 1 and parent.branch(0.1).remaining_s <= 0.1


def test_one_that_has_run_out_is_a_timeout_even_if_it_is_then_cancelled():
    deadline = Deadline(0.001)
    time.sleep(0.002)
    deadline.cancel()
    assert not deadline.cancelled
