"""Blocks whose bytes follow from their keys, so that a test need not keep them."""

import hashlib

import numpy as np

from kvstore import Namespace

SPACE = Namespace(model="flash", dtype="uint8", block_tokens=4)
KIB, MIB = 1 << 10, 1 << 20


def named(prefix, count):
    return SPACE.named([f"{prefix}-{n}" for n in range(count)])


def block(key, size, version=0):
    # With a prime period, bytes from the wrong place in the block differ too.
    period = hashlib.shake_128(key + version.to_bytes(4)).digest(min(size, 509))
    return (period * (size // len(period) + 1))[:size]


def blocks(keys, sizes):
    sizes = [sizes] * len(keys) if isinstance(sizes, int) else sizes
    return [block(key, int(size)) for key, size in zip(keys, sizes, strict=True)]


def store(client, prefix, count, sizes):
    """Puts and flushes new blocks, and returns their keys."""
    keys = named(prefix, count)
    assert client.put(keys, blocks(keys, sizes)).all()
    assert client.flush()
    return keys


def hits(client, keys, sizes):
    """Which blocks can be read. Each must be right."""
    found = client.get(keys)
    wanted = blocks(keys, sizes)
    wrong = [n for n, got in enumerate(found) if got is not None and got != wanted[n]]
    assert not wrong
    return [got is not None for got in found]


def traces(folders, keys):
    """Whether each key, or any 16 bytes in a row of its block, is anywhere in the drives' files."""
    raw = b"".join(path.read_bytes() for folder in folders for path in folder.glob("kvstore.*"))
    words = np.frombuffer(raw, "<u8", len(raw) // 8)
    words = np.sort(words[words != 0])

    def found(data):
        windows = np.ndarray(len(data) - 7, "<u8", data, strides=1)
        return bool((words[words.searchsorted(windows) % len(words)] == windows).any())

    return [found(key) or found(block(key, 509 + 7)) for key in keys]
