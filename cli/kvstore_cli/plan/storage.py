"""One way to build the store: the fewest nodes that carry the traffic, in RAM or on one drive."""

import math
from dataclasses import dataclass
from functools import cached_property

from kvstore_cli.plan.inputs import RAM_WATTS_PER_GB, Prices, StoreHardware, count_up
from kvstore_cli.plan.node import NodeModel
from kvstore_cli.plan.traffic import Traffic
from kvstore_server.index import BYTES_PER_BLOCK
from kvstore_server.sharding import sizing

WRITE_AMPLIFICATION = 1.12  # the most that the node's moves add
WARRANTY_YEARS = 5
USABLE_SHARE = 0.9  # of a drive, or of RAM that holds the whole cache
MAX_DRIVES_PER_NODE = 24
MAX_LINKS_PER_NODE = 4
_BUFFER_S = 1
_INDEX_MARGIN = 2  # on a drive, blocks outlast their users
_USUAL_BLOCKS, _MOST_BLOCKS = (256 << 20) // BYTES_PER_BLOCK, 2**31 - 2


@dataclass(frozen=True)
class Storage:
    traffic: Traffic
    parts: StoreHardware
    money: Prices
    flash: bool
    busy_hours: float
    gpu_hosts: int

    # What the traffic needs.

    @property
    def peak_bytes_per_s(self) -> float:
        """Through the nodes."""
        return self.traffic.served_bytes_per_s * self.parts.headroom

    @property
    def written_bytes_a_day(self) -> float:
        return self.traffic.write_bytes_per_s * WRITE_AMPLIFICATION * self.busy_hours * 3600

    @property
    def drive_needs(self) -> dict[str, float]:
        """How many drives each demand would take by itself."""
        parts, traffic = self.parts, self.traffic
        rated_bytes = parts.drive_bytes * parts.drive_writes_per_day * WARRANTY_YEARS
        return {
            "drive bandwidth": traffic.drive_bytes_per_s * parts.headroom / parts.drive_bytes_per_s,
            "drive capacity": traffic.room_bytes / (parts.drive_bytes * USABLE_SHARE),
            "drive endurance": self.written_bytes_a_day * self.money.years / rated_bytes,
        }

    @property
    def drives(self) -> int:
        """That the traffic needs on flash, whether or not this design has any."""
        return max(count_up(max(self.drive_needs.values())), self.parts.replicas)

    @property
    def link_need(self) -> float:
        return self.traffic.link_bytes_per_s * self.parts.headroom / self.parts.link_bytes_per_s

    @property
    def node(self) -> NodeModel:
        share = self.traffic.drive_bytes_per_s / self.traffic.served_bytes_per_s
        return NodeModel(self.parts, share * self.flash)

    @cached_property
    def node_needs(self) -> dict[str, int]:
        """How many nodes each demand would take by itself."""
        fastest = self.node.bytes_per_s(self.node.most_shards)
        most_ram = max(self.parts.most_ram_bytes >> 30, 1) * 2**30 * USABLE_SHARE
        bays = MAX_DRIVES_PER_NODE - MAX_DRIVES_PER_NODE % self.node.most_shards
        room = (
            {"drive bays": self.drives / bays}
            if self.flash
            else {"RAM": self.traffic.room_bytes / most_ram}
        )
        needs = {"bandwidth": self.peak_bytes_per_s / fastest} | room
        needs |= {"links": self.link_need / MAX_LINKS_PER_NODE, "replicas": self.parts.replicas}
        return {name: count_up(need) for name, need in needs.items()}

    # What is bought.

    @property
    def nodes(self) -> int:
        return max(self.node_needs.values())

    @cached_property
    def shards_per_node(self) -> int:
        """Enough to carry the traffic, and among such counts the one that takes fewest drives."""
        least = self.node.shards_for(self.peak_bytes_per_s / self.nodes)
        return min(range(least, self.node.most_shards + 1), key=self._drives_for)

    @property
    def drives_per_node(self) -> int:
        return self._drives_for(self.shards_per_node)

    def _drives_for(self, shards: int) -> int:
        """Shards get equal traffic, so each needs as many drives of its own as any other."""
        return count_up(self.drives / self.nodes / shards) * shards * self.flash

    @property
    def drives_to_buy(self) -> int:
        return self.nodes * self.drives_per_node

    @property
    def links_per_node(self) -> int:
        return count_up(self.link_need / self.nodes)

    @property
    def ram_bytes_per_node(self) -> int:
        """Its share of the cache, or with drives a second of peak traffic."""
        total = self.traffic.room_bytes / USABLE_SHARE
        if self.flash:
            total = self.peak_bytes_per_s * _BUFFER_S
        for_shards = self.shards_per_node * sizing.SHARD_RAM_BYTES
        return _whole_gib(max(total / self.nodes, 2 * self.traffic.conversation_bytes, for_shards))

    @property
    def max_blocks(self) -> int:
        return _max_blocks(self.traffic.blocks / self.nodes)

    @property
    def near_ram_bytes(self) -> int:
        """On each GPU host; 0 without near caches."""
        each = self.traffic.near_bytes / self.gpu_hosts / USABLE_SHARE
        return _whole_gib(max(each, 2 * self.traffic.conversation_bytes)) if each else 0

    @property
    def near_max_blocks(self) -> int:
        return _max_blocks(self.traffic.blocks * self.near_ram_bytes / self.traffic.room_bytes)

    @property
    def all_ram_bytes(self) -> int:
        """Of the nodes and the near caches, with their indexes."""
        node = self.ram_bytes_per_node + self.max_blocks * BYTES_PER_BLOCK
        near = self.near_ram_bytes and self.near_ram_bytes + self.near_max_blocks * BYTES_PER_BLOCK
        return self.nodes * node + self.gpu_hosts * near

    @property
    def prices(self) -> dict[str, float]:
        return {
            "nodes": self.nodes * self.parts.node_price,
            "drives": self.drives_to_buy * self.parts.drive_price,
            "ram": round(self.all_ram_bytes / 1e9 * self.money.ram_price),
        }

    @property
    def price(self) -> float:
        return sum(self.prices.values())

    @property
    def watts(self) -> float:
        parts, ram_watts = self.parts, self.all_ram_bytes / 1e9 * RAM_WATTS_PER_GB
        return self.nodes * parts.node_watts + self.drives_to_buy * parts.drive_watts + ram_watts

    # How full that is.

    @property
    def node_limits(self) -> dict[str, float]:
        """The bytes a second that each of a node's parts allows it, with this mix of traffic."""
        peak, limits = self.peak_bytes_per_s, {}
        if self.flash:
            limits["drives"] = peak * self.drives_per_node / self.drive_needs["drive bandwidth"]
        limits["links"] = peak * self.links_per_node / self.link_need
        return limits | self.node.limits(self.shards_per_node)

    @cached_property
    def loads(self) -> dict[str, float]:
        """The share of each resource that is taken, headroom included."""
        if self.flash:
            loads = {name: need / self.drives_to_buy for name, need in self.drive_needs.items()}
        else:
            usable = self.nodes * self.ram_bytes_per_node * USABLE_SHARE
            loads = {"RAM": self.traffic.room_bytes / usable}
        rate = self.nodes * self.node.bytes_per_s(self.shards_per_node)
        links = self.nodes * self.links_per_node
        return loads | {"links": self.link_need / links, "nodes": self.peak_bytes_per_s / rate}


def _whole_gib(size_bytes: float) -> int:
    return math.ceil(size_bytes / 2**30) << 30


def _max_blocks(needed: float) -> int:
    return min(max(math.ceil(needed * _INDEX_MARGIN), _USUAL_BLOCKS), _MOST_BLOCKS)
