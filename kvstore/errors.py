"""Errors that both sides know."""


class ProtocolError(Exception):
    """The other side broke the wire contract, or said that we did."""


class AccessError(Exception):
    """The node refused the token, or the token does not allow this call."""
