"""A drive's folder among other users of the host, and among the folders of other tenants."""

import contextlib
import os
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvstore_server.flash.check import check
from kvstore_server.flash.device.pool import Pool
from kvstore_server.flash.format import layout
from tests.server.flash.blocks import KIB, MIB, hits, store
from tests.server.flash.direct import Direct
from tests.server.flash.test_limits import bytes_on_disk


def modes(*paths):
    return {stat.S_IMODE(path.stat().st_mode) for path in paths}


@pytest.mark.parametrize("mask", [0, 0o022, 0o277])
def test_new_folders_and_files_are_private_whatever_the_umask(direct, folders, mask):
    folder, before = folders[0] / "tenants" / "acme", os.umask(mask)
    try:
        direct().restart(drive=[f"{folder}:1MiB"])
    finally:
        os.umask(before)
    assert modes(folder, folder.parent, folders[0]) == {0o700}
    assert modes(*folder.iterdir()) == {0o600}


@pytest.mark.parametrize(
    ("neighbour", "before", "after"),
    [("lost+found", 0o777, 0o700), ("theirs", 0o755, 0o755), ("tenants", 0o1777, 0o1777)],
)
def test_what_exists_is_made_private_but_for_a_shared_folder(
    direct, folders, caplog, neighbour, before, after
):
    node = direct(1, "1MiB")
    (folders[0] / "kvstore.node").touch()
    for path in (files := list(folders[0].iterdir())):
        path.chmod(0o666)
    (folders[0] / neighbour).mkdir()
    folders[0].chmod(before)
    node.restart()
    assert (modes(*files), modes(folders[0])) == ({0o600}, {after})
    assert ("is shared" in caplog.text) == (before == after)


def test_a_tenant_inside_a_drive_and_the_drive_leave_each_other_alone(direct, folders):
    outer, folder = direct(1, "2MiB"), folders[0] / "tenants" / "acme"
    with contextlib.closing(Direct(drive=[f"{folder}:2MiB"]).start()) as inner:
        ours, theirs = store(outer, "ours", 8, 64 * KIB), store(inner, "theirs", 8, 64 * KIB)
        outer.delete(theirs)
        assert outer.erase()
        for node in outer, inner:
            node.restart()
        assert hits(outer, ours + theirs, 64 * KIB) == [True] * 8 + [False] * 8
        assert hits(inner, ours + theirs, 64 * KIB) == [False] * 8 + [True] * 8
    outer.stop()
    assert check(folders[0]).good_blocks == check(folder).good_blocks == 8


@pytest.mark.parametrize("size", [16, 3000, 64 * KIB])
def test_a_much_smaller_share_shrinks_all_the_files(direct, folders, size):
    node = direct(1, "12MiB")
    keys = store(node, "block", min(11 * MIB // size, 16_000), size)
    node.restart(drive=[f"{folders[0]}:1MiB"], allow_shrink=True)
    assert bytes_on_disk(folders[0]) <= MIB
    assert sum(hits(node, keys, size)) * (size + layout.RECORD.itemsize) > 0.5 * MIB
    assert node.erase()
    assert all(hits(node, store(node, "new", 4, size), size))


def test_threads_wait_their_turn_once_a_pool_is_full():
    pool, pairs = Pool(object, 2), threading.Barrier(2)

    def use(_):
        with pool.lease() as item:
            pairs.wait(20)
        return item

    with ThreadPoolExecutor(8) as threads:
        assert len(set(threads.map(use, range(8)))) == 2
