"""What a token costs, in money and energy, on the same GPUs: with the store, and in other ways."""

import math
from bisect import bisect_left
from dataclasses import dataclass
from typing import Literal, get_args

from kvstore_cli.plan.engine import EngineModel
from kvstore_cli.plan.inputs import GPUS_PER_HOST, RAM_WATTS_PER_GB, count_up
from kvstore_cli.plan.storage import USABLE_SHARE, Storage

IDLE_POWER_SHARE = 0.2

# Turns go to any engine; or back to their last one; and that also offloads to its host's RAM; or
# there is a store.
Case = Literal["without_offload", "sticky_routing", "host_ram", "with_offload"]
CASES: tuple[Case, ...] = get_args(Case)


@dataclass(frozen=True)
class Costs:
    hit_rate: float
    gpus_needed: int  # to serve every user
    most_users: float
    gpu_load: float
    tokens_per_s: float
    cache_price: float  # of the store, or of the hosts' further RAM
    price: float
    watts: float
    cost_per_million_tokens: float
    joules_per_token: float


@dataclass(frozen=True)
class Deployment:
    engine: EngineModel
    engines: int
    storage: Storage

    @property
    def gpus(self) -> int:
        return self.engines * self.engine.tensor_parallel

    @property
    def hosts(self) -> int:
        return count_up(self.gpus / GPUS_PER_HOST)

    def host_ram_bytes(self, users: int, engines: int) -> float:
        """What all the hosts take to offload their conversations, as far as they have room."""
        hosts = count_up(engines * self.engine.tensor_parallel / GPUS_PER_HOST)
        return min(users * self._offloaded_bytes, hosts * self.storage.parts.most_ram_bytes)

    @property
    def _offloaded_bytes(self) -> float:
        return self.engine.room_bytes * self.engine.host_copies / USABLE_SHARE

    def hit_rate(self, case: Case, users: int, engines: int) -> float:
        """Without a store, a turn must land on an engine that still holds its conversation."""
        if case == "with_offload":
            return 1
        if case == "without_offload":
            return min(self.engine.conversations / users, 1)
        held: float = engines * self.engine.conversations
        if case == "host_ram":
            held = max(held, self.host_ram_bytes(users, engines) / self._offloaded_bytes)
        stays = self.engine.workload.stay_share(engines) * min(held / users, 1)
        return max(stays, self.hit_rate("without_offload", users, engines))

    def costs(self, users: int, case: Case) -> Costs:
        engine, work, store = self.engine, self.engine.workload, self.storage
        money = store.money
        most_users = gpu_users = self._gpu_users(case, users, self.engines)
        cache_price = cache_watts = 0.0
        if case == "with_offload":
            most_users = min(gpu_users, work.users / max(store.loads.values()))
            cache_price, cache_watts = store.price, store.watts
        elif case == "host_ram":
            gigabytes = self.host_ram_bytes(users, self.engines) / 1e9
            cache_price = round(gigabytes * money.ram_price)
            cache_watts = gigabytes * RAM_WATTS_PER_GB
        served = min(users, most_users)
        load = served / gpu_users
        price = self.gpus * engine.gpu.price + self.hosts * money.host_price + cache_price
        watts = self.gpus * engine.gpu.watts * (IDLE_POWER_SHARE + (1 - IDLE_POWER_SHARE) * load)
        watts += self.hosts * money.host_watts + cache_watts
        tokens_per_s = served * work.output_tokens / work.interval_s
        cost_per_s = money.cost_per_hour(price, watts, work.busy_hours) / 3600
        return Costs(
            hit_rate=self.hit_rate(case, users, self.engines),
            gpus_needed=self._engines_needed(case, users) * engine.tensor_parallel,
            most_users=most_users,
            gpu_load=load,
            tokens_per_s=tokens_per_s,
            cache_price=cache_price,
            price=price,
            watts=watts,
            cost_per_million_tokens=cost_per_s / tokens_per_s * 1e6,
            joules_per_token=watts / tokens_per_s,
        )

    def _gpu_users(self, case: Case, users: int, engines: int) -> float:
        return engines * self.engine.most_users(self.hit_rate(case, users, engines))

    def _engines_needed(self, case: Case, users: int) -> int:
        counts = range(*(count_up(users / self.engine.most_users(hits)) for hits in (1, 0)))
        enough = bisect_left(counts, True, key=lambda n: self._gpu_users(case, users, n) >= users)
        return counts.start + enough

    def break_even_users(self) -> int | None:
        """From this many on, a token costs less with the store than with no offload at all."""

        def pays(users: int) -> bool:
            with_store = self.costs(users, "with_offload").cost_per_million_tokens
            return with_store < self.costs(users, "without_offload").cost_per_million_tokens

        counts = range(1, math.ceil(self.costs(1, "with_offload").most_users) + 1)
        first = bisect_left(counts, True, key=pays)
        return counts[first] if first < len(counts) else None
