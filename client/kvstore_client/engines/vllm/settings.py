"""`kv_connector_extra_config`: the store's address, `revision`, and any option of `Client`."""

import inspect
from dataclasses import dataclass
from typing import Any, Self

from kvstore_client import Client

_OPTIONS = inspect.signature(Client).parameters


@dataclass(frozen=True)
class Settings:
    revision: str | None
    client_options: dict[str, Any]

    @classmethod
    def parse(cls, extra_config: dict[str, Any]) -> Self:
        known = ["revision", *_OPTIONS]
        if unknown := sorted(extra_config.keys() - known):
            raise ValueError(f"kvstore has no setting {unknown[0]!r}; it has {', '.join(known)}")
        options = dict(extra_config)
        return cls(options.pop("revision", None), options)

    @property
    def timeout_s(self) -> float:
        return float(self.client_options.get("timeout", _OPTIONS["timeout"].default))

    def connect(self) -> Client:
        return Client(**self.client_options)
