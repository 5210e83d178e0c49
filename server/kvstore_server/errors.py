"""Errors that an operator can put right."""


class SetupError(Exception):
    """The node cannot start. The message is one line, with the cause and the cure."""
