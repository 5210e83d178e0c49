"""Keys and contents for tests."""

import time

import numpy as np

from kvstore import Namespace
from kvstore_client import Client

KIB, MIB = 1 << 10, 1 << 20


def chain(count, salt=""):
    return Namespace("test", "uint8", 1, salt=str(salt)).keys(range(count))


def contents(count, size, seed=0):
    data = np.random.default_rng(seed).bytes(count * size)
    return np.frombuffer(data, np.uint8).reshape(count, size).copy()


def floats(count, size, seed=0):
    """Rows of bfloat16 values from a normal distribution, which compress much as KV does."""
    values = np.random.default_rng(seed).standard_normal((count, (size + 1) // 2), np.float32)
    return (values.view(np.uint32) >> 16).astype("<u2").view(np.uint8)[:, :size].copy()


def coded_chain(count, salt=""):
    return Namespace("test", "bfloat16", 1, salt=str(salt), codec="lossless").keys(range(count))


def where(index, test=None):
    """The slots that pass a test, or else the live ones."""
    return np.concatenate([np.empty(0, np.intp), *index.scan(test or index.alive)])


def figures(client):
    (node,) = client.stats().values()
    return node


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never became true"
        time.sleep(0.02)
    return value


def close_gate(node, keys):
    """Waits for an overloaded node to close. It does so only for readers, so this asks as one.

    The node must have one of the keys.
    """
    with Client(node.address, lane="tcp") as client:
        held = keys[client.contains(keys)]
        eventually(
            lambda: client.estimate(held) and figures(client)["admission"]["state"] == "closed"
        )


def holds(client, keys, blocks):
    """Which blocks hit. Those that do must be right."""
    hit = client.get_into(keys, out := np.zeros_like(blocks))
    assert np.array_equal(out[hit], blocks[hit])
    return hit
