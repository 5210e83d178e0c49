"""An encrypted drive's keys, nonces, records and roster. docs/encryption.md has the design."""

import hmac
import secrets
from itertools import repeat
from threading import Lock

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from kvstore.arrays import Bytes, Mask, Positions
from kvstore_server.flash.format import layout
from kvstore_server.flash.format.keyfile import derive
from kvstore_server.flash.format.layout import (
    NONCE_BYTES,
    ROSTER_LENGTH,
    SEAL_BYTES,
    Coding,
    Records,
)

_NONCE = np.dtype([("count", "<u8"), ("run", "<u4")])
# A drive's id is a random salt, and then bytes derived from that and the key. So the label shows
# whether a key is the right one, before anything is decrypted.
_SALT_BYTES = 8


def rows_as_bytes(rows: Bytes) -> list[bytes]:
    listed: list[bytes] = np.ascontiguousarray(rows).view(f"V{rows.shape[1]}").ravel().tolist()
    return listed


class Nonces:
    """Hands out nonces that never repeat, by counting up from a random start in each process.

    A nonce used twice breaks AES-GCM. A counter stored on the drive would repeat after a crash that
    lost its last value, or in a copy of the folder.
    """

    def __init__(self) -> None:
        self._start = np.frombuffer(secrets.token_bytes(NONCE_BYTES), _NONCE)
        self._used = 0
        self._lock = Lock()

    def take(self, count: int) -> Bytes:
        with self._lock:
            first, self._used = self._used, self._used + count
        nonces = self._start.repeat(count)
        nonces["count"] += np.arange(first, first + count, dtype=np.uint64)
        return nonces.view(np.uint8).reshape(count, NONCE_BYTES)


class Cipher(Coding):
    """How an encrypted drive holds its records and roster. Each purpose has a key of its own."""

    encrypts = True
    version = layout.ENCRYPTED_VERSION
    record = layout.ENCRYPTED_RECORD
    record_bytes = layout.ENCRYPTED_RECORD.itemsize + SEAL_BYTES
    roster_overhead_bytes = ROSTER_LENGTH.size + SEAL_BYTES

    def __init__(self, key: bytes) -> None:
        self.nonces = Nonces()
        self._key = key

    def new_id(self) -> bytes:
        return self._id(secrets.token_bytes(_SALT_BYTES))

    def adopt(self, drive_id: bytes) -> bool:
        self.payload_key = derive(self._key, b"payloads " + drive_id)
        self.payloads = AESGCM(self.payload_key)
        self._records = AESGCM(derive(self._key, b"records " + drive_id))
        self._roster = AESGCM(derive(self._key, b"roster " + drive_id))
        return hmac.compare_digest(drive_id, self._id(drive_id[:_SALT_BYTES]))

    def encode_records(self, records: Records) -> bytes:
        new = records["size"].nonzero()[0]
        nonces = self.nonces.take(len(new))
        plain = records.view(f"V{self.record.itemsize}")[new].tolist()
        encrypted = b"".join(map(self._records.encrypt, rows_as_bytes(nonces), plain, repeat(None)))
        rows = np.zeros((len(records), self.record_bytes), np.uint8)
        rows[new, :NONCE_BYTES] = nonces
        rows[new, NONCE_BYTES:] = np.frombuffer(
            encrypted, (np.uint8, self.record_bytes - NONCE_BYTES)
        )
        return rows.tobytes()

    def decode_records(self, raw: bytes) -> tuple[Positions, Records, Mask]:
        rows = np.frombuffer(raw, (np.uint8, self.record_bytes), len(raw) // self.record_bytes)
        used = np.flatnonzero(rows.view(np.uint64).any(axis=1))
        nonces, encrypted = map(rows_as_bytes, np.hsplit(rows[used], [NONCE_BYTES]))
        records = np.frombuffer(b"".join(map(self._decrypt_record, nonces, encrypted)), self.record)
        return used, records, records["size"] != 0

    def encode_roster(self, roster: bytes) -> bytes:
        nonce = self.nonces.take(1).tobytes()
        encrypted = self._roster.encrypt(nonce, roster, None)
        return ROSTER_LENGTH.pack(len(encrypted)) + nonce + encrypted

    def decode_roster(self, raw: bytes) -> bytes:
        start = ROSTER_LENGTH.size + NONCE_BYTES
        length = int.from_bytes(raw[: ROSTER_LENGTH.size], "little")
        nonce = raw[ROSTER_LENGTH.size : start].ljust(NONCE_BYTES)
        try:
            return self._roster.decrypt(nonce, raw[start : start + length], None)
        except InvalidTag:
            return b""

    def _decrypt_record(self, nonce: bytes, encrypted: bytes) -> bytes:
        try:
            return self._records.decrypt(nonce, encrypted, None)
        except InvalidTag:
            return bytes(self.record.itemsize)

    def _id(self, salt: bytes) -> bytes:
        return salt + derive(self._key, b"id " + salt)[: 16 - _SALT_BYTES]
