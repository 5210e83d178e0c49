import re
import socket
from pathlib import Path

import numpy as np
import pytest

from kvstore import AccessError, Namespace
from kvstore.latency import BOUNDS_S, Latency
from tests.blocks import KIB, MIB, chain, contents, eventually, figures, holds
from tests.nodes import ForkedNode
from tests.scraping import MetricsPort
from tests.server.transport.test_lanes import lane_socket

ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def port():
    return MetricsPort()


@pytest.fixture(scope="module")
def node(port, tmp_path_factory):
    drive = f"--drive={tmp_path_factory.mktemp('drive')}:64MiB"
    with ForkedNode(
        "--ram=8MiB", "--headroom=1", "--drive-write-budget=1GiB", drive, port.flag
    ) as n:
        yield n


def test_it_says_which_tier_serves_and_agrees_with_stats(node, port, connect):
    client, keys, blocks = connect(node), chain(65, "tiers"), contents(65, 256 * KIB)
    assert client.put(keys[:64], blocks[:64]).all() and client.flush()
    assert holds(client, keys, blocks).sum() == client.match(keys) == 64

    page, stats = port.scrape(), figures(client)
    assert page("hits_total", tier="flash") == stats["flash_hits"] >= 32
    assert page("hits_total", tier="ram") == stats["ram_hits"]
    for name in "misses", "read_bytes", "stored_bytes", "matched_blocks", "unmatched_blocks":
        assert page(f"{name}_total") == page(f"model_{name}_total") == stats[name] > 0
    assert page("model_held_bytes", model="test") == 16 * MIB
    assert page("size_bytes", tier="ram") == 8 * MIB
    assert page("drive_state", state="ok") == page("drive_state") == 1
    assert 16 * MIB <= page("drive_written_today_bytes") < page("drive_write_budget_bytes")
    assert page("state", state="serving") == page("admission_state", state="off") == 1


def test_calls_and_connections_count_for_their_lane(node, port, connect, lane):
    def calls(name="count", **labels):
        return port.scrape()(f"call_seconds_{name}", lane=lane, method="Pin", **labels)

    client = connect(node, lane=lane)
    for _ in range(5):
        client.pin(chain(1), 0)
    eventually(lambda: calls() == 5)
    assert calls("bucket", le="10.0") == calls("bucket", le="+Inf") == 5
    assert 0 < calls("sum") < 50
    assert port.scrape()("connections", lane=lane) > 0
    client.close()
    eventually(lambda: port.scrape()("connections") == 0)


def test_a_client_that_is_turned_away_is_counted_from_zero(node, port):
    assert port.scrape()("turned_away_total", lane="tcp", reason="malformed") == 0
    with lane_socket(node) as sock:
        sock.sendall(b"GET / HTTP/1.0\r\n\r\n")
        sock.recv(1024)
    assert port.scrape()("turned_away_total", lane="tcp", reason="malformed") == 1


def test_a_models_name_stays_text(node, port, connect):
    name = 'a"} 1\nkvstore_forged{b="\\é'
    assert connect(node).put(Namespace(name, "uint8", 1).keys([1]), [b"block"]).all()
    page = eventually(lambda: (page := port.scrape())("model_state", model=name) and page)
    assert page("model_stored_bytes_total", model=name) == 5
    assert page("forged") is None


def test_rubbish_on_the_port_harms_no_scrape(node, port):
    host, number = port.address.split(":")
    with socket.create_connection((host, number)) as silent:
        with socket.create_connection((host, number)) as rubbish:
            rubbish.sendall(b"\x16\x03\x01\xff\r\n\r\n")
            assert b" 400 " in rubbish.recv(1024)
        silent.sendall(b"GET /met")
        assert port.get("/other")[0] == 404
        assert port.scrape()("build_info") == 1


def test_every_metric_is_documented(node, port, connect):
    assert connect(node).put(chain(1), [b"block"]).all()
    documented = set(re.findall(r"`(\w+)`", (ROOT / "docs/monitoring.md").read_text()))
    documented |= {f"model_{name}" for name in documented}
    names = {
        family.name.removeprefix("kvstore_") + "_total" * (family.type == "counter")
        for family in port.scrape().families
        if family.name.startswith("kvstore_")
    }
    assert len(names) > 30 and names - documented == set()


def test_a_bucket_includes_its_bound():
    singly, at_once, times_s = Latency(), Latency(), [0, BOUNDS_S[0], BOUNDS_S[0] * 1.01, 1e9]
    for seconds in times_s:
        singly.add(seconds)
    at_once.add_many(np.array(times_s))
    assert singly.total_s == at_once.total_s
    assert singly.counts == at_once.counts == [2, 1, *[0] * (len(BOUNDS_S) - 2), 1]


def test_tenants_count_apart_and_no_secret_shows(start_node, connect, secrets):
    node = start_node(*secrets.tenants, (port := MetricsPort()).flag)
    keys = Namespace("model", "uint8", 1, salt="a customer").keys(range(2))
    assert connect(node, token=secrets.a).put(keys, [b"one", b"two"]).all()
    assert connect(node, token=secrets.b).match(keys) == 0
    with pytest.raises(AccessError):
        connect(node, token=(wrong := "wrong" * 10)).match(keys)

    page = port.scrape()
    assert [page("blocks", tenant=name) for name in "ab"] == [2, 0]
    assert [page("unmatched_blocks_total", tenant=name) for name in "ab"] == [0, 2]
    assert page("turned_away_total", reason="token") >= 1
    text = port.get("/metrics")[1]
    assert not any(s in text for s in (secrets.a, secrets.b, secrets.admin, wrong, "customer"))
