"""Seals and opens the records of the encrypted `tcp` lane. It does no I/O.

    0          4
    | length   | ciphertext ... | tag of 16 bytes |

This is TLS 1.3's record protection for TLS_AES_128_GCM_SHA256, with larger records. From RFC 8446
come the key and IV (7.3), the nonce (5.3), the header as additional data (5.2) and the next
secret (7.2). Every record holds data, so none has a content type, and no message announces a new
key: both sides count the bytes.
"""

import ssl
import struct

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand

HEADER = struct.Struct("<I")  # the length of the ciphertext and the tag
TAG_BYTES = 16
MAX_DATA_BYTES = 4 << 20
BYTES_PER_KEY = 1 << 30  # RFC 8446 (5.5) allows about 360 times this


class RecordError(ssl.SSLError):
    """What arrived is not what the other side sent next. The connection must end."""

    def __init__(self, reason: str) -> None:
        super().__init__(ssl.SSL_ERROR_SSL, reason)
        self.reason = reason


def record_bytes(start: memoryview) -> int:
    """The size of the whole record that starts with this header."""
    length: int = HEADER.unpack_from(start)[0]
    if not TAG_BYTES < length <= MAX_DATA_BYTES + TAG_BYTES:
        raise RecordError(f"a record has the impossible length {length}")
    return HEADER.size + length


class RecordCipher:
    """One direction of one connection. No other may ever be given the same secret."""

    def __init__(self, secret: bytes) -> None:
        self._failed = False
        self._records = self._used_bytes = 0  # under the present key
        self._use(secret)

    def seal(self, header: memoryview, data: memoryview | bytes, body: memoryview) -> None:
        """Fills `body` with the ciphertext and the tag."""
        nonce = self._next_nonce(len(body))
        self._aead.encrypt_into(nonce, data, header, body)

    def open(self, header: memoryview, body: memoryview, data: memoryview) -> None:
        """Fills `data`. If this record or an earlier one is not genuine, it zeroes that instead."""
        nonce = self._next_nonce(len(body))
        try:
            self._aead.decrypt_into(nonce, body, header, data)
        except InvalidTag:
            self._failed = True
        if self._failed:
            data[:] = bytes(len(data))  # OpenSSL decrypts first, and checks the tag afterwards
            raise RecordError("a record failed authentication")

    def _next_nonce(self, body_bytes: int) -> bytes:
        """First moves to the next key, if this record would take the present one past its limit."""
        if self._used_bytes + body_bytes > BYTES_PER_KEY:
            self._use(_expand_label(self._secret, b"traffic upd", len(self._secret)))
            self._records = self._used_bytes = 0
        self._used_bytes += body_bytes
        number, self._records = self._records, self._records + 1
        return (self._iv ^ number).to_bytes(12, "big")

    def _use(self, secret: bytes) -> None:
        self._secret = secret
        self._aead = AESGCM(_expand_label(secret, b"key", 16))
        self._iv = int.from_bytes(_expand_label(secret, b"iv", 12), "big")


def _expand_label(secret: bytes, label: bytes, length: int) -> bytes:
    """HKDF-Expand-Label of RFC 8446 (7.1), with an empty context."""
    label = b"tls13 " + label
    info = struct.pack(">HB", length, len(label)) + label + b"\0"
    return HKDFExpand(SHA256(), length, info).derive(secret)
