import json
import re

from kvstore import Namespace, caches
from kvstore_client.engines import common
from tests.blocks import KIB, contents, eventually
from tests.client.test_caches import descriptions, engine, scattered, wait_until_described


def test_it_shows_each_cache_of_a_cluster_and_how_it_differs(invoke, start_node, connect):
    target = f"{start_node().address},{start_node().address}"
    client, alike = connect(target), {"engine": "vllm 1", "rope": "yarn"}
    engines = [
        engine(client, 16, **alike),
        engine(client, 32, **alike, quantization="[red]fp8"),
        engine(client, 64, engine="sglang 1", pool="mha"),
        engine(client, 16, "alone", **alike),
    ]
    wait_until_described(client, 4)
    for (twin, space), count in zip(engines, (30, 20, 10, 1), strict=True):
        assert twin.put(scattered(space, count), contents(count, KIB)).all()
    client.put(scattered(Namespace("model", "uint8", 1), 2), contents(2, KIB))
    client.put(scattered(Namespace("plain", "uint8", 1), 2), contents(2, KIB))
    client.get(scattered(engines[0][1], 7))

    for flags in [], ["--full"]:
        text = invoke("status", "--target", target, *flags).stdout
        assert max(map(len, text.splitlines())) <= 80
        shown = re.sub("[0-9a-f]{12}", "ID", text[text.index("\nalone\n") :]).strip()
        assert [" ".join(line.split()) for line in shown.splitlines()][:15] == [
            "alone",
            "cache state held hits differs in",
            "ID in use 1.0 KiB 0",
            "",
            "model has 3 caches, which share no blocks",
            "cache state held hits differs in",
            "ID in use 30.0 KiB 7 block_size: 16",
            "engine: vllm 1",
            "quantization: -",
            "ID in use 20.0 KiB 0 block_size: 32",
            "engine: vllm 1",
            "quantization: [red]fp8",
            "ID in use 10.0 KiB 0 engine: sglang 1",
            "undescribed 2.0 KiB 0",
            "",
        ]
        assert "plain" not in shown

    for node in json.loads(invoke("status", "--target", target, "--json").stdout).values():
        assert {
            (each["model"], each["fields"]["block_size"]): each["differs_in"]
            for each in descriptions(node)
        } == {
            ("model", "16"): ["block_size", "engine", "quantization"],
            ("model", "32"): ["block_size", "engine", "quantization"],
            ("model", "64"): ["engine"],
            ("alone", "16"): [],
        }


def test_tenants_are_not_compared(invoke, start_node, connect, secrets, monkeypatch):
    node = start_node(*secrets.tenants)
    engines = [engine(connect(node, token=t), n) for t, n in ((secrets.a, 16), (secrets.b, 32))]
    for twin, _ in engines:
        wait_until_described(twin, 1)
    monkeypatch.setenv("KVSTORE_TOKEN", secrets.admin)
    text = invoke("status", "--target", node.address).stdout
    assert "\na: model\n" in text and "\nb: model\n" in text and "block_size" not in text


def test_it_points_out_the_same_weights_under_two_names(invoke, start_node, connect):
    client = connect(node := start_node())
    named = {"org/model": "f" * 64, "/copy\x1b": "f" * 64, "first": "v1", "second": "v1"}
    twins = [client.forgiving() for _ in named]
    for twin, (model, weights) in zip(twins, named.items(), strict=True):
        common.describe_cache(twin, Namespace(model, "uint8", 1, revision=weights), {})
    wait_until_described(client, 4)
    text = " ".join(invoke("status", "--target", node.address).stdout.split())
    assert re.findall("names differ: (.*)", text) == [r"/copy\x1b, org/model"]


def test_two_caches_with_one_tag_are_counted_together(invoke, start_node, connect, monkeypatch):
    client, ids = connect(node := start_node()), ["0" * 12, f"{caches.MAX_CACHE_TAG:012x}"]
    monkeypatch.setattr(common, "_short_hash", lambda _: ids.pop())
    engines = engine(client), engine(client)
    for (twin, space), name in zip(engines, "ab", strict=True):
        assert twin.put(space.named([name]), contents(1, KIB)).all()
    eventually(lambda: len(descriptions(client.stats()[node.address])) == 2)
    text = invoke("status", "--target", node.address).stdout
    assert re.search(
        r"2.0 KiB +0 +settings that it does not list\s+\w+ +in use +above +above", text
    )
