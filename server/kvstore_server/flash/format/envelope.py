"""A side file's content and its check, or else a random nonce, the encrypted content and a tag."""

import secrets

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from kvstore_server.flash.format.keyfile import derive
from kvstore_server.flash.format.layout import CHECK_BYTES, NONCE_BYTES, verified, with_check


class Envelope:
    def __init__(self, key: bytes | None, purpose: bytes) -> None:
        """Without a key, the content is not encrypted."""
        self._cipher = key and AESGCM(derive(key, purpose))

    def seal(self, content: bytes) -> bytes:
        if not self._cipher:
            return with_check(content)
        nonce = secrets.token_bytes(NONCE_BYTES)
        return nonce + self._cipher.encrypt(nonce, content, None)

    def open(self, raw: bytes) -> bytes:
        """Raises InvalidTag if it is damaged."""
        if not self._cipher:
            if (content := verified(raw, len(raw) - CHECK_BYTES)) is None:
                raise InvalidTag
            return content
        return self._cipher.decrypt(raw[:NONCE_BYTES].ljust(NONCE_BYTES), raw[NONCE_BYTES:], None)
