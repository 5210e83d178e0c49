"""Sizes the store for a workload."""

import math
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from kvstore_cli.plan.engine import EngineModel
from kvstore_cli.plan.inputs import StoreHardware
from kvstore_cli.plan.node import NodeModel
from kvstore_server.index import BYTES_PER_BLOCK
from kvstore_server.sharding.sizing import SHARD_DRIVES, SHARD_RAM_BYTES

WRITE_AMPLIFICATION = 1.12  # the most that the node's moves add
WARRANTY_YEARS = 5
USABLE_SHARE = 0.9
MAX_DRIVES_PER_NODE = 12
_FILE_SYSTEM_SHARE = 0.93  # ext4 keeps 5% for root, and some for itself
_BLOCK_TOKENS = 16  # vLLM's default, and the smallest in use
_BUFFER_S = 1
# What the `lossless` codec gains, by the KV's dtype, and the CPU time that it takes for a GB of KV.
# docs/compression.md has the measurements.
_COMPRESSION = {"bfloat16": 1.45, "float16": 1.15, "fp8": 1.16, "float32": 1.11}
_DECODE_S_PER_GB, _ENCODE_S_PER_GB = 0.6, 1.0


@dataclass(frozen=True)
class Storage:
    parts: StoreHardware
    compression: float  # of all the bytes below, which are as stored
    codec_cores: float  # on all the GPU hosts together
    conversation_bytes: int
    capacity_bytes: int
    read_bytes_per_s: float
    write_bytes_per_s: float
    link_bytes_per_s: float  # in the busier direction
    written_bytes_a_day: float
    blocks: int
    years: float

    @classmethod
    def of(cls, engine: EngineModel, parts: StoreHardware, years: float) -> Self:
        cache, work = engine.cache, engine.workload
        copies = cache.copies_stored(engine.tensor_parallel)
        turns_per_s = work.users / work.interval_s
        conversation = cache.bytes_to_resume(work.context_tokens) * copies
        reads = turns_per_s * cache.bytes_to_resume(work.context_tokens - work.new_tokens)
        # Every new token is saved in every layer, windowed or not.
        writes = turns_per_s * cache.bytes_per_token * work.new_tokens * copies * parts.replicas
        # vLLM stores a block for each group of layers. A group has as many layers as the rarest
        # kind of layer does.
        groups = math.ceil(sum(cache.layers.values()) / min(cache.layers.values()))
        blocks = math.ceil(work.context_tokens / _BLOCK_TOKENS) * groups
        ranks = 1 if cache.latent else engine.tensor_parallel
        # Ranks that share one stored copy share its read from flash, but each is sent it.
        sent = reads * cache.copies_on_gpus(engine.tensor_parallel)
        compression, codec_cores = 1.0, 0.0
        if parts.codec:
            compression = _COMPRESSION[cache.dtype]
            codec_cores = (sent * _DECODE_S_PER_GB + writes * _ENCODE_S_PER_GB) / 1e9
            conversation = round(conversation / compression)
            reads, writes, sent = reads / compression, writes / compression, sent / compression
        return cls(
            parts,
            compression,
            codec_cores,
            conversation,
            capacity_bytes=work.users * conversation * parts.replicas,
            read_bytes_per_s=reads * copies,
            write_bytes_per_s=writes,
            link_bytes_per_s=max(sent, writes),
            written_bytes_a_day=writes * WRITE_AMPLIFICATION * work.busy_hours * 3600,
            blocks=work.users * blocks * ranks * parts.replicas,
            years=years,
        )

    @property
    def average_bytes_per_s(self) -> float:
        return self.read_bytes_per_s + self.write_bytes_per_s

    @property
    def provisioned_bytes_per_s(self) -> float:
        return self.average_bytes_per_s * self.parts.headroom

    @property
    def drive_needs(self) -> dict[str, float]:
        """How many drives each demand would take by itself."""
        parts = self.parts
        rated_bytes_a_day = parts.drive_bytes * parts.drive_writes_per_day
        wear = self.written_bytes_a_day * self.years / (rated_bytes_a_day * WARRANTY_YEARS)
        return {
            "drive bandwidth": self.provisioned_bytes_per_s / parts.drive_bytes_per_s,
            "drive capacity": self.capacity_bytes / (parts.drive_bytes * USABLE_SHARE),
            "drive endurance": wear,
        }

    @property
    def link_need(self) -> float:
        return self.link_bytes_per_s * self.parts.headroom / self.parts.link_bytes_per_s

    @property
    def peak_bytes_per_s(self) -> float:
        """Through the nodes. It is over what the drives move if several GPUs load one copy."""
        return max(self.average_bytes_per_s, self.link_bytes_per_s) * self.parts.headroom

    @property
    def node(self) -> NodeModel:
        return NodeModel(self.parts, self.provisioned_bytes_per_s / self.peak_bytes_per_s)

    @property
    def drives(self) -> int:
        return max(count_up(max(self.drive_needs.values())), self.parts.replicas)

    @property
    def nodes(self) -> int:
        """The fewest, if each may have as many drives as its shards need."""
        most_shards = self.node.shards(MAX_DRIVES_PER_NODE, MAX_DRIVES_PER_NODE * SHARD_RAM_BYTES)
        return max(
            count_up(self.peak_bytes_per_s / self.node.bytes_per_s(most_shards)),
            count_up(self.drives / MAX_DRIVES_PER_NODE),
            self.parts.replicas,
        )

    @property
    def shards_needed(self) -> int:
        """On each node."""
        if self.parts.node_bytes_per_s:
            return 1
        return count_up(self.peak_bytes_per_s / self.nodes / self.node.shard_bytes_per_s)

    @property
    def drives_per_node(self) -> int:
        for_shards = self.shards_needed * SHARD_DRIVES if self.shards_needed > 1 else 1
        return max(count_up(self.drives / self.nodes), for_shards)

    @property
    def shards_per_node(self) -> int:
        return self.node.shards(self.drives_per_node, self.ram_bytes_per_node)

    @property
    def links_per_node(self) -> int:
        return count_up(self.link_need / self.nodes)

    @property
    def drives_to_buy(self) -> int:
        """So that all nodes are alike, and have enough shards."""
        return self.nodes * self.drives_per_node

    @property
    def ram_bytes_per_node(self) -> int:
        """For a second of peak traffic, two conversations, four times the index, or the shards."""
        passing = self.provisioned_bytes_per_s * _BUFFER_S / self.nodes
        index = self.blocks / self.nodes * BYTES_PER_BLOCK
        least = max(
            passing, 2 * self.conversation_bytes, 4 * index, self.shards_needed * SHARD_RAM_BYTES
        )
        return 1 << math.ceil(math.log2(least))

    @property
    def node_limits(self) -> dict[str, float]:
        """The bytes a second that each of a node's parts allows it, with this mix of traffic."""
        peak = self.peak_bytes_per_s
        return {
            "drives": peak * self.drives_per_node / self.drive_needs["drive bandwidth"],
            "links": peak * self.links_per_node / self.link_need,
        } | self.node.limits(self.shards_per_node)

    @property
    def loads(self) -> dict[str, float]:
        """The share of each resource that is taken, headroom included."""
        return {name: need / self.drives_to_buy for name, need in self.drive_needs.items()} | {
            "links": self.link_need / (self.nodes * self.links_per_node),
            "nodes": self.peak_bytes_per_s
            / self.nodes
            / self.node.bytes_per_s(self.shards_per_node),
        }

    def command(self, mount: str, secrets: Path) -> str:
        """Starts one node."""
        size = int(self.parts.drive_bytes * _FILE_SYSTEM_SHARE)
        drive_size = f"{size // 10**9}GB" if size > 10**11 else f"{size // 10**6}MB"
        link_megabits = self.links_per_node * self.parts.link_bytes_per_s * 8 / 1e6
        flags = [
            ("listen", "0.0.0.0:7400"),
            ("tcp-port", "7401"),
            ("ram", f"{self.ram_bytes_per_node >> 30}GiB"),
            *(("drive", f"{mount}{n}/kvstore:{drive_size}") for n in range(self.drives_per_node)),
            ("shards", str(self.shards_per_node)),
            ("link-speed", f"{link_megabits / 1000:.3f}".rstrip("0").rstrip(".") + "Gbit/s"),
            ("headroom", f"{self.parts.headroom:g}"),
            ("tenants", str(secrets / "tenants.toml")),
        ]
        words = (word for name, value in flags for word in (f"--{name}", value))
        tls = ["--tls-cert", str(secrets / "node.pem"), "--tls-key", str(secrets / "node.key")]
        privacy = tls if self.parts.tls else ["--allow-unencrypted"]
        return shlex.join(["kvstore-server", *words, *privacy])


def count_up(count: float) -> int:
    """Rounds up to 1 or more. A float that is only a rounding error over 3 still gives 3."""
    return max(math.ceil(count - 1e-9), 1)
