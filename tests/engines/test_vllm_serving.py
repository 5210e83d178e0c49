"""A real model: one engine answers from another's prefill, whatever happens to the node.

The node has tokens and TLS, and the engines have only the environment to go by.
"""

import json
import re
import socket

import numpy as np
import pytest
from transformers import AutoTokenizer

from kvstore.protocol import split_address
from tests.blocks import eventually
from tests.engines.vllm_engine import (
    BLOCK_TOKENS,
    SMOL,
    SMOL_OPTIONS,
    SMOL_TOKEN_BYTES,
    connector,
)
from tests.engines.vllm_servers import DocumentedServer
from tests.engines.vllm_store import SecureStore, Store

BLOCK = BLOCK_TOKENS * SMOL_TOKEN_BYTES
TIMEOUT_S = 4
NEW_TOKENS = 16


def register(length, first=0):
    """A prompt that ends in a question about its first line."""
    encode = AutoTokenizer.from_pretrained(SMOL).encode
    lines = "".join(
        f"Locker {n} holds {n * 7919 % 997} coins.\n" for n in range(first, first + 400)
    )
    question = encode(f"\nAs the first line says, locker {first} holds")
    return encode(lines)[: length - len(question)] + question


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Its drive is slow, so that a load from flash is long enough to interrupt."""
    folder = tmp_path_factory.mktemp("drive")
    flags = "--ram=512MiB", f"--drive={folder}:1GiB", "--drive-limit=50MB/s"
    with SecureStore(tmp_path_factory.mktemp("secrets"), *flags) as node:
        node.data_file = folder / "kvstore.data"
        yield node


@pytest.fixture(scope="module")
def engines(start_shared_engine, store):
    """One that started while the store was down, and one that has no store."""
    store.stop()
    with socket.socket() as placeholder:  # refuses connections, and keeps others off the port
        placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        placeholder.bind(split_address(store.address))
        engine = start_shared_engine(
            SMOL,
            env={"PYTHONHASHSEED": "1"},
            kv_transfer_config=connector(store.address, timeout=TIMEOUT_S, always_load=True),
            **SMOL_OPTIONS,
        )
        plain = start_shared_engine(SMOL, **SMOL_OPTIONS)
        prompt = register(200, 500)
        assert engine.generate(prompt).tokens == plain.generate(prompt).tokens
    store.start()
    return engine, plain


class TestTheDocumentedServer:
    @pytest.fixture(scope="class")
    def server(self, engines, store, tmp_path_factory):
        with DocumentedServer(store.address, tmp_path_factory.mktemp("server")) as server:
            yield server.wait("health")

    @pytest.fixture
    def blocks_moved(self, server, engines, store, request):
        """Serves this test's prompt of two blocks. Gives how many were read, and stored."""
        prompt = register(300, sum(request.node.name.encode()))
        expected = engines[1].generate(prompt, 4).tokens

        def serve(**options):
            served = store.serve(server, prompt, 4, **options)
            assert served.tokens == expected
            return served.read / BLOCK, served.stored / BLOCK

        return serve

    def test_it_answers_from_another_engines_prefill(self, server, engines, store):
        first, plain = engines
        prompt = register(2000, 1000)
        expected = plain.generate(prompt, NEW_TOKENS).tokens
        computed = store.serve(first, prompt, NEW_TOKENS)
        assert (computed.tokens, computed.read, computed.stored) == (expected, 0, 15 * BLOCK)

        names = {
            "vllm:kvstore_loaded_bytes_total": {},
            "kvstore_client_bytes_total": {"method": "get", "model": SMOL},
            "vllm:kvstore_hit_tokens_total": {},
            "vllm:external_prefix_cache_hits_total": {},
            "kvstore_client_call_seconds_count": {"method": "match", "model": SMOL},
        }
        before = [server.metric(name, **labels) for name, labels in names.items()]
        loaded = store.serve(server, prompt, NEW_TOKENS)
        assert (loaded.tokens, loaded.read, loaded.stored) == (expected, 15 * BLOCK, 0)
        after = [server.metric(name, **labels) for name, labels in names.items()]
        assert np.subtract(after, before).tolist() == [15 * BLOCK, 15 * BLOCK, 1920, 1920, 1]
        assert server.metric("vllm:kvstore_load_seconds_total") > 0
        assert server.metric("vllm:kvstore_lookup_seconds_total") > 0

    def test_a_warmed_system_prompt_serves_chats_after_a_crash(self, server, store, tmp_path):
        manual = "".join(f"Locker {n} opens with code {n * 31 % 97}.\n" for n in range(24))
        (file := tmp_path / "manual.txt").write_text(manual)
        messages = [{"role": "system", "content": manual}, {"role": "user", "content": "Locker 3?"}]
        chat = {"messages": messages, "max_tokens": 2, "temperature": 0}

        def ask(**parameters):
            body = chat | {"kv_transfer_params": parameters}
            return json.loads(server.call("v1/chat/completions", body))

        # The engine's own cache now has the text, and the store has not.
        expected = ask(kvstore_save=False, kvstore_keep={"name": "mine", "seconds": 60})
        assert "allow_keep" in expected["kv_transfer_params"]["kvstore_keep"]["error"]
        report = store.as_admin("warm", str(file), "--endpoint", server.url, "--for=1h")
        assert (report["model"], report["tokens"], report["bytes"]) == (SMOL, 256, 2 * BLOCK)
        store.restart()
        (listed,) = store.as_admin("warm", "--list")["keeps"]
        assert (listed["name"], listed["kept_blocks"]) == ("manual.txt", 2)
        server.forget()
        with store.traffic() as traffic:
            assert ask()["choices"][0]["message"] == expected["choices"][0]["message"]
        assert traffic.read == 2 * BLOCK
        assert store.as_admin("warm", "--release=manual.txt")["released"]

    def test_a_request_can_opt_out_of_being_stored(self, blocks_moved):
        assert blocks_moved(kv_transfer_params={"kvstore_save": False}) == (0, 0)

    def test_so_can_a_beam_search(self, server, store):
        search = {"prompt": register(300, 700), "max_tokens": 2, "n": 2, "use_beam_search": True}
        with store.traffic() as traffic:
            server.call("v1/completions", search | {"kv_transfer_params": {"kvstore_save": False}})
            server.forget()
        assert traffic.stored == 0

    def test_a_pause_does_not_end_sharing(self, blocks_moved, server):
        assert blocks_moved() == (0, 2)
        server.call("pause", {})
        server.call("resume", {})
        assert blocks_moved() == (2, 0)

    def test_a_mode_takes_effect_at_once(self, blocks_moved, store):
        assert blocks_moved() == (0, 2)
        try:
            store.as_admin("mode", SMOL, "off")
            assert blocks_moved() == blocks_moved(cache_salt="new") == (0, 0)
            store.as_admin("mode", SMOL, "read-only")
            assert (blocks_moved(), blocks_moved(cache_salt="new")) == ((2, 0), (0, 0))
        finally:
            store.as_admin("mode", SMOL, "on")
        assert (blocks_moved(), blocks_moved(cache_salt="new")) == ((2, 0), (0, 2))

    def test_a_salt_or_the_model_can_be_cleared(self, blocks_moved, store):
        assert blocks_moved(cache_salt="alice") == blocks_moved(cache_salt="bob") == (0, 2)
        assert store.as_admin("clear", "--salt", "alice")["blocks"] == 2
        assert blocks_moved(cache_salt="alice") == (0, 2)
        assert blocks_moved(cache_salt="bob") == (2, 0)
        store.as_admin("clear", "--model", SMOL)
        assert store.figure("blocks") == 0

    def test_a_refused_token_gives_logged_misses(self, blocks_moved, server, store):
        assert blocks_moved() == (0, 2)
        with store.refusing():
            assert blocks_moved() == (0, 0)
        assert blocks_moved() == (2, 0)
        assert server.metric("kvstore_client_problems_total", kind="denied") > 0
        log = server.log.read_text()
        assert "refused the token" in log
        assert store.token not in log


@pytest.fixture
def on_flash(engines, store, request):
    """A prompt whose 10 blocks are on the drive and not in RAM, and the tokens that follow it."""
    engine, plain = engines
    prompt = register(1300, sum(request.node.name.encode()))
    assert store.serve(engine, prompt).stored == 10 * BLOCK
    with store.client() as client:
        assert client.flush()
    store.stop()
    return prompt, plain.generate(prompt, NEW_TOKENS).tokens


def assert_hits_resume(store, engine, prompt, expected):
    store.serve(engine, prompt)
    served = store.serve(engine, prompt, NEW_TOKENS)
    assert (served.tokens, served.read) == (expected, 10 * BLOCK)


@pytest.mark.parametrize(
    ("fault", "recovery"),
    [(Store.kill, Store.start), (Store.freeze, Store.thaw), (Store.restart, lambda _: None)],
    ids=["killed", "frozen", "restarted"],
)
def test_the_node_fails_in_the_middle_of_a_load(fault, recovery, on_flash, engines, store):
    engine, _ = engines
    prompt, expected = on_flash
    store.start()
    before = engine.metrics()
    request = engine.submit(prompt, NEW_TOKENS)
    engine.look_up()
    engine.step()
    with store.client() as client:
        eventually(lambda: client.stats()[store.address]["drives"][0]["read_bytes"] >= 2 * BLOCK)
    fault(store)
    try:
        assert engine.answer(request).tokens == expected
    finally:
        recovery(store)
    failed = engine.metrics()["vllm:kvstore_failed_loads"] - before["vllm:kvstore_failed_loads"]
    assert failed == 1
    assert_hits_resume(store, engine, prompt, expected)
    for level, words in ("WARNING", ""), ("INFO", "the node is back"):
        line = rf"\) {level} [-\d :]+\[\S+\] kvstore {store.address}: {words}"
        assert re.search(line, engine.log.read_text())


def test_a_corrupted_block_is_computed_and_stored_again(on_flash, engines, store):
    engine, _ = engines
    prompt, expected = on_flash
    with store.data_file.open("r+b") as drive:  # NaNs, in every block that there is
        for offset in range(1 << 20, store.data_file.stat().st_size, 1 << 20):
            drive.seek(offset)
            drive.write(b"\xff" * 4096)
    store.start()
    served = store.serve(engine, prompt, NEW_TOKENS)
    assert served.tokens == expected
    assert store.figure("corrupt_blocks") > 0
    assert served.stored == store.figure("corrupt_blocks") * BLOCK
    assert_hits_resume(store, engine, prompt, expected)


def test_requests_stop_waiting_for_a_frozen_node(engines, store):
    engine, _ = engines
    with store.frozen():
        engine.generate(register(130, 3000), 1)
        before = engine.metrics()["vllm:kvstore_lookup_seconds"]
        for first in range(3001, 3005):
            engine.submit(register(130, first), 1)
        engine.generate(register(130, 3005), 1)
        waited = engine.metrics()["vllm:kvstore_lookup_seconds"] - before
    assert waited < TIMEOUT_S
