"""Nodes with shards, and what befalls those. As a script, this is one on drives that can fail."""

import contextlib
import functools
import os
import time
from pathlib import Path

import psutil

from kvstore_client import Client
from kvstore_server import main
from tests.blocks import eventually, figures
from tests.nodes import ForkedNode, shards_of
from tests.server.flash.faulty import FaultyFiles, Power


class FaultyNode(ForkedNode):
    """Its drives obey `set_fault`."""

    module = "tests.server.sharding.nodes"

    def _spawn(self, flags, environment):
        path = [str(Path(__file__).parents[3]), *filter(None, [environment.get("PYTHONPATH")])]
        return super()._spawn(flags, environment | {"PYTHONPATH": os.pathsep.join(path)})


def open_faulty(folder):
    return FaultyFiles(folder, Power())


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
    return True


def crash(node):
    """Kills the supervisor, and waits for its shards to let go of their drives."""
    shards = shards_of(node).values()
    node.kill()
    eventually(lambda: all(map(has_ended, shards)))


def kill_shard(node, number, **credentials):
    """Returns the seconds until it is back."""
    with Client(node.address, **credentials) as client:
        before, began = figures(client)["shard_restarts"], time.monotonic()
        shards_of(node)[number].kill()
        eventually(lambda: is_whole(client, restarts=before + 1))
    return time.monotonic() - began


def is_whole(client, restarts=0):
    node = figures(client)
    return node["up"] and node["shard_restarts"] >= restarts and not node["shards_away"]


@contextlib.contextmanager
def shard_away(node, number, **credentials):
    """Kills a shard, and holds up the start of the next one."""
    (old := shards_of(node)[number]).kill()
    new = eventually(lambda: (each := shards_of(node).get(number)) != old and each)
    new.suspend()
    try:
        yield
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            new.resume()
    with Client(node.address, **credentials) as client:
        eventually(lambda: is_whole(client))


if __name__ == "__main__":
    from tests.server.sharding import nodes  # a shard must be able to import what it is sent

    main.run = functools.partial(main.run, open_folder=nodes.open_faulty)
    main.main()
