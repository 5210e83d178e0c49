"""Moves an encrypted drive's blocks, through buffers in which they are sealed and opened."""

import contextlib
import mmap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import ciphers
from cryptography.hazmat.primitives.ciphers.algorithms import AES
from cryptography.hazmat.primitives.ciphers.modes import GCM

from kvstore.arrays import Array, batches, round_up, starts_of
from kvstore_server.flash.device import transfers
from kvstore_server.flash.device.files import Files
from kvstore_server.flash.device.pool import Pool
from kvstore_server.flash.device.transfers import ReadOutcome
from kvstore_server.flash.format.cipher import Cipher, each_row
from kvstore_server.flash.format.layout import NONCE_BYTES, TAG_BYTES
from kvstore_server.space import PAGE, footprints

_STAGE_BYTES = 8 << 20  # a call's small blocks must fit at once, as they share pages
_MOST_STAGES = 64


def _new_stage() -> memoryview:
    stage = mmap.mmap(-1, _STAGE_BYTES + PAGE, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # a kernel may have no huge pages
        stage.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(stage)


_stages = Pool(_new_stage, _MOST_STAGES)


def write(
    files: Files, arena: memoryview, ram: Array, offsets: Array, sizes: Array
) -> tuple[int, Array]:
    cipher = cast(Cipher, files.coding)
    seals = np.hstack((cipher.nonces.take(len(ram)), np.empty((len(ram), TAG_BYTES), np.uint8)))
    with _stages.lease() as stage:
        return _StagedTransfer(
            files, cipher, stage, arena, ram, offsets, sizes, seals
        ).write(), seals


def read(
    files: Files, arena: memoryview, ram: Array, offsets: Array, sizes: Array, seals: Array
) -> ReadOutcome:
    cipher = cast(Cipher, files.coding)
    with _stages.lease() as stage:
        return _StagedTransfer(files, cipher, stage, arena, ram, offsets, sizes, seals).read()


@dataclass
class _StagedTransfer:
    """Blocks that fit the stage take one call of the cipher each. Larger ones go in pieces.

    They lie back to back, so that their transfers merge. The cipher wants each one's tag right
    behind it, which for a moment takes the start of the next.
    """

    files: Files
    cipher: Cipher
    stage: memoryview
    arena: memoryview
    ram: Array
    offsets: Array
    sizes: Array
    seals: Array

    def __post_init__(self) -> None:
        self._nonces, self._tags = self.seals[:, :NONCE_BYTES], self.seals[:, NONCE_BYTES:]
        self._fits = self.sizes <= _STAGE_BYTES
        self._outcome = ReadOutcome(np.ones(len(self.sizes), bool))

    def write(self) -> int:
        written, arena, stage = 0, self.arena, self.stage
        encrypt = self.cipher.payloads.encrypt_into
        for which, places in self._layouts():
            tags = bytearray()
            for nonce, a, b, c, d in self._spans(which, places):
                encrypt(nonce, arena[a:b], None, stage[c:d])
                tags += stage[d - TAG_BYTES : d]
            self._tags[which] = np.frombuffer(tags, (np.uint8, TAG_BYTES))
            extents = places, self.offsets[which], self.sizes[which]
            written += transfers.write(self.files, stage, *extents)
        for block in (~self._fits).nonzero()[0].tolist():
            encryptor = self._stream(block).encryptor()
            for piece, *extent in self._pieces(block):
                encryptor.update_into(piece, stage)
                written += transfers.write(self.files, stage, *extent)
            encryptor.finalize()
            self._tags[block] = memoryview(encryptor.tag)
        return written

    def read(self) -> ReadOutcome:
        arena, stage, good = self.arena, self.stage, self._outcome.good
        decrypt = self.cipher.payloads.decrypt_into
        for which, places in self._layouts():
            was_read = good[which] = self._read(places, self.offsets[which], self.sizes[which])
            which, places = which[was_read][::-1], places[was_read][::-1]
            tags = each_row(self._tags[which])
            for n, (nonce, a, b, c, d) in enumerate(self._spans(which, places)):
                stage[d - TAG_BYTES : d] = tags[n]
                try:
                    decrypt(nonce, stage[c:d], None, arena[a:b])
                except InvalidTag:
                    good[which[n]], self._outcome.altered = False, True
        for block in (~self._fits).nonzero()[0].tolist():
            good[block] = self._read_in_pieces(block)
        return self._outcome

    def _read_in_pieces(self, block: int) -> bool:
        decryptor = self._stream(block).decryptor()
        for piece, *extent in self._pieces(block):
            if not self._read(*extent).all():
                return False
            decryptor.update_into(self.stage[: len(piece)], piece)
        try:
            decryptor.finalize_with_tag(self._tags[block].tobytes())
        except InvalidTag:
            self._outcome.altered = True
            return False
        return True

    def _read(self, places: Array, offsets: Array, sizes: Array) -> Array:
        outcome = transfers.read(self.files, self.stage, places, offsets, sizes)
        self._outcome.read_bytes += outcome.read_bytes
        self._outcome.error = max(self._outcome.error, outcome.error)
        return outcome.good

    def _layouts(self) -> Iterator[tuple[Array, Array]]:
        """Blocks that fit together, and their places in the stage."""
        which = self._fits.nonzero()[0]
        rooms = footprints(self.sizes[which])
        for part in batches(rooms, _STAGE_BYTES):
            yield which[part], starts_of(rooms[part])

    def _spans(self, which: Array, places: Array) -> Iterator[tuple[bytes, int, int, int, int]]:
        """Each block's nonce, its start and end in the arena, and those in the stage."""
        ram, sizes = self.ram[which], self.sizes[which]
        a, b, c, d = np.array((ram, ram + sizes, places, places + sizes + TAG_BYTES)).tolist()
        return zip(each_row(self._nonces[which]), a, b, c, d, strict=True)

    def _stream(self, block: int) -> ciphers.Cipher[GCM]:
        return ciphers.Cipher(AES(self.cipher.payload_key), GCM(self._nonces[block].tobytes()))

    def _pieces(self, block: int) -> Iterator[tuple[memoryview, Array, Array, Array]]:
        """Each piece in the arena, and as a block in the stage. They are even, so none is small."""
        start, size = self.ram.item(block), self.sizes.item(block)
        step = round_up(-(-size // -(-size // _STAGE_BYTES)), PAGE)
        for done in range(0, size, step):
            piece = self.arena[start + done : start + min(done + step, size)]
            offset = self.offsets.item(block) + done
            yield piece, np.array([0]), np.array([offset]), np.array([len(piece)])
