"""The file behind `--encryption-key`."""

import hmac
import re
from pathlib import Path

from kvstore_server.errors import SetupError

_MAX_FILE_BYTES = 1024


def read_key(path: Path | None) -> bytes | None:
    """Call it once, since the file may be a pipe."""
    if path is None:
        return None
    try:
        with path.open("rb") as file:
            text = file.read(_MAX_FILE_BYTES).decode("utf-8-sig", "replace").strip()
    except OSError as error:
        raise SetupError(f"cannot read --encryption-key {str(path)!r}: {error.strerror}") from None
    if not re.fullmatch("[0-9a-fA-F]{64}", text):
        raise SetupError(
            f"--encryption-key {str(path)!r} must hold 64 hex digits and nothing else; "
            "`kvstore secrets` makes such a file"
        )
    return bytes.fromhex(text)


def derive(key: bytes, purpose: bytes) -> bytes:
    """HKDF-Expand with SHA-256, which for 32 bytes is one HMAC."""
    return hmac.digest(key, b"kvstore " + purpose + b"\1", "sha256")


def tenant_key(key: bytes | None, tenant: str) -> bytes | None:
    """Each tenant has its own, so that one's folder cannot pass for another's."""
    return key and derive(key, b"tenant " + tenant.encode())
