"""What one check found."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal, Self

from kvstore_server.errors import SetupError


@dataclass(frozen=True)
class Finding:
    check: str
    status: Literal["ok", "warn", "fail"]  # with "fail", the node would not start or last
    found: str
    change: str = ""
    figures: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def refusal(cls, check: str, error: SetupError) -> Self:
        """A failed check. The node words such an error as "cause; cure"."""
        cause, split, cure = str(error).rpartition("; ")
        return cls(check, "fail", cause, cure) if split else cls(check, "fail", cure)

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)
