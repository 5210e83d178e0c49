"""What a workload asks of the store, whatever that is built from."""

from dataclasses import dataclass
from typing import Self

from kvstore_cli.plan.engine import EngineModel
from kvstore_cli.plan.inputs import StoreHardware

# What the `lossless` codec gains, by the KV's dtype, and the CPU time that it takes for a GB of KV.
# docs/compression.md has the measurements.
_COMPRESSION = {"bfloat16": 1.45, "float16": 1.15, "fp8": 1.16, "float32": 1.11}
_DECODE_S_PER_GB, _ENCODE_S_PER_GB = 0.65, 1.2


@dataclass(frozen=True)
class Traffic:
    compression: float  # of all the bytes below, which are as stored
    codec_cores: float  # on all the GPU hosts together
    conversation_bytes: int
    capacity_bytes: int
    room_bytes: int  # the capacity, and superseded windows and states
    blocks: int
    read_bytes_per_s: float  # each turn's history, once
    write_bytes_per_s: float
    readers: int  # GPUs that each load those reads
    cluster_share: float  # of the reads, those that no near cache serves
    near_bytes: int  # what all the near caches hold

    @classmethod
    def of(cls, engine: EngineModel, parts: StoreHardware, engines: int, near: bool) -> Self:
        work = engine.workload
        compression = _COMPRESSION.get(engine.cache.dtype, 1) if parts.codec else 1
        turns_per_s = work.users / work.interval_s
        history = engine.stored_bytes(work.context_tokens - work.new_tokens)
        reads, saves = turns_per_s * history, turns_per_s * engine.saved_bytes
        codec_cores = (reads * engine.readers * _DECODE_S_PER_GB + saves * _ENCODE_S_PER_GB) / 1e9
        conversation = round(engine.stored_bytes(work.context_tokens) / compression)
        room = round(work.users * engine.room_bytes / compression)
        cluster_share = 1.0
        if near and history:
            # A near cache fills as it is read. So it lacks what the last turn saved, and all of a
            # conversation that has moved. GPUs load side by side, so each fetches what it lacks.
            held = max(1 - engine.saved_bytes / history, 0)
            cluster_share -= work.stay_share(engines) * held
        blocks = engine.cache.blocks(work.context_tokens, engine.tensor_parallel)
        return cls(
            compression=compression,
            codec_cores=codec_cores if parts.codec else 0,
            conversation_bytes=conversation,
            capacity_bytes=work.users * conversation * parts.replicas,
            room_bytes=room * parts.replicas,
            blocks=work.users * blocks * parts.replicas,
            read_bytes_per_s=reads / compression,
            write_bytes_per_s=saves * parts.replicas / compression,
            readers=engine.readers,
            cluster_share=cluster_share,
            near_bytes=room * engine.host_copies * near,
        )

    @property
    def average_bytes_per_s(self) -> float:
        return self.read_bytes_per_s + self.write_bytes_per_s

    @property
    def sent_bytes_per_s(self) -> float:
        return self.read_bytes_per_s * self.cluster_share * self.readers

    @property
    def served_bytes_per_s(self) -> float:
        """Through the nodes."""
        return self.sent_bytes_per_s + self.write_bytes_per_s

    @property
    def drive_bytes_per_s(self) -> float:
        """GPUs that load one stored copy share its read from flash."""
        return self.read_bytes_per_s * self.cluster_share + self.write_bytes_per_s

    @property
    def link_bytes_per_s(self) -> float:
        """In the busier direction."""
        return max(self.sent_bytes_per_s, self.write_bytes_per_s)
