"""What a node's processes can move. It is a model, from their costs on a machine with two cores."""

from dataclasses import dataclass

import numpy as np

from kvstore_cli.plan.inputs import StoreHardware
from kvstore_server.sharding.sizing import SHARD_CORES

# What the loops and GILs of so many shards allow together, from `benchmarks.server`: TLS, 8% writes
# and prompts of 1 GiB. Each is the least that was measured at any size of block.
SHARDS = 0, 5, 10
RAM_BYTES_PER_S = 0, 32e9, 44e9
FLASH_BYTES_PER_S = 0, 17e9, 24e9
# The CPU time of all a node's threads, for gets on the `tcp` lane, from `make bench ONLY=node`.
TLS_CORE_S_PER_GB = 0.42
PLAIN_CORE_S_PER_GB = 0.15


@dataclass(frozen=True)
class NodeModel:
    parts: StoreHardware
    flash_share: float  # of the bytes that it moves. The rest come from RAM.

    @property
    def most_shards(self) -> int:
        return min(max(self.parts.node_cores // SHARD_CORES, 1), SHARDS[-1])

    @property
    def core_s_per_gb(self) -> float:
        return TLS_CORE_S_PER_GB if self.parts.tls else PLAIN_CORE_S_PER_GB

    def shards_bytes_per_s(self, shards: int) -> float:
        flash = np.interp(shards, SHARDS, FLASH_BYTES_PER_S)
        ram = np.interp(shards, SHARDS, RAM_BYTES_PER_S)
        return float(1 / (self.flash_share / flash + (1 - self.flash_share) / ram))

    def shards_for(self, bytes_per_s: float) -> int:
        """The fewest that move this, or else all that it has cores for."""
        counts = range(1, self.most_shards)
        enough = (count for count in counts if self.shards_bytes_per_s(count) >= bytes_per_s)
        return next(enough, self.most_shards)

    def limits(self, shards: int) -> dict[str, float]:
        """In bytes a second. A figure that the user has measured replaces the model."""
        if self.parts.node_bytes_per_s:
            return {"--node-bandwidth": self.parts.node_bytes_per_s}
        return {
            "shards": self.shards_bytes_per_s(shards),
            "cores": self.parts.node_cores / self.core_s_per_gb * 1e9,
        }

    def bytes_per_s(self, shards: int) -> float:
        return min(self.limits(shards).values())
