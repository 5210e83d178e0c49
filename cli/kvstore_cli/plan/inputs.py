"""What a plan starts from."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Demand:
    users: int
    context_tokens: int
    interval_s: float
    new_tokens: int  # of the context, those that a turn adds
    output_tokens: int
    busy_hours: float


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

    drive_bytes_per_s: float
    drive_bytes: int
    drive_writes_per_day: float
    drive_price: float
    drive_watts: float
    link_bytes_per_s: float
    node_cores: int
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
