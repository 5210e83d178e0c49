"""A member does not serve from drives that missed erasures while the member itself was up."""

import shutil

import pytest

from kvstore_client import Client
from tests.blocks import KIB, contents, eventually, holds
from tests.client.cluster.nodes import free_port, holders, scattered, start_nodes, target
from tests.server.flash.faulty import QuicklyHealingNode, set_fault

KEYS, BLOCKS = scattered(20, "stale"), contents(20, 64 * KIB)


@pytest.fixture
def pair(stack, folders):
    """Each holds every block. The first has two drives."""
    drives = [f"--drive={folder}:32MiB" for folder in folders]
    nodes = start_nodes(stack, [["--node-id=a", *drives[:2]], drives[2:]])
    with Client(target(nodes), replicas=2) as client:
        assert client.put(KEYS, BLOCKS).all() and client.flush()
    return nodes


@pytest.fixture
def folders(tmp_path):
    return [tmp_path / name for name in "abc"]


def put_aside(folder):
    """The node finds the drive failed, or new and empty."""
    moved = folder.rename(folder.with_suffix(".moved"))  # so that the node adds no file meanwhile
    shutil.copytree(moved, folder.with_suffix(".aside"))
    shutil.rmtree(moved)


def put_back(folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.with_suffix(".aside").rename(folder)


def assert_starts_again_empty(pair):
    pair[0].start()
    # A client that misses the other member gives the stale node's own entry a newer version.
    with Client(f"{pair[0].address},127.0.0.1:{free_port()}") as client:
        assert not client.contains(KEYS).any()
    with Client(target(pair), replicas=2) as client:
        assert not holds(client, KEYS, BLOCKS).any() and not holders(pair, KEYS).any()
        eventually(lambda: client.put(KEYS, BLOCKS).all() and holders(pair, KEYS).all())


def test_a_stale_drive_that_returns_alone_is_emptied(pair, folders):
    pair[0].stop()
    put_aside(folders[0])
    pair[0].start()
    with Client(target(pair), replicas=2) as client:
        assert client.delete(KEYS).all() and client.flush()
    pair[0].stop()
    put_back(folders[0])
    shutil.rmtree(folders[1])
    assert_starts_again_empty(pair)


@pytest.mark.parametrize("failing", [1, 2])
def test_failed_drives_that_return_with_no_other_are_emptied(pair, folders, command, failing):
    for folder in folders[:failing]:
        put_aside(folder)
    with Client(pair[0].address) as client:
        drives = lambda: client.stats()[pair[0].address]["drives"]  # noqa: E731
        eventually(lambda: [drive["state"] for drive in drives()].count("failed") == failing)
        client.flush()
    with Client(target(pair), replicas=2) as client:
        assert client.delete(KEYS).all() and client.flush() == (failing == 1)
    assert command("clear", "--salt=stale", "--target", target(pair)).status == 1
    pair[0].kill()
    shutil.rmtree(folders[1], ignore_errors=True)
    for folder in folders[:failing]:
        put_back(folder)
    assert_starts_again_empty(pair)


def test_a_member_that_only_loses_a_drive_or_crashes_keeps_its_blocks(pair, folders):
    pair[0].kill()
    shutil.rmtree(folders[0])
    for _ in range(2):
        pair[0].start()
        with Client(target(pair), replicas=2) as client:
            assert holds(client, KEYS, BLOCKS).all()
        assert holders(pair[:1], KEYS).sum() == 10
        pair[0].kill()


def test_a_drive_that_returned_by_itself_is_not_stale(stack, folders):
    flags = [["--ram=8MiB", f"--drive={folder}:32MiB"] for folder in folders]
    pair = [stack.enter_context(QuicklyHealingNode(*flags[0])), *start_nodes(stack, flags[1:2])]
    with Client(target(pair), replicas=2, timeout=20) as client:
        assert client.put(KEYS, BLOCKS).all() and client.flush()
        set_fault(folders[0], sync="EIO")
        assert client.delete(KEYS[:10]).all() and not client.flush()
        set_fault(folders[0])
        eventually(client.flush)
    with Client(target(pair), replicas=2) as client:  # it puts the new epoch in the record
        assert client.contains(KEYS[10:]).all()
    pair[0].kill()
    pair[0].start()
    with Client(target(pair), replicas=2) as client:
        assert holds(client, KEYS, BLOCKS).tolist() == [False] * 10 + [True] * 10
    assert holders(pair[:1], KEYS).sum() == 10
