"""What an engine and `kvstore warm` share: how a prompt's keys travel, and how they are kept.

Only an engine can derive its keys. So a request with `kvstore_keys` in its `kv_transfer_params`
gets them in its reply, and whoever has access to the store can then keep the blocks.
"""

import math
import threading
from time import monotonic
from typing import Any, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, ConfigDict

from kvstore import Keys
from kvstore.keys import DIGEST, LINEAGE
from kvstore.names import SEEN
from kvstore_client import Client, Keep
from kvstore_client.routing.keeping import NotStoredError

KEYS_PARAMETER = "kvstore_keys"
_POLL_S = 0.05


class _Packed(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    model: str
    tokens: int
    keys: bytes
    lineage: bytes


class Prefix(NamedTuple):
    """All that an engine needs to resume after the first `tokens` of a prompt."""

    keys: Keys  # of every shard and cache group
    tokens: int

    def as_json(self) -> dict[str, Any]:
        keys, lineage = self.keys, self.keys.lineage.tobytes()
        packed = _Packed(model=keys.model, tokens=self.tokens, keys=bytes(keys), lineage=lineage)
        return packed.model_dump(mode="json")

    @classmethod
    def from_json(cls, value: object) -> Self:
        """Raises ValueError if it is malformed."""
        packed = _Packed.model_validate(value)
        digests, lineage = (
            np.frombuffer(packed.keys, DIGEST),
            np.frombuffer(packed.lineage, LINEAGE),
        )
        if not 0 < len(digests) == len(lineage) or not 0 < packed.tokens < 2**63:
            raise ValueError("its keys, lineage and tokens do not agree")
        SEEN.learn(packed.model)
        return cls(Keys(digests, lineage), packed.tokens)


def keep_once_saved(
    client: Client,
    prefix: Prefix,
    seconds: float,
    name: str,
    patience_s: float,
    stopped: threading.Event | None = None,
) -> Keep:
    """An engine answers before its saves have ended, so this waits for as long as blocks arrive.

    Raises NotStoredError once none has for `patience_s`, and any other KeepError at once.
    """
    stopped, fewest_missing, gives_up_at = stopped or threading.Event(), math.inf, 0.0
    while True:
        try:
            return client.keep(prefix.keys, seconds, name=name, tokens=prefix.tokens)
        except NotStoredError as error:
            if error.missing_copies < fewest_missing:
                fewest_missing, gives_up_at = error.missing_copies, monotonic() + patience_s
            if monotonic() >= gives_up_at or stopped.wait(_POLL_S):
                raise
