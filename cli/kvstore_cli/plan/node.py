"""What a node's processes can move. It is a model, from their costs on a machine with two cores."""

from dataclasses import dataclass

from kvstore_cli.plan.inputs import StoreHardware
from kvstore_server.sharding import sizing

# What the loop and GIL of each of five shards allow, from `benchmarks.server`: TLS, 8% writes, and
# prompts of 1 GiB in blocks of 2 MiB.
SHARD_RAM_BYTES_PER_S = 6.4e9
SHARD_FLASH_BYTES_PER_S = 3.4e9
# The CPU time of all a node's threads, for gets on the `tcp` lane, from `make bench ONLY=node`.
TLS_CORE_S_PER_GB = 0.42
PLAIN_CORE_S_PER_GB = 0.15


@dataclass(frozen=True)
class NodeModel:
    parts: StoreHardware
    flash_share: float  # of the bytes that it moves. The rest come from RAM.

    @property
    def shard_bytes_per_s(self) -> float:
        flash, ram = self.flash_share, 1 - self.flash_share
        return 1 / (flash / SHARD_FLASH_BYTES_PER_S + ram / SHARD_RAM_BYTES_PER_S)

    @property
    def core_s_per_gb(self) -> float:
        return TLS_CORE_S_PER_GB if self.parts.tls else PLAIN_CORE_S_PER_GB

    def shards(self, drives: int, ram_bytes: int) -> int:
        return sizing.usual_count([drives], self.parts.node_cores, ram_bytes)

    def limits(self, shards: int) -> dict[str, float]:
        """In bytes a second. A figure that the user has measured replaces the model."""
        if self.parts.node_bytes_per_s:
            return {"--node-bandwidth": self.parts.node_bytes_per_s}
        return {
            "shards": shards * self.shard_bytes_per_s,
            "cores": self.parts.node_cores / self.core_s_per_gb * 1e9,
        }

    def bytes_per_s(self, shards: int) -> float:
        return min(self.limits(shards).values())
