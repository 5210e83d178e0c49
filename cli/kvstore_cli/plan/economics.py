"""What a token costs, in money and energy, on the same GPUs with and without the store."""

import math
from bisect import bisect_left
from dataclasses import dataclass

from kvstore_cli.plan.engine import EngineModel
from kvstore_cli.plan.inputs import Prices
from kvstore_cli.plan.storage import Storage, count_up

GPUS_PER_HOST = 8
IDLE_POWER_SHARE = 0.2


@dataclass(frozen=True)
class Costs:
    hit_rate: float
    gpus_needed: int  # to serve every user
    most_users: float
    gpu_load: float
    tokens_per_s: float
    price: float
    watts: float
    cost_per_million_tokens: float
    joules_per_token: float


@dataclass(frozen=True)
class Deployment:
    engine: EngineModel
    engines: int
    storage: Storage
    money: Prices

    @property
    def gpus(self) -> int:
        return self.engines * self.engine.tensor_parallel

    @property
    def hosts(self) -> int:
        return count_up(self.gpus / GPUS_PER_HOST)

    def costs(self, users: int, offload: bool) -> Costs:
        engine, work, store, money = self.engine, self.engine.workload, self.storage, self.money
        hit_rate = 1.0 if offload else engine.own_hit_rate(users)
        users_per_engine = engine.most_users(hit_rate)
        most_users = gpu_users = self.engines * users_per_engine
        price = self.gpus * engine.gpu.price + self.hosts * money.host_price
        watts = self.hosts * money.host_watts
        if offload:
            most_users = min(gpu_users, work.users / max(store.loads.values()))
            parts = store.parts
            price += store.drives_to_buy * parts.drive_price + store.nodes * parts.node_price
            watts += store.drives_to_buy * parts.drive_watts + store.nodes * parts.node_watts
        served = min(users, most_users)
        load = served / gpu_users
        watts += self.gpus * engine.gpu.watts * (IDLE_POWER_SHARE + (1 - IDLE_POWER_SHARE) * load)
        tokens_per_s = served * work.output_tokens / work.interval_s
        hours = money.years * 365 * work.busy_hours
        cost_per_hour = price / hours + watts / 1000 * money.kwh_price
        return Costs(
            hit_rate=hit_rate,
            gpus_needed=count_up(users / users_per_engine) * engine.tensor_parallel,
            most_users=most_users,
            gpu_load=load,
            tokens_per_s=tokens_per_s,
            price=price,
            watts=watts,
            cost_per_million_tokens=cost_per_hour / (tokens_per_s * 3600) * 1e6,
            joules_per_token=watts / tokens_per_s,
        )

    def break_even_users(self) -> int | None:
        """From this many on, a token costs less with the store, up to all that it can serve."""

        def pays(users: int) -> bool:
            with_store, without = (self.costs(users, offload) for offload in (True, False))
            return with_store.cost_per_million_tokens < without.cost_per_million_tokens

        counts = range(1, math.ceil(self.costs(1, offload=True).most_users) + 1)
        first = bisect_left(counts, True, key=pays)
        return counts[first] if first < len(counts) else None
