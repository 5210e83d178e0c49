"""The back end under SGLang's own factory, settings and host pools. Its scheduler needs a GPU."""

import contextlib
import ctypes
import dataclasses
import itertools
import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from sglang.srt import runtime_context
from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorageExtraInfo,
    PoolHitPolicy,
    PoolTransfer,
)
from sglang.srt.mem_cache.memory_pool_host import LogicalHostPool
from sglang.srt.utils import torch_memory_saver_adapter

from tests.client.test_caches import wait_until_described
from tests.engines import sglang_pools
from tests.engines.sglang_pools import (
    LAYERS,
    PAGE,
    TOKENS,
    mamba,
    mha,
    mla,
    plugin_settings,
    server_args,
    slots,
)

KEYS = [f"{n:064x}" for n in range(4)]


def read(pool, *pages):
    """Through the pool's own copying, so that it checks the pointers that the back end uses."""
    return [pool.get_data_page(n * pool.page_size).view(torch.uint8).tolist() for n in pages]


def filled(pool):
    for page in range(pool.page_num):
        data = pool.get_dummy_flat_data_page()
        data.view(torch.uint8).random_(1, 100)
        pool.set_from_flat_data_page(page * pool.page_size, data)
    return pool


def configure(model, kv_heads, **more):
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
    (model / "config.json").write_text(
        json.dumps(config | {"num_key_value_heads": kv_heads} | more)
    )


@pytest.fixture(scope="module", autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def node(start_node):
    return start_node()


@pytest.fixture
def model(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/model.safetensors").write_text("1")
    configure(tmp_path / "model", kv_heads=4)
    with server_args(model_path=str(tmp_path / "model")):
        yield tmp_path / "model"


@pytest.fixture
def attach(node, model):
    def make(pool, *, flags=None, settings=None, **config):
        settings = plugin_settings(node.address) | (settings or {})
        with server_args(**{"model_path": str(model)} | (flags or {})):
            backend = sglang_pools.attach(pool, settings, **config)
        stack.callback(backend.close)
        return backend

    with contextlib.ExitStack() as stack:
        yield make


def store_all(backend):
    return backend.batch_set_v1(KEYS, slots(backend.mem_pool_host, 0, 1, 2, 3))


@pytest.mark.parametrize(
    ("make_pool", "layout"),
    [
        *itertools.product([mha, mla], ["layer_first", "page_first", "page_first_direct"]),
        (mha, "page_head"),
    ],
)
def test_pages_move_between_pools(attach, connect, node, make_pool, layout):
    source, target = filled(make_pool(layout)), filled(make_pool(layout))
    untouched = read(target, 0, 1, 3, 5, 8)
    assert attach(source).batch_set_v1(KEYS[:3], slots(source, 5, 1, 2)) == [True] * 3

    reader = attach(target)
    assert reader.batch_exists(KEYS) == 3
    assert reader.batch_exists(KEYS[::-1]) == 0
    assert reader.batch_get_v1(KEYS, slots(target, 2, 7, 4, 9)) == [True] * 3 + [False]
    assert read(target, 2, 7, 4) == read(source, 5, 1, 2)
    assert read(target, 0, 1, 3, 5, 8) == untouched
    assert connect(node).stats()[node.address]["read_bytes"] == 3 * PAGE * source.size_per_token


def test_a_layer_first_page_is_the_pools_own_buffers_in_order(attach, connect, node):
    pool = filled(mla("layer_first"))
    backend, pages = attach(pool), (pool.page_num - 1, 0, 3)
    with mock.patch.object(pool, "get_page_buffer_meta", wraps=pool.get_page_buffer_meta) as asked:
        assert all(backend.batch_set_v1(KEYS[:3], slots(pool, *pages)))
    assert asked.call_count == 1  # not once for each page
    assert connect(node).get(backend._keys("kv", KEYS[:3])) == [
        b"".join(map(ctypes.string_at, *pool.get_page_buffer_meta(slots(pool, page))))
        for page in pages
    ]


@pytest.mark.parametrize("make_pool", [mha, mla])
def test_a_pool_whose_memory_has_moved_is_followed(attach, make_pool):
    source, target = filled(make_pool("layer_first")), make_pool("layer_first")
    assert all(store_all(attach(source)))
    reader, old = attach(target), target.kv_buffer.zero_()
    target.kv_buffer = torch.zeros_like(old)
    assert all(reader.batch_get_v1(KEYS, slots(target, 4, 5, 6, 7)))
    assert read(target, 4, 5, 6, 7) == read(source, 0, 1, 2, 3)
    assert not old.any()


@pytest.mark.parametrize("make_pool", [mha, mla])
def test_the_copying_calls(attach, make_pool):
    pool = filled(make_pool("layer_first"))
    backend = attach(pool, settings={"interface_v1": 0})
    pages = [pool.get_data_page(n * PAGE) for n in range(3)]
    assert backend.batch_set(KEYS[:2], pages[:2])
    assert backend.set(KEYS[2], pages[2])
    *found, missing = backend.batch_get(KEYS, [pool.get_dummy_flat_data_page() for _ in KEYS])
    assert missing is None
    assert all(map(torch.equal, found, pages))
    assert torch.equal(backend.get(KEYS[1]), pages[1])
    assert [backend.exists(key) for key in KEYS] == [True, True, True, False]


def test_engines_that_differ_share_nothing(attach, model, tmp_path):
    (tmp_path / "file").write_text("x")
    wide = {"tp_size": 2, "pp_size": 2, "attn_cp_size": 2}
    assert all(store_all(attach(mha(), **wide)))
    assert attach(mha(), **wide).batch_exists(KEYS) == 4

    for pool in mha("page_first_direct"), mha(heads=4), mha(dtype=torch.float16), mha(page=32):
        assert attach(pool, **wide).batch_exists(KEYS) == 0
    for change in (
        *({rank: 1} for rank in ("tp_rank", "pp_rank", "attn_cp_rank")),
        *({width: 4} for width in wide),
        {"model_name": "model-dtype_float8_e5m2"},
        {"settings": {"interface_v1": 0}},
        {"settings": {"revision": "other"}},
        {"flags": {"served_model_name": "other"}},
        {"flags": {"quantization": "fp8"}},
        {"flags": {"load_format": "sharded_state"}},
        {"flags": {"training_free_loop": '{"start": 1, "end": 2}'}},
        {"flags": {"quantization_param_path": str(tmp_path / "file")}},
        {"flags": {"json_model_override_args": '{"rope_theta": 5}'}},
        {"flags": {"speculative_draft_model_path": str(tmp_path / "file")}},
    ):
        assert attach(mha(), **wide | change).batch_exists(KEYS) == 0, change
    (model / "model.safetensors").write_text("2")
    assert attach(mha(), **wide).batch_exists(KEYS) == 0


def rank_pool(width, total=4, layout="page_first", **more):
    """Full of noise."""
    pool = mha(layout, shape=(LAYERS, TOKENS, max(total // width, 1), 16), **more)
    for half in pool.k_buffer, pool.v_buffer:
        half.view(torch.uint8).random_(1, 100)
    return pool


def heads_of(pool, *pages):
    """For each head, its bytes in these pages."""
    if pool.layout == "page_head":
        halves = [pool.get_data_page(n * PAGE, flat=False).movedim(2, 0) for n in pages]
    elif pool.head_dim == pool.v_head_dim:
        halves = [pool.get_data_page(n * PAGE, flat=False).movedim(-2, 0) for n in pages]
    else:
        halves = [x[slots(pool, n)].movedim(-2, 0) for n in pages for x in pool.kv_buffer]
    return torch.cat([half.flatten(1) for half in halves], 1).view(torch.int16).tolist()


def ranks(attach, pools, **options):
    return [attach(pool, tp_size=len(pools), tp_rank=n, **options) for n, pool in enumerate(pools)]


@pytest.mark.parametrize(
    ("total", "widths", "pool"),
    [
        *((4, (2, 1, 4, 8), {"layout": x}) for x in ("layer_first", "page_first", "page_head")),
        (4, (1, 2, 8), {"layout": "page_first_direct"}),
        (4, (4, 1, 2), {"v_width": 8}),
        (4, (1, 2, 4), {"drafts": 1, "v_width": 8}),
        (1, (1, 2, 4), {}),
        (2, (2, 4, 1), {}),
    ],
)
def test_widths_load_each_others_pages_and_store_nothing_new(
    attach, model, connect, node, total, widths, pool
):
    configure(model, total)
    writers = ranks(attach, [rank_pool(widths[0], total, **pool) for _ in range(widths[0])])
    assert all(all(store_all(writer)) for writer in writers)
    heads = [head for writer in writers for head in heads_of(writer.mem_pool_host, 0, 1, 2, 3)]
    client = connect(node)
    assert client.stats()[node.address]["stored_bytes"] == 2 * sum(map(len, heads))

    for width in widths[1:]:
        readers = ranks(attach, [rank_pool(width, total, **pool) for _ in range(width)])
        loaded = []
        for reader in readers:
            target = reader.mem_pool_host
            untouched = heads_of(target, 0, 3, 5)
            assert reader.batch_exists([*KEYS, "absent"]) == 4
            assert all(reader.batch_get_v1(KEYS, slots(target, 7, 2, 4, 1)))
            assert heads_of(target, 0, 3, 5) == untouched
            assert all(store_all(reader))
            loaded += heads_of(target, 7, 2, 4, 1)
        assert loaded == [head for head in heads for _ in range(max(width // total, 1))]
    assert client.stats()[node.address]["stored_bytes"] == 2 * sum(map(len, heads))


@pytest.mark.parametrize("layout", ["layer_first", "page_first", "page_head"])
def test_with_the_codec_pages_come_back_exact_and_take_less_room(attach, connect, node, layout):
    coded = {"settings": {"codec": "lossless"}}
    source, targets = rank_pool(1, layout=layout), [rank_pool(2, layout=layout) for _ in range(2)]
    source.kv_buffer.normal_()
    info = HiCacheStorageExtraInfo(prefix_keys=["earlier"])
    assert all(attach(source, **coded).batch_set_v1(KEYS, slots(source, 0, 1, 2, 3), info))
    for reader in ranks(attach, targets, **coded):
        assert reader.batch_exists(KEYS, info) == 4
        assert all(reader.batch_get_v1(KEYS, slots(source, 7, 2, 4, 1)))
    loaded = [head for target in targets for head in heads_of(target, 7, 2, 4, 1)]
    assert loaded == heads_of(source, 0, 1, 2, 3)
    assert attach(source).batch_exists(KEYS) == 0
    stored_bytes = connect(node).stats()[node.address]["stored_bytes"]
    assert 0 < stored_bytes < 0.8 * 4 * PAGE * source.size_per_token


def test_ranks_with_the_same_head_may_store_it_at_once(attach, model):
    configure(model, kv_heads=1)
    backends = ranks(attach, [rank_pool(4, 1) for _ in range(4)])

    def store(backend, prompt):
        names = [f"{prompt} {key}" for key in KEYS]
        return backend.batch_set_v1(names, slots(backend.mem_pool_host, 0, 1, 2, 3))

    with ThreadPoolExecutor(4) as threads:
        for prompt in range(30):
            assert list(threads.map(store, backends, [prompt] * 4)) == [[True] * 4] * 4


def test_a_page_that_lacks_a_head_is_a_miss(attach):
    first, second = ranks(attach, [rank_pool(2), rank_pool(2)])
    assert all(store_all(first))
    assert second.batch_set_v1(KEYS[:1], slots(mha(), 0)) == [True]
    whole = attach(rank_pool(1))
    assert whole.batch_exists(KEYS) == 1
    assert whole.batch_exists(KEYS[1:], HiCacheStorageExtraInfo(prefix_keys=KEYS[:1])) == 0
    assert whole.batch_get_v1(KEYS[:2], slots(mha(), 0, 1)) == [True, False]
    assert whole.batch_get_v1(KEYS[:1], slots(mha(), 0) + 1) == [False]
    assert whole.batch_get_v1(KEYS[:1], slots(mha(), 1000)) == [False]


def test_sliding_windows_share_by_their_own_count_of_heads(attach, model):
    configure(model, kv_heads=1, swa_num_key_value_heads=2)

    def engine(width):
        pools = [(rank_pool(width, 1), rank_pool(width, 2)) for _ in range(width)]
        return [
            (attach(full, others={"swa": swa}, tp_size=width, tp_rank=n), swa)
            for n, (full, swa) in enumerate(pools)
        ]

    window = PoolTransfer(
        "swa", slots(mha(), 3), keys=KEYS[3:], hit_policy=PoolHitPolicy.TRAILING_PAGES
    )
    [(writer, source)] = engine(1)
    assert all(store_all(writer))
    assert writer.batch_set_v2([window]) == {"swa": [True]}
    for rank, (reader, target) in enumerate(engine(4)):
        assert reader.batch_exists_v2(KEYS, [window]).restorable_prefix_pages == [4]
        assert reader.batch_get_v2([window]) == {"swa": [True]}
        assert heads_of(target, 3) == [heads_of(source, 3)[rank // 2]]


@pytest.mark.parametrize("layout", ["layer_first", "page_first", "page_first_direct"])
def test_mla_is_shared_at_any_width(attach, connect, node, layout):
    source = filled(mla(layout))
    assert all(store_all(attach(source, tp_size=2)))
    for width in 1, 4:
        for reader in ranks(attach, [filled(mla(layout)) for _ in range(width)]):
            assert all(reader.batch_get_v1(KEYS, slots(source, 4, 5, 6, 7)))
            assert read(reader.mem_pool_host, 4, 5, 6, 7) == read(source, 0, 1, 2, 3)
            assert all(store_all(reader))
    assert connect(node).stats()[node.address]["stored_bytes"] == 4 * PAGE * source.size_per_token


def test_what_may_differ_by_width_keeps_it_in_the_key(attach, model, tmp_path):
    def hits(width, pool=None, **options):
        """At `width`, after width 4 has stored."""
        options["settings"] = {"revision": str((pool, options))} | options.get("settings", {})
        writers, readers = (
            ranks(attach, [rank_pool(n, **pool or {}) for _ in range(n)], **options)
            for n in (4, width)
        )
        assert all(all(store_all(writer)) for writer in writers)
        return {reader.batch_exists(KEYS) for reader in readers}

    (tmp_path / "scales").write_text("x")
    for options in (
        {"flags": {"quantization": "fp8"}},
        {"flags": {"quantization_param_path": str(tmp_path / "scales")}},
        {"flags": {"load_format": "sharded_state"}},
        {"flags": {"forward_hooks": [{"hook_factory": "steering:make"}]}},
        {"settings": {"interface_v1": 0}},
        {"attn_cp_size": 2},
        {"pool": {"device_layout": "hnd"}},
    ):
        assert (hits(2, **options), hits(4, **options)) == ({0}, {4}), options
    assert hits(8, {"drafts": 1}) == {0}  # the draft may have more heads than the model's four

    quantised = shutil.copytree(model, tmp_path / "quantised")
    configure(quantised, 4, quantization_config={"quant_method": "fp8"})
    assert hits(2, flags={"model_path": str(quantised), "quantization": "fp8"}) == {4}


def test_a_copy_of_the_model_shares_under_the_same_served_name(attach, model, tmp_path):
    hub = tmp_path / "hub/models--org--name"
    shutil.copytree(model, hub / "snapshots" / ("a" * 40))
    (hub / "refs").mkdir()
    (hub / "refs/main").write_text("a" * 40)
    from_hub = {"model_path": "org/name", "download_dir": str(hub.parent)}
    assert all(store_all(attach(mha(), flags=from_hub)))

    for unread in "README.md", "pytorch_model.bin", "tokenizer.json":
        (model / unread).write_text("more")
    copy = {"served_model_name": "org/name"}
    assert attach(mha(), flags=copy).batch_exists(KEYS) == 4
    snapshot = {"model_path": str(hub / "snapshots" / ("a" * 40))}
    assert attach(mha(), flags=snapshot).batch_exists(KEYS) == 4
    assert attach(mha(), flags=copy | {"load_format": "npcache"}).batch_exists(KEYS) == 0
    configure(model, 4, rope_theta=5.0)
    assert attach(mha(), flags=copy).batch_exists(KEYS) == 0


def test_engines_that_share_describe_one_cache_and_log_it_once(attach, connect, node, caplog):
    def caches(backends):
        return {backend._client.cache_tag for backend in backends}

    def lines():
        return [line for line in caplog.messages if line.startswith("kvstore: cache ")]

    caplog.set_level("INFO")
    late_rank = attach(rank_pool(2), tp_size=2, tp_rank=1)
    assert not lines()
    alike = [late_rank, attach(rank_pool(1)), *ranks(attach, [rank_pool(8) for _ in range(8)])]
    assert len(caches(alike)) == len(lines()) == 1
    assert '"KV heads": "4"' in lines()[0]
    assert "tp_size" not in lines()[0]

    hybrids = ranks(attach, [rank_pool(2), rank_pool(2)], others={"mamba": mamba()})
    assert '"tp_size": "2"' in lines()[1]
    stages = [attach(rank_pool(1), pp_size=2, pp_rank=n) for n in range(2)]
    longer = attach(rank_pool(1, page=32))
    assert '"page_size": "32"' in lines()[3]
    assert len(caches([*alike, *hybrids, *stages, longer]) - {0}) == len(lines()) == 4

    assert all(all(store_all(backend)) for backend in alike)
    wait_until_described(client := connect(node), 4)
    [used] = [each for each in client.stats()[node.address]["caches"] if each["held_bytes"]]
    assert used["held_bytes"] == 4 * PAGE * rank_pool(1).size_per_token
    assert used["descriptions"][0]["fields"]["KV heads"] == "4"


def test_a_lora_is_known_by_its_content(attach, tmp_path):
    path = tmp_path / "adapter"
    path.write_text("1")
    adapter = LoRARef(LoRARef.deterministic_id("a", str(path)), "a", str(path))
    flags = {"lora_paths": [adapter]}
    assert all(store_all(attach(mha(), flags=flags)))
    assert attach(mha(), flags=flags).batch_exists(KEYS) == 4
    path.write_text("2")
    assert attach(mha(), flags=flags).batch_exists(KEYS) == 0


@pytest.mark.parametrize("change", [{"weight_version": "2"}, {"model_path": "the same or not"}])
def test_a_weight_update_turns_the_store_off(attach, change):
    backend = attach(mha())
    assert all(store_all(backend))
    runtime_context.get_context().override("test", **change)
    assert_store_is_off(backend)


@pytest.fixture
def watch(model):
    """The process's watcher, which forgets this test's updates afterwards."""
    from kvstore_client.engines.sglang import watch  # only now can it be imported

    with mock.patch.dict(vars(watch.watcher())):
        yield watch


def assert_store_is_off(backend):
    assert backend.batch_exists(KEYS) == 0
    assert backend.batch_get_v1(KEYS[:1], slots(mha(), 0)) == [False]
    assert not any(store_all(backend))


def updater_of(watch, model):
    unused = {field.name: mock.MagicMock() for field in dataclasses.fields(watch.WeightUpdater)}
    return watch.WeightUpdater(**unused | {"device": "cpu", "get_model": lambda: model})


def test_an_update_from_tensors_turns_the_store_off_even_if_it_is_attached_again(attach, watch):
    backend, layer = attach(mha()), torch.nn.Linear(2, 2)
    assert all(store_all(backend))
    with runtime_context.get_parallel().override(pp_rank=0, tp_rank=0):
        updater_of(watch, layer).update_weights_from_tensor([("bias", torch.ones(2))], "direct")
    assert layer.bias.tolist() == [1, 1]
    assert_store_is_off(backend)
    assert_store_is_off(attach(mha()))


def test_so_does_every_other_way_to_the_weights_even_if_it_fails(attach, watch):
    updater, writes = updater_of(watch, None), []
    for name, method in vars(watch.WeightUpdater).items():
        # SGLang decorates each method that changes the weights. A session's end follows its start.
        if hasattr(method, "__wrapped__") and name not in ("end_weight_update", "__repr__"):
            writes.append(getattr(updater, name))
    assert len(writes) == 5
    assert all(store_all(attach(mha())))
    for write in *writes, lambda: watch.WeightChecker._reset_tensors(None):
        with mock.patch.dict(vars(watch.watcher())):
            backend = attach(mha())
            assert backend.batch_exists(KEYS) == 4
            with contextlib.suppress(AttributeError, TypeError):
                write()
            assert_store_is_off(backend)


@pytest.mark.parametrize(
    ("tag", "backup", "hits"), [("kv_cache", False, 4), ("weights", True, 4), ("weights", False, 0)]
)
def test_a_sleep_ends_sharing_only_if_it_loses_the_weights(attach, watch, tag, backup, hits):
    backend = attach(mha())
    assert all(store_all(backend))
    with (
        server_args(enable_weights_cpu_backup=backup),
        mock.patch.object(torch_memory_saver_adapter, "_memory_saver", create=True),  # needs CUDA
    ):
        watch._TorchMemorySaverAdapterReal().pause(tag)
    assert backend.batch_exists(KEYS) == hits


def test_a_late_attach_or_a_hook_needs_a_revision_to_share(attach, watch):
    def assert_needs_revision(**options):
        for settings, hits in ({}, 0), ({"revision": str(options)}, 4):
            assert all(store_all(attach(mha(), settings=settings, **options)))
            assert attach(mha(), settings=settings, **options).batch_exists(KEYS) == hits

    def attach_hicache_storage_wrapped():
        return watch.UpdateWatcher()

    assert_needs_revision(flags={"forward_hooks": [{"hook_factory": "steering:make"}]})
    scheduler = Path(runtime_context.__file__).with_name("managers") / "scheduler.py"
    assert f"def {attach_hicache_storage_wrapped.__name__}(" in scheduler.read_text()
    with mock.patch.object(watch, "before"):  # the methods are wrapped already
        watch.watcher().began_late = attach_hicache_storage_wrapped().began_late
    assert_needs_revision()


def test_clear_hides_the_pages_from_that_engine_alone(attach):
    backend = attach(mha())
    assert all(store_all(backend))
    backend.clear()
    assert (backend.batch_exists(KEYS), attach(mha()).batch_exists(KEYS)) == (0, 4)
    assert all(store_all(backend))
    assert backend.batch_exists(KEYS) == 4


def test_mla_ranks_share_their_pages_but_not_their_recurrent_states(attach):
    def rank(number):
        return attach(mla(), others={"mamba": mamba()}, tp_size=2, tp_rank=number)

    first, second = rank(0), rank(1)
    state = PoolTransfer("mamba", torch.tensor([1]), keys=KEYS[3:])
    assert all(store_all(first))
    assert first.batch_set_v2([state]) == {"mamba": [True]}
    assert second.batch_exists(KEYS) == 4
    assert second.batch_get_v2([state]) == {"mamba": [False]}


@pytest.mark.parametrize("layout", ["page_first", "page_first_direct"])
def test_a_hybrid_prefix_needs_every_pool(attach, layout):
    sources = {"mamba": filled(mamba(layout)), "swa": filled(mha(layout))}
    targets = {"mamba": mamba(layout), "swa": mha(layout)}
    writer, reader = attach(mha(layout), others=sources), attach(mha(layout), others=targets)

    def transfer(name, *pages, policy=PoolHitPolicy.TRAILING_PAGES):
        keys = [KEYS[page] for page in pages]
        return PoolTransfer(name, slots(sources[name], *pages), keys=keys, hit_policy=policy)

    def lengths(*transfers):
        result = reader.batch_exists_v2(KEYS, list(transfers))
        assert result.kv_hit_pages == max(result.restorable_prefix_pages, default=0)
        return result.restorable_prefix_pages

    state, window = transfer("mamba", 3), transfer("swa", 2, 3)
    assert lengths(state) == []
    assert all(store_all(writer))
    assert (lengths(), lengths(state)) == ([1, 2, 3, 4], [])

    stored = [transfer("mamba", 0, 2), transfer("swa", 0, 2, 3)]
    assert writer.batch_set_v2(stored) == {"mamba": [True] * 2, "swa": [True] * 3}
    assert (lengths(state), lengths(window), lengths(state, window)) == ([1, 3], [1, 4], [1])
    assert lengths(transfer("swa", 0, policy=PoolHitPolicy.ALL_PAGES)) == [1]
    assert reader.batch_exists_v2(KEYS, [state]).extra_pool_hit_pages == {"kv": 4, "mamba": 3}

    assert reader.batch_get_v2(stored) == {"mamba": [True] * 2, "swa": [True] * 3}
    for name in sources:
        assert read(targets[name], 0, 2) == read(sources[name], 0, 2)
    assert reader.batch_get_v2([PoolTransfer("mamba", keys=KEYS[:1])]) == {"mamba": [False]}


def test_a_frozen_or_dead_node_misses_and_hits_resume(attach, node, caplog):
    caplog.set_level("INFO")  # SGLang configures the root logger too
    pool = mha()
    impatient, patient = attach(pool, settings={"timeout": 0.2}), attach(pool)
    assert all(store_all(patient))
    for backend, fault in (impatient, signal.SIGSTOP), (patient, signal.SIGKILL):
        node.process.send_signal(fault)
        assert backend.batch_exists(KEYS) == 0
        assert backend.batch_get_v1(KEYS[:1], slots(pool, 0)) == [False]
        assert not any(store_all(backend))
    node.kill()
    node.start()
    assert all(store_all(patient))
    assert patient.batch_exists(KEYS) == 4
    assert "the node is back" in caplog.text


def test_tokens_and_tls_come_from_the_environment(attach, secure_store, model, caplog):
    caplog.set_level("DEBUG")
    pool, settings = mha(), {"target": secure_store.address, "lane": "tcp"}
    backend = attach(pool, settings=settings)
    assert all(store_all(backend))
    with secure_store.refusing():
        assert not any(store_all(attach(pool, settings=settings)))
        assert backend.batch_exists(KEYS) == 0
        assert backend.batch_get_v1(KEYS[:1], slots(pool, 0)) == [False]
    assert backend.batch_get_v1(KEYS[:1], slots(pool, 0)) == [True]
    assert "refused the token" in caplog.text
    assert secure_store.token not in caplog.text

    assert secure_store.as_admin("clear", "--model", model)["blocks"] == 4 * pool.head_num
    assert backend.batch_exists(KEYS) == 0


@pytest.mark.parametrize("looks_up", [False, True])
def test_a_prompt_that_comes_in_batches_is_evicted_from_its_end(attach, start_node, looks_up):
    node, pool = start_node("--ram=1MiB"), mha()
    backend = attach(pool, settings={"target": node.address})
    names = [f"{n:064x}" for n in range(12)]
    for start in range(0, 12, 4):
        batch, info = names[start : start + 4], HiCacheStorageExtraInfo(prefix_keys=names[:start])
        assert all(backend.batch_set_v1(batch, slots(pool, 0, 1, 2, 3), info))
    if looks_up:  # the engine has the first pages itself
        assert backend.batch_exists(names[8:], HiCacheStorageExtraInfo(prefix_keys=names[:8])) == 4
    for number in range(100):
        assert all(backend.batch_set_v1([f"other {number}"], slots(pool, 0)))
        held = backend._client.contains(backend._keys("kv", names))
        assert held[: held.sum()].all()
    assert not held.all()


def test_pages_hit_though_the_store_lacks_those_that_the_engine_has(attach):
    backend = attach(mha())
    assert all(store_all(backend))
    info = HiCacheStorageExtraInfo(prefix_keys=["only in the engine"])
    assert backend.batch_exists([*KEYS, "absent"], info) == 4


def test_what_it_cannot_store_is_refused_at_start_up(attach):
    with_side_state = mamba(extra_checkpoint_buffers=(torch.zeros(8, 4),))
    for complaint, pool, options in (
        ("side states", mha(), {"others": {"mamba": with_side_state}}),
        ("no memory of its own", LogicalHostPool(TOKENS, PAGE), {}),
        ("unified key scheme", mha(), {"unified_suffixes": ["a"]}),
        ("context parallelism", mla(), {"tp_size": 2, "dcp_size": 2, "logical_page_size": 32}),
        ('setting "revision"', mha(), {"flags": {"load_format": "remote_instance"}}),
        ("codec must be 'lossless'", mha(), {"settings": {"codec": "zstd"}}),
        ("no setting 'taget'", mha(), {"settings": {"taget": "x"}}),
    ):
        with pytest.raises(ValueError, match=complaint):
            attach(pool, **options)
