"""Moves an encrypted drive's blocks. Their ciphertext passes through a buffer, the *stage*."""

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

from kvstore.arrays import Mask, Offsets, Positions, Sizes, batches, round_up, starts_of
from kvstore_server.flash.device import transfers
from kvstore_server.flash.device.files import Files
from kvstore_server.flash.device.pool import Pool
from kvstore_server.flash.device.transfers import ReadOutcome
from kvstore_server.flash.format.cipher import Cipher, rows_as_bytes
from kvstore_server.flash.format.layout import NONCE_BYTES, TAG_BYTES, Seals
from kvstore_server.space import PAGE, footprints

# The small blocks of one write must all fit at once: they share pages, and pages are written whole.
_STAGE_BYTES = 8 << 20
_MAX_STAGES = 64


def _new_stage() -> memoryview:
    stage = mmap.mmap(-1, _STAGE_BYTES + PAGE, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # a kernel may have no huge pages
        stage.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(stage)


_stages = Pool(_new_stage, _MAX_STAGES)
discard_stages = _stages.discard_all


def write(
    files: Files, arena: memoryview, ram: Offsets, offsets: Offsets, sizes: Sizes
) -> tuple[int, Seals]:
    cipher = cast(Cipher, files.coding)
    seals = np.hstack((cipher.nonces.take(len(ram)), np.empty((len(ram), TAG_BYTES), np.uint8)))
    with _stages.lease() as stage:
        written = _StagedTransfer(files, cipher, stage, arena, ram, offsets, sizes, seals).write()
    return written, seals


def read(
    files: Files, arena: memoryview, ram: Offsets, offsets: Offsets, sizes: Sizes, seals: Seals
) -> ReadOutcome:
    cipher = cast(Cipher, files.coding)
    with _stages.lease() as stage:
        return _StagedTransfer(files, cipher, stage, arena, ram, offsets, sizes, seals).read()


@dataclass
class _StagedTransfer:
    """Blocks that fit the stage take one call of the cipher each. Larger ones go in pieces.

    Blocks lie back to back in the stage, as on the drive, so that their transfers merge. But the
    cipher puts a block's tag, or looks for it, right behind the block, where the next one starts.
    So a write goes forwards, and saves each tag before the next block covers it. A read goes
    backwards, and puts each tag over a block that is already decrypted.
    """

    files: Files
    cipher: Cipher
    stage: memoryview
    arena: memoryview
    ram: Offsets
    offsets: Offsets
    sizes: Sizes
    seals: Seals

    def __post_init__(self) -> None:
        self._nonces, self._tags = self.seals[:, :NONCE_BYTES], self.seals[:, NONCE_BYTES:]
        self._fits = self.sizes <= _STAGE_BYTES
        self._outcome = ReadOutcome(np.ones(len(self.sizes), bool))

    def write(self) -> int:
        written, arena, stage = 0, self.arena, self.stage
        encrypt = self.cipher.payloads.encrypt_into
        for which, places in self._stagefuls():
            tags = bytearray()
            for nonce, ram_start, ram_end, start, end in self._spans(which, places):
                encrypt(nonce, arena[ram_start:ram_end], None, stage[start:end])
                tags += stage[end - TAG_BYTES : end]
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
        for which, places in self._stagefuls():
            was_read = good[which] = self._read(places, self.offsets[which], self.sizes[which])
            which, places = which[was_read][::-1], places[was_read][::-1]
            tags = rows_as_bytes(self._tags[which])
            for n, (nonce, ram_start, ram_end, start, end) in enumerate(self._spans(which, places)):
                stage[end - TAG_BYTES : end] = tags[n]
                try:
                    decrypt(nonce, stage[start:end], None, arena[ram_start:ram_end])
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

    def _read(self, places: Offsets, offsets: Offsets, sizes: Sizes) -> Mask:
        outcome = transfers.read(self.files, self.stage, places, offsets, sizes)
        self._outcome.read_bytes += outcome.read_bytes
        self._outcome.error = max(self._outcome.error, outcome.error)
        return outcome.good

    def _stagefuls(self) -> Iterator[tuple[Positions, Offsets]]:
        """Blocks that fit together, and their places in the stage."""
        which = self._fits.nonzero()[0]
        rooms = footprints(self.sizes[which])
        for part in batches(rooms, _STAGE_BYTES):
            yield which[part], starts_of(rooms[part])

    def _spans(
        self, which: Positions, places: Offsets
    ) -> Iterator[tuple[bytes, int, int, int, int]]:
        """Each block's nonce, its start and end in the arena, and in the stage with its tag."""
        ram, sizes = self.ram[which], self.sizes[which]
        edges = np.array((ram, ram + sizes, places, places + sizes + TAG_BYTES)).tolist()
        return zip(rows_as_bytes(self._nonces[which]), *edges, strict=True)

    def _stream(self, block: int) -> ciphers.Cipher[GCM]:
        return ciphers.Cipher(AES(self.cipher.payload_key), GCM(self._nonces[block].tobytes()))

    def _pieces(self, block: int) -> Iterator[tuple[memoryview, Offsets, Offsets, Sizes]]:
        """Each piece of a large block: its bytes, and its place in the stage, offset and size.

        The pieces are about equal. A short last one would be treated as a small, packed block.
        """
        start, size = self.ram.item(block), self.sizes.item(block)
        count = -(-size // _STAGE_BYTES)
        step = round_up(-(-size // count), PAGE)
        for done in range(0, size, step):
            piece = self.arena[start + done : start + min(done + step, size)]
            offset = self.offsets.item(block) + done
            yield piece, np.array([0]), np.array([offset]), np.array([len(piece)])
