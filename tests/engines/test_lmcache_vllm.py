"""Real vLLM engines, through a real `lmcache server`, to a node with tokens and TLS."""

import numpy as np

from tests.blocks import eventually
from tests.engines.programs import LMCacheServer
from tests.engines.vllm_engine import SMOL, SMOL_OPTIONS, SMOL_TOKEN_BYTES, Engine

CHUNK_TOKENS = 256
PROMPT = np.random.default_rng(0).integers(100, 40_000, 2 * CHUNK_TOKENS + 40).tolist()
STORED_BYTES = 2 * CHUNK_TOKENS * SMOL_TOKEN_BYTES


def test_a_new_engine_loads_what_another_stored_and_outlives_the_node(secure_store, tmp_path):
    node = secure_store
    adapter = {
        "type": "native_plugin",
        "module_path": "kvstore_client.engines.lmcache",
        "class_name": "KVStorePlugin",
        "adapter_params": {
            "target": node.address,
            "revision": "main",
            "dtype": SMOL_OPTIONS["dtype"],
            "engine": "vllm-cpu",
            "lora": "none",
        },
    }

    def engine(name, hash_seed):
        # vLLM fails to start its worker in a process that has imported LMCache.
        env = {"PYTHONHASHSEED": hash_seed, "VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
        options = SMOL_OPTIONS | {"max_model_len": 1024, "kv_cache_memory_bytes": 128 << 20}
        return Engine(
            SMOL, tmp_path / name, env=env, kv_transfer_config=server.connector, **options
        )

    def await_stored(count):
        eventually(lambda: node.figure("stored_bytes") == count * STORED_BYTES, 30)

    with LMCacheServer(adapter, tmp_path / "lmcache", "--l1-size-gb 0.2") as server:
        server.wait()
        with engine("a", "1") as a:
            computed = a.generate(PROMPT).tokens  # with nothing in any cache
            await_stored(1)
        assert node.figure("read_bytes") == 0

        with engine("b", "2") as b:

            def bytes_read(**request):
                b.forget()
                server.empty_its_ram()
                with node.traffic() as traffic:
                    assert b.generate(PROMPT, **request).tokens == computed
                return traffic.read

            assert bytes_read() == STORED_BYTES

            assert bytes_read(cache_salt="alice") == 0
            await_stored(2)
            assert node.as_admin("clear", "--salt", "alice")["blocks"] == 2
            assert bytes_read() == STORED_BYTES
            assert node.as_admin("clear", "--model", SMOL)["blocks"] == 2

            node.kill()
            b.forget()
            server.empty_its_ram()
            assert b.generate(PROMPT).tokens == computed

            node.start()
            assert bytes_read() == 0
            await_stored(1)
            with node.refusing():
                assert bytes_read() == 0
            assert bytes_read() == STORED_BYTES

    assert "refused the token" in server.log.read_text()
    assert all(node.token not in program.log.read_text() for program in (a, b, server))
