"""A side file's encryption: a random nonce, the encrypted content, and a tag."""

import secrets

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from kvstore_server.flash.format.keyfile import derive
from kvstore_server.flash.format.layout import NONCE_BYTES


class Envelope:
    def __init__(self, key: bytes | None, purpose: bytes) -> None:
        """Without a key, the content stays as it is."""
        self._cipher = key and AESGCM(derive(key, purpose))

    def seal(self, content: bytes) -> bytes:
        if not self._cipher:
            return content
        nonce = secrets.token_bytes(NONCE_BYTES)
        return nonce + self._cipher.encrypt(nonce, content, None)

    def open(self, raw: bytes) -> bytes:
        """Raises InvalidTag if it is damaged."""
        if not self._cipher:
            return raw
        return self._cipher.decrypt(raw[:NONCE_BYTES].ljust(NONCE_BYTES), raw[NONCE_BYTES:], None)
