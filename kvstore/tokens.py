"""What a token and a tenant's name may be."""

TENANT_NAME = r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}"
METADATA_KEY, SCHEME = "authorization", "Bearer"
_MAX_LENGTH = 512


def checked_token(text: str) -> str:
    """The token without surrounding space. The error never quotes it, since it is a secret."""
    token = text.strip()
    if not (0 < len(token) <= _MAX_LENGTH and token.isascii() and token.isprintable()):
        raise ValueError(f"a token is 1 to {_MAX_LENGTH} printable ASCII characters, on one line")
    return token


def acting_on(tenant: str, admin_token: str) -> str:
    """The token with which an administrator works on one tenant's blocks."""
    return f"{tenant}:{admin_token}"
