"""The ways to build a store for a workload, cheapest first."""

from dataclasses import replace

from kvstore_cli.errors import PlanError
from kvstore_cli.plan.engine import EngineModel
from kvstore_cli.plan.inputs import GPUS_PER_HOST, Prices, StoreHardware, count_up
from kvstore_cli.plan.storage import Storage
from kvstore_cli.plan.traffic import Traffic

Drives = dict[int, float]  # the price of each size that is on offer


def cheapest_first(
    engine: EngineModel, engines: int, parts: StoreHardware, drives: Drives, money: Prices
) -> list[Storage]:
    """In RAM and on the best drive, each with and without near caches, as far as `parts` allows."""
    hosts = count_up(engines * engine.tensor_parallel / GPUS_PER_HOST)
    hours = engine.workload.busy_hours

    def cost(store: Storage) -> float:
        return money.cost_per_hour(store.price, store.watts, hours)

    nears = [parts.near] if parts.near is not None else [False, True][: 1 + (engine.readers > 1)]
    designs = []
    for near in nears:
        traffic = Traffic.of(engine, parts, engines, near)
        if parts.medium != "flash":
            designs.append(Storage(traffic, parts, money, False, hours, hosts))
        if parts.medium != "ram":
            kits = (replace(parts, drive_bytes=b, drive_price=price) for b, price in drives.items())
            designs.append(
                min((Storage(traffic, k, money, True, hours, hosts) for k in kits), key=cost)
            )
    fitting = [
        store
        for store in designs
        if max(store.near_ram_bytes, store.ram_bytes_per_node) <= parts.most_ram_bytes
    ]
    if not fitting:
        least = min(max(store.near_ram_bytes, store.ram_bytes_per_node) for store in designs)
        raise PlanError(f"a node or a near cache needs {least >> 30:,} GiB; raise --most-ram")
    return sorted(fitting, key=cost)
