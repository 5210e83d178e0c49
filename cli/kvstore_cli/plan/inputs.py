"""What a plan starts from."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Workload:
    users: int
    context_tokens: int
    interval_s: float
    new_tokens: int  # of the context, those that a turn adds
    output_tokens: int
    busy_hours: float


@dataclass(frozen=True)
class Gpu:
    name: str
    memory_bytes: float
    bytes_per_s: float
    flops: float  # dense, at 16 bits
    watts: float
    price: float


@dataclass(frozen=True)
class Parts:
    """What the store is built from."""

    drive_bytes_per_s: float
    drive_bytes: int
    drive_writes_per_day: float
    drive_price: float
    drive_watts: float
    link_bytes_per_s: float
    node_bytes_per_s: float
    node_price: float
    node_watts: float
    headroom: float
    replicas: int


@dataclass(frozen=True)
class Money:
    years: float
    kwh_price: float
    host_price: float
    host_watts: float


# The makers' nominal figures, and round prices.
GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("a100", 80e9, 2039e9, 312e12, 400, 15_000),
        Gpu("h100", 80e9, 3350e9, 989e12, 700, 30_000),
        Gpu("h100-nvl", 94e9, 3900e9, 835e12, 400, 30_000),
        Gpu("h200", 141e9, 4800e9, 989e12, 700, 35_000),
        Gpu("l40s", 48e9, 864e9, 362e12, 350, 8_000),
        Gpu("rtx-4090", 24e9, 1008e9, 165e12, 450, 2_000),
        Gpu("rtx-5090", 32e9, 1792e9, 209e12, 575, 2_500),
    )
}
