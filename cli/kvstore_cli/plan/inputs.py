"""What a plan starts from."""

import math
from dataclasses import dataclass
from typing import Literal

GPUS_PER_HOST = 8
RAM_WATTS_PER_GB = 0.1


@dataclass(frozen=True)
class Demand:
    users: int
    context_tokens: int
    interval_s: float
    new_tokens: int  # of the context, those that a turn adds
    output_tokens: int
    busy_hours: float
    sticky_share: float  # of the turns, those that a sticky router sends back to their last engine

    def stay_share(self, engines: int) -> float:
        """With sticky routing. The other turns go to any engine, which may be the same one."""
        return self.sticky_share + (1 - self.sticky_share) / engines


@dataclass(frozen=True)
class GpuSpec:
    name: str
    memory_bytes: float
    bytes_per_s: float
    flops: float  # dense, at 16 bits
    watts: float
    price: float


@dataclass(frozen=True)
class StoreHardware:
    """What the store is built from."""

    medium: Literal["ram", "flash"] | None  # None for the cheaper
    near: bool | None  # whether GPU hosts have near caches; None for the cheaper
    drive_bytes_per_s: float
    drive_bytes: int
    drive_writes_per_day: float
    drive_price: float
    drive_watts: float
    link_bytes_per_s: float
    node_cores: int
    most_ram_bytes: int  # for caches, in a node or a GPU host
    tls: bool
    node_bytes_per_s: float | None  # as measured, or None to model it
    node_price: float
    node_watts: float
    headroom: float
    replicas: int
    codec: str | None = None


@dataclass(frozen=True)
class Prices:
    years: float
    kwh_price: float
    host_price: float
    host_watts: float
    ram_price: float  # of a GB

    def cost_per_hour(self, price: float, watts: float, busy_hours: float) -> float:
        return price / (self.years * 365 * busy_hours) + watts / 1000 * self.kwh_price


# The makers' nominal figures, and round prices.
GPUS = {
    gpu.name: gpu
    for gpu in (
        GpuSpec("a100", 80e9, 2039e9, 312e12, 400, 15_000),
        GpuSpec("h100", 80e9, 3350e9, 989e12, 700, 30_000),
        GpuSpec("h100-nvl", 94e9, 3900e9, 835e12, 400, 30_000),
        GpuSpec("h200", 141e9, 4800e9, 989e12, 700, 35_000),
        GpuSpec("l40s", 48e9, 864e9, 362e12, 350, 8_000),
        GpuSpec("rtx-4090", 24e9, 1008e9, 165e12, 450, 2_000),
        GpuSpec("rtx-5090", 32e9, 1792e9, 209e12, 575, 2_500),
    )
}


DRIVE_SIZES = 1_920 * 10**9, 3_840 * 10**9, 7_680 * 10**9, 15_360 * 10**9


def usual_drive_price(size_bytes: int) -> float:
    """2,500 for 15.36 TB. Smaller drives cost more for each TB."""
    return round(200 + 2_300 * size_bytes / DRIVE_SIZES[-1], -1)


def count_up(count: float) -> int:
    """Rounds up to 1 or more. A float that is only a rounding error over 3 still gives 3."""
    return max(math.ceil(count - 1e-9), 1)
