"""Keeps users' text as text."""


def printable(text: str) -> str:
    """Keeps a path or a node's message on one line, and from steering the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
