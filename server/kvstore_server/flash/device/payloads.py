"""Writes and reads blocks, plain or encrypted. These run in the drive's threads.

A block takes the same room either way, since its *seal* (the nonce and the tag) is kept in its
record. A plain block's seal is empty. `cryptography` takes 8 MiB, so a plain node never imports it.
"""

import numpy as np

from kvstore.arrays import Offsets, Sizes
from kvstore_server.flash.device import transfers
from kvstore_server.flash.device.files import Files
from kvstore_server.flash.device.transfers import ReadOutcome
from kvstore_server.flash.format.layout import Seals


def write(
    files: Files, arena: memoryview, ram: Offsets, offsets: Offsets, sizes: Sizes
) -> tuple[int, Seals]:
    """Like `transfers.write`, and also returns the blocks' seals."""
    if not files.coding.encrypts:
        return transfers.write(files, arena, ram, offsets, sizes), np.empty((len(ram), 0), np.uint8)
    from kvstore_server.flash.device import encrypted

    return encrypted.write(files, arena, ram, offsets, sizes)


def read(
    files: Files, arena: memoryview, ram: Offsets, offsets: Offsets, sizes: Sizes, seals: Seals
) -> ReadOutcome:
    """Like `transfers.read`. A block that is not as it was written counts as unread."""
    if not files.coding.encrypts:
        return transfers.read(files, arena, ram, offsets, sizes)
    from kvstore_server.flash.device import encrypted

    return encrypted.read(files, arena, ram, offsets, sizes, seals)


def discard_buffers(files: Files) -> None:
    """Unmaps the buffers in which the ciphertext of earlier transfers still lies."""
    if files.coding.encrypts:
        from kvstore_server.flash.device import encrypted

        encrypted.discard_stages()
