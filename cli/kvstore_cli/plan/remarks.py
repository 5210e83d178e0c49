"""What a plan warns of, and what it assumes."""

from collections.abc import Iterator

from kvstore.units import show_size
from kvstore_cli.plan import economics, storage
from kvstore_cli.plan import engine as engine_model
from kvstore_cli.plan.engine import EngineModel
from kvstore_cli.plan.inputs import GPUS_PER_HOST, RAM_WATTS_PER_GB
from kvstore_cli.plan.model import Model
from kvstore_cli.plan.storage import Storage


def warnings(
    model: Model, engine: EngineModel, store: Storage, loads: dict[str, float]
) -> Iterator[str]:
    work, width = engine.workload, engine.tensor_parallel
    yield from model.warnings
    if not engine.conversations:
        yield (
            f"The weights and one conversation do not fit on {width} x {engine.gpu.name}, so there "
            "are no costs. Change --gpu or --tensor-parallel, or quantise the model."
        )
    elif (turn_s := engine.round_s(1, 1)) > work.interval_s:
        yield f"A turn takes {turn_s:.1f} s on an idle engine, which is longer than the interval."
    if loads.get("GPUs", 0) > 1:
        yield "These GPUs cannot serve every user, even with the store. Raise --gpus."
    if width > GPUS_PER_HOST:
        yield (
            "An engine spans several hosts, so `vllm serve` also needs its flags for that. GPUs "
            "with more memory would make it narrower, and may make the store smaller; see --gpu."
        )
    if model.needs_the_tier:
        yield (
            "The vLLM connector refuses this model, so the command puts the store behind vLLM's "
            "own offloading. That serves only engines on one host."
        )
    if engine.cache.dtype == "nvfp4":
        yield "vLLM keeps KV in NVFP4 only on Blackwell GPUs. For others, give --kv-dtype."
    longest = model.config and model.config.max_position_embeddings
    if longest and work.context_tokens > longest:
        yield f"The context is longer than the {longest:,} positions in the model's config."
    load_s = store.traffic.conversation_bytes / (store.nodes * min(store.node_limits.values()))
    if load_s > engine.prefill_s(cached=False):
        yield (
            f"Loading a conversation takes at least {load_s:.2g} s, which is longer than computing "
            "it. The store would spare the GPUs, but delay the first token."
        )


def assumptions(model: Model, engine: EngineModel, store: Storage) -> Iterator[str]:
    work, gpu, parts, money = engine.workload, engine.gpu, store.parts, store.money
    yield "This is a model, not a measurement. `kvstore doctor`, `bench` and `load` measure."
    yield (
        f"{work.users:,} users each send a turn every {work.interval_s:g} s, for "
        f"{work.busy_hours:g} hours a day. Of its {work.context_tokens:,} tokens, "
        f"{work.new_tokens:,} are new and are written, and the rest are read. "
        f"A reply is {work.output_tokens:,} tokens."
    )
    yield (
        "Conversations share no prefix. A sticky router sends "
        f"{work.sticky_share:.0%} of the turns back to their last engine, and the rest to any."
    )
    yield (
        f"A GPU ({gpu.name}) has {gpu.memory_bytes / 1e9:g} GB, and reaches "
        f"{engine_model.BANDWIDTH_SHARE:.0%} of {gpu.bytes_per_s / 1e9:,g} GB/s and "
        f"{engine_model.COMPUTE_SHARE:.0%} of {gpu.flops / 1e12:,g} TFLOPS. It costs "
        f"{gpu.price:,.0f}, and draws {gpu.watts:g} W, or {economics.IDLE_POWER_SHARE:.0%} of that "
        "when idle. Loads and traffic between GPUs take none of its time."
    )
    yield (
        f"A GB of RAM costs {money.ram_price:g} and draws {RAM_WATTS_PER_GB:g} W. A node or a GPU "
        f"host takes up to {show_size(parts.most_ram_bytes)} for caches, "
        f"{storage.USABLE_SHARE:.0%} of it usable."
    )
    yield (
        f"A drive holds {parts.drive_bytes / 1e12:g} TB, {storage.USABLE_SHARE:.0%} of it usable, "
        f"and moves {parts.drive_bytes_per_s / 1e9:g} GB/s. It is rated for "
        f"{parts.drive_writes_per_day:g} DWPD over {storage.WARRANTY_YEARS} years, "
        f"costs {parts.drive_price:,.0f} and draws {parts.drive_watts:g} W. "
        f"Write amplification is {storage.WRITE_AMPLIFICATION}."
    )
    if parts.codec:
        yield (
            f"The codec shrinks {engine.cache.dtype} KV by {store.traffic.compression:g} times, as "
            "it does a small model's. The store's sizes and rates are of the compressed bytes. The "
            "cores that it takes on the GPU hosts are not priced."
        )
    if parts.node_bytes_per_s:
        yield f"A node moves up to {parts.node_bytes_per_s / 1e9:g} GB/s, by --node-bandwidth."
    else:
        node, shards = store.node, store.node.most_shards
        yield (
            f"A node's {parts.node_cores} cores allow {shards} shards, which move "
            f"{node.shards_bytes_per_s(shards) / 1e9:.3g} GB/s. A GB takes {node.core_s_per_gb:g} "
            f"s of a core {'with' if parts.tls else 'without'} TLS. Those costs were measured on "
            "two cores, and are assumed to scale. They are higher if a conversation gives each "
            "shard less than 200 MiB."
        )
    yield (
        f"A node has links of {parts.link_bytes_per_s * 8 / 1e9:g} Gbit/s. Without RAM or "
        f"drives it costs {parts.node_price:,.0f} and draws {parts.node_watts:g} W. Nodes provide "
        f"{parts.headroom:g} times the average, and each block is on {parts.replicas} of them."
    )
    yield (
        f"A host for {GPUS_PER_HOST} GPUs costs {money.host_price:,.0f} and draws "
        f"{money.host_watts:g} W. Hardware lasts {money.years:g} years, and a kWh costs "
        f"{money.kwh_price:g}. Only the busy hours' energy counts."
    )
    if store.flash and store.drives_per_node == store.shards_per_node > 1:
        yield "Each shard has one drive. While that has failed, `flush` is False on its node."
    if not store.flash:
        yield "A node without drives loses its blocks when it restarts. See --medium flash."
    if store.near_ram_bytes:
        yield (
            "Near caches need sticky routing: they fill as they are read, and hold their host's "
            "conversations. Their speed, through shared memory, is taken to be no limit."
        )
    if any(layer.window for layer in engine.cache.layers):
        yield "Windowed layers write every token, but need and read only their last window."
    if engine.cache.state_bytes:
        yield "Each turn saves one state, and loads one. vLLM's padding of pages is left out."
    if model.config and model.config.multimodal:
        yield "Images count as their tokens. The image encoder's weights are left out."
