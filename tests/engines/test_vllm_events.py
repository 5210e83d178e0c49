"""What the connector announces to routers, under vLLM's engine core. See vllm_stand_in.py."""

import contextlib
import threading
import time
import uuid

import msgspec
import pytest
import torch
import zmq
from vllm.config import KVEventsConfig
from vllm.distributed.kv_events import BlockRemoved, BlockStored, KVEventBatch
from vllm.lora.request import LoRARequest
from vllm.v1.request import Request

from kvstore_client.deadline import Deadline
from kvstore_client.engines.vllm import announced, events
from kvstore_client.node import queries
from kvstore_client.node.dialer import Dialer
from kvstore_client.node.remote import RemoteNode
from tests.blocks import eventually
from tests.engines.test_vllm_media import item
from tests.engines.vllm_models import new_prompt, save_adapter
from tests.engines.vllm_stand_in import BLOCK_TOKENS
from tests.engines.vllm_store import Store

pytestmark = pytest.mark.usefixtures("one_thread")

BLOCKS = 6
REST_S = 0.02


class Router:
    """Reads an engine's stream. It fails if the store's events would mislead a strict router."""

    def __init__(self, socket):
        self._socket = socket
        self._held = {}  # by hash: all tokens up to the block's end
        self.stored = []  # events, vLLM's own too

    def blocks(self, prompt):
        """How many of the prompt's blocks are announced."""
        while self._socket.poll(0):
            batch = msgspec.msgpack.decode(self._socket.recv_multipart()[2], type=KVEventBatch)
            for event in batch.events:
                self._apply(event)
        return sum(tokens == prompt[: len(tokens)] for tokens in self._held.values())

    def expect(self, prompt, blocks):
        eventually(lambda: self.blocks(prompt) == blocks, 5)

    def _apply(self, event):
        if isinstance(event, BlockStored):
            self.stored.append(event)
        if not isinstance(event, BlockStored | BlockRemoved):
            self._held.clear()
        elif event.medium != "STORAGE":
            pass
        elif isinstance(event, BlockRemoved):
            for name in event.block_hashes:
                del self._held[name]
        else:
            before = self._held[event.parent_block_hash] if event.parent_block_hash else []
            for count, name in enumerate(event.block_hashes, 1):
                assert name not in self._held
                self._held[name] = before + event.token_ids[: count * event.block_size]


@pytest.fixture
def start(stand_in, monkeypatch):
    """Starts an engine that publishes events, and a router that reads them."""
    monkeypatch.setattr(events, "_REST_S", REST_S)
    with contextlib.ExitStack() as stack:

        def start(target, *args, block_size=BLOCK_TOKENS, **options):
            endpoint = f"inproc://{uuid.uuid4()}"
            config = KVEventsConfig(enable_kv_cache_events=True, endpoint=endpoint)
            engine_options = {"kv_events_config": config, "block_size": block_size}
            engine = stand_in(target, *args, engine_options=engine_options, **options)
            socket = stack.enter_context(zmq.Context.instance().socket(zmq.SUB))
            socket.subscribe(b"")
            socket.connect(endpoint)
            return engine, Router(socket)

        yield start


@pytest.fixture
def elsewhere(tmp_path):
    """The kind of node that takes itself to be on another host."""
    (boot_id := tmp_path / "boot_id").write_text(str(uuid.uuid4()))
    mount = f'mount --bind {boot_id} /proc/sys/kernel/random/boot_id && exec "$@"'

    class Elsewhere(Store):
        command = ("unshare", "--map-root-user", "--mount", "sh", "-c", mount, "-", *Store.command)

    return Elsewhere


def serve(engine, prompt=None, **options):
    engine.generate(prompt := prompt or new_prompt(BLOCKS * BLOCK_TOKENS + 1), **options)
    engine.settle()
    return prompt


def keys_of(store):
    with contextlib.closing(RemoteNode(store.address, Dialer.of())) as node:
        return queries.scan(0).ask(node, Deadline(20)).keys


def some_rounds():
    time.sleep(10 * REST_S)


@pytest.mark.parametrize("int_hashes", ["1", "0"])
def test_the_events_say_what_vllms_own_do(start, store, tmp_path, monkeypatch, int_hashes):
    monkeypatch.setenv("VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES", int_hashes)
    monkeypatch.setattr(Request, "has_encoder_inputs", False)  # the stand-in has no encoder
    engine, router = start(store.address, settings={"trust_media_ids": True}, ranks=2, window=40)
    lora = LoRARequest("x", 1, str(save_adapter(tmp_path, 1)))
    image = item(values=torch.ones(3))
    for options in {}, {"cache_salt": "s"}, {"lora_request": lora}, {"mm_features": [image]}:
        router.stored.clear()
        router.expect(serve(engine, **options), BLOCKS)
        (ours,) = (event for event in router.stored if event.medium == "STORAGE")
        theirs = next(event for event in router.stored if event.group_idx == ours.group_idx)
        assert theirs.medium == "GPU" and ours.kv_cache_spec_kind == "full_attention"
        extra_keys = theirs.extra_keys if options else None
        changed = {"medium": "STORAGE", "locality": "LOCAL", "extra_keys": extra_keys}
        assert ours == msgspec.structs.replace(theirs, **changed)


def test_a_reply_and_a_branch_extend_what_is_announced(start, store):
    engine, router = start(store.address)
    answer = engine.generate(prompt := new_prompt(40), 30)
    engine.settle()
    router.expect(prompt + answer.tokens, 4)
    router.expect(serve(engine, prompt[:32] + new_prompt(49)), 5)


def test_a_block_counts_only_with_every_ranks_part(start, start_node):
    node = start_node(kind=Store)
    engine, router = start(node.address, ranks=2)
    router.expect(prompt := serve(engine), BLOCKS)
    keys = keys_of(node)
    with node.client() as client:
        in_order = keys[keys.lineage["depth"].argsort()]
        client.delete(in_order[[len(keys) // BLOCKS * 4 - 1]])  # the fourth block's last part
    router.expect(prompt, 3)
    engine.forget()
    assert engine.generate(prompt).computed_tokens == len(prompt) - 3 * BLOCK_TOKENS
    engine.settle()
    router.expect(prompt, BLOCKS)


@pytest.mark.parametrize("codec", [None, "lossless"])
def test_eviction_of_parts_that_another_width_stored_shows_without_an_audit(
    start, start_node, monkeypatch, codec
):
    monkeypatch.setattr(announced, "_AUDIT_KEYS", 0)
    node = start_node("--ram=4MiB", kind=Store)
    common = {"settings": {"always_load": True, "codec": codec}, "kv_heads": 2, "head_size": 64}
    other, _ = start(node.address, **common)
    wide = {"ranks": 2, "block_size": 64, **common}
    engine, router = start(node.address, **wide)
    prompts = []
    while node.figure("evicted_blocks") < node.figure("blocks") / 2 or not prompts:
        prompts.append(serve(engine, serve(other, new_prompt(4 * 64 + 1))))
    # Another engine says what can be loaded, as a reset would have this one announce all anew.
    checker, _ = start(node.address, "kv_consumer", **wide)
    loaded = [(len(prompt) - checker.generate(prompt).computed_tokens) // 64 for prompt in prompts]
    assert min(loaded) < max(loaded) == 4
    eventually(lambda: list(map(router.blocks, prompts)) == loaded, 5)


@pytest.mark.parametrize("flags", [[], ["--shards=2"]], ids=["one process", "shards"])
def test_an_idle_engine_follows_a_node_that_stops_and_returns(start, start_node, drives, flags):
    node = start_node(*drives(2), *flags, kind=Store)
    engine, router = start(node.address)
    router.expect(prompt := serve(engine), BLOCKS)
    node.stop()
    router.expect(prompt, 0)
    node.start()
    router.expect(prompt, BLOCKS)


def test_or_that_freezes(start, store):
    engine, router = start(store.address)
    router.expect(prompt := serve(engine), BLOCKS)
    with store.frozen():
        router.expect(prompt, 0)
    router.expect(prompt, BLOCKS)


def test_or_that_refuses_its_token(start, secure_store):
    engine, router = start(secure_store.address)
    router.expect(prompt := serve(engine), BLOCKS)
    with secure_store.refusing():
        router.expect(prompt, 0)
    router.expect(prompt, BLOCKS)


def test_a_model_that_is_switched_off_is_withdrawn_until_it_is_on(start, secure_store):
    engine, router = start(secure_store.address)
    router.expect(prompt := serve(engine), BLOCKS)
    for mode, blocks in ("off", 0), ("on", BLOCKS):
        secure_store.as_admin("mode", "stand-in", mode)
        router.expect(prompt, blocks)


def test_asking_is_no_use_and_does_not_put_off_expiry(start, start_node):
    node = start_node("--max-age=3s", kind=Store)
    engine, router = start(node.address)
    router.expect(prompt := serve(engine), BLOCKS)
    names = "models", "ram_hits", "misses", "read_bytes", "matched_blocks", "unmatched_blocks"
    before = [*map(node.figure, names)]
    some_rounds()
    assert [*map(node.figure, names)] == before
    router.expect(prompt, 0)


def test_blocks_are_announced_again_after_vllm_wipes_the_routers(start, store):
    engine, router = start(store.address)
    router.expect(prompt := serve(engine), BLOCKS)
    for _ in range(10):
        assert engine.core.reset_prefix_cache()
        router.expect(serve(engine), BLOCKS)  # vLLM publishes the wipe with its next step
        router.expect(prompt, BLOCKS)


def test_new_weights_withdraw_the_blocks_of_the_old(start, store):
    engine, router = start(store.address)
    router.expect(old := serve(engine), BLOCKS)
    engine.core.collective_rpc("reload_weights", args=(1,))
    router.expect(serve(engine), BLOCKS)
    assert router.blocks(old) == 0


def test_a_request_that_opts_out_is_not_announced(start, store):
    prompt = serve(start(store.address)[0])
    engine, router = start(store.address, "kv_consumer")
    serve(engine, prompt, kv_transfer_params={"kvstore_save": False})
    some_rounds()
    assert router.blocks(prompt) == 0
    router.expect(serve(engine, prompt), BLOCKS)


def test_there_is_no_thread_without_events_or_without_loads(start, stand_in, store):
    def threads():
        return sum(thread.name == "kvstore-events" for thread in threading.enumerate())

    stand_in(store.address)
    start(store.address, "kv_producer")
    assert threads() == 0
    engine, _ = start(store.address)
    assert threads() == 1
    engine.close()
    assert threads() == 0


@pytest.mark.parametrize("codec", [None, "lossless"])
def test_a_remote_store_is_announced_only_as_far_as_a_near_cache_has_it(
    start, start_node, elsewhere, codec
):
    far, near = start_node(kind=elsewhere), start_node(kind=Store)
    engine, router = start(far.address, settings={"codec": codec})
    prompt = serve(engine)
    some_rounds()
    assert far.figure("blocks") and router.blocks(prompt) == 0

    engine, router = start(far.address, settings={"near": near.address, "codec": codec})
    computed = serve(engine)
    router.expect(serve(engine, prompt), BLOCKS)
    assert router.blocks(computed) == 0
    with far.client() as client:  # as another host would, which cannot reach the near cache
        client.delete(keys_of(far))
    router.expect(prompt, 0)
    assert near.figure("blocks")


def test_of_a_cluster_only_this_hosts_member_counts(start, start_node, elsewhere):
    here, far = start_node(kind=Store), start_node(kind=elsewhere)
    engine, router = start(f"{here.address},{far.address}")
    prompts = {}
    while len(set(prompts.values())) < 2:
        before = here.figure("blocks")
        prompt = serve(engine, new_prompt(BLOCK_TOKENS + 1))
        prompts[tuple(prompt)] = int(here.figure("blocks") > before)
    some_rounds()
    for prompt, blocks in prompts.items():
        router.expect(list(prompt), blocks)
