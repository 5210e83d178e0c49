"""Errors that both sides know."""


class ProtocolError(Exception):
    """The other side broke the wire contract, or said that we did."""
