"""How a client enters a node."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Dialer:
    lane: str = "auto"
