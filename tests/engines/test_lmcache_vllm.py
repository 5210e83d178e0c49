"""Real vLLM engines, through a real `lmcache server`, to a node with tokens and TLS."""

import re
import shutil
from functools import partial

from PIL import Image

from tests.blocks import eventually
from tests.engines import vllm_models as models
from tests.engines.programs import LMCacheServer
from tests.engines.vllm_engine import Engine, transfer
from tests.engines.vllm_models import assert_same_logits, differ, new_prompt

CHUNK_TOKENS = 256
CHUNK = 2 * models.LLAMA_BLOCK_BYTES
OUR_CONNECTOR = {
    "kv_connector": "KVStoreLMCacheConnector",
    "kv_connector_module_path": "kvstore_client.engines.vllm.lmcache",
}


def test_engines_share_only_what_they_would_compute_and_outlive_the_node(secure_store, tmp_path):
    node, model = secure_store, models.save_vision_model(tmp_path / "vision")
    copy = shutil.copytree(model, tmp_path / "copy")
    (copy / "README.md").write_text("One more file.")
    prompt = new_prompt(2 * CHUNK_TOKENS + 40)
    with_image = [*new_prompt(300), models.IMAGE, *new_prompt(100)]
    adapter = {
        "type": "native_plugin",
        "module_path": "kvstore_client.engines.lmcache",
        "class_name": "KVStorePlugin",
        "adapter_params": {"target": node.address},
    }

    def lora(seed, **options):
        path = models.save_adapter(tmp_path / "lora", seed, "model.text_model")
        return {"lora_name": "x", "lora_int_id": 1, "lora_path": str(path), **options}

    def image(colour):
        picture = Image.new("RGB", (48, 48), colour)
        return {"multi_modal_data": {"image": picture}, "multi_modal_uuids": {"image": "mine"}}

    def start(name, hash_seed, folder):
        # vLLM fails to start its worker in a process that has imported LMCache.
        env = {"PYTHONHASHSEED": hash_seed, "VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
        options = models.OPTIONS | {"skip_tokenizer_init": False, "enable_lora": True}
        options["served_model_name"] = "served"
        transfers = server.connector | OUR_CONNECTOR
        return Engine(folder, tmp_path / name, env=env, kv_transfer_config=transfers, **options)

    def serve(engine, tokens=prompt, *, reads, stores, **request):
        """One request, with nothing in the engine's cache or in LMCache's. Counts are of chunks."""
        engine.forget()
        server.empty_its_ram()
        stored = node.figure("stored_bytes") + stores * CHUNK
        with node.traffic() as traffic:
            answer = engine.generate(tokens, logits=True, **request)
        assert traffic.read == reads * CHUNK
        eventually(lambda: node.figure("stored_bytes") == stored, 30)
        return answer

    with LMCacheServer(adapter, tmp_path / "lmcache", "--l1-size-gb 0.2") as server:
        server.wait()
        with start("a", "1", model) as a, start("b", "2", copy) as b:
            computes = partial(serve, reads=0, stores=2)
            loads = partial(serve, reads=2, stores=0)
            goes_without = partial(serve, reads=0, stores=0)
            computed = computes(a)
            assert_same_logits(loads(b), computed)
            (cache,) = node.figure("caches")
            assert (cache["held_bytes"], cache["hits"]) == (2 * CHUNK, 2)
            (described,) = cache["descriptions"]
            assert server.log.read_text().count(f"kvstore: cache {described['id']} of") == 1
            logged = f"kvstore: vllm settings {described['fields']['vllm settings']}: {{"
            assert [engine.log.read_text().count(logged) for engine in (a, b)] == [1, 1]

            goes_without(a, new_prompt(len(prompt)), params=transfer(kvstore_save=False))
            computes(b, cache_salt="alice@example.com")
            assert node.as_admin("clear", "--salt", "alice@example.com")["blocks"] == 2

            tuned = computes(a, lora=lora(1))
            assert differ(tuned, computed)
            assert_same_logits(loads(b, lora=lora(1)), tuned)
            assert differ(goes_without(b, lora=lora(2, load_inplace=True)), tuned)

            red = computes(a, with_image, **image("red"))
            assert differ(serve(b, with_image, reads=1, stores=1, **image("blue")), red)

            trained = models.save_vision_model(tmp_path / "trained", seed=1)
            a.call("collective_rpc", "reload_weights", kwargs={"weights_path": str(trained)})
            assert differ(computes(a), computed)
            computes(a)  # after a reset of its cache, which may follow a write that was not seen
            assert_same_logits(loads(b), computed)
            assert node.as_admin("clear", "--model", "served")["blocks"] == 11

            node.kill()
            b.forget()
            server.empty_its_ram()
            assert b.generate(prompt).tokens == computed.tokens

            node.start()
            computes(b)
            with node.refusing():
                goes_without(b)
            assert_same_logits(loads(b), computed)

    log = server.log.read_text()
    assert re.search("LMCache WARNING:.*kvstore .*refused the token", log)
    assert re.search("LMCache INFO:.*kvstore .*the node is back", log)
    assert all(node.token not in program.log.read_text() for program in (a, b, server))
