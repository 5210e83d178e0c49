"""Modes, clears and counters by model, as a client of a real node sees them."""

import numpy as np
import pytest

from kvstore import Namespace, protocol
from kvstore.names import tag
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.node import writes
from kvstore_client.node.dialer import Dialer
from kvstore_client.routing.broadcast import broadcast
from tests.blocks import KIB, contents, figures, holds
from tests.nodes import ForkedNode


@pytest.fixture(scope="module")
def node():
    with ForkedNode("--ram=16MiB") as node:
        yield node


@pytest.fixture
def space(request):
    return Namespace(request.node.name, "uint8", 1)


def tell(node, method, request):
    assert broadcast(node.address, {"": Dialer()}, method, request, 20).replies


def set_mode(node, space, mode):
    tell(node, protocol.SET_MODE, pb.SetModeRequest(model=space.model, mode=mode))


def test_off_makes_every_call_a_miss(node, connect, lane, space):
    client, keys, blocks = connect(node, lane=lane), space.keys(range(6)), contents(6, KIB)
    assert client.put(held := keys[:4], blocks[:4]).all() and client.pin(held, 60).all()
    set_mode(node, space, "off")
    assert client.match(keys) == 0 and client.get(keys[:1]) + client.get(keys) == [None] * 7
    assert not holds(client, keys, blocks).any() and not holds(client, keys[:1], blocks[:1]).any()
    with client.view(keys) as views:
        assert views == [None] * 6
    for mask in client.contains(keys), client.prefetch(keys), client.pin(keys, 60):
        assert not mask.any()
    assert not client.put(keys, blocks).any() and not client.delete(keys[3:4]).any()
    client.pin(held, 0)
    assert figures(client)["pinned_bytes"] == 0 and figures(client)["client"] == {"mode": 6}

    set_mode(node, space, "on")
    assert holds(client, keys, blocks).tolist() == [1, 1, 1, 0, 0, 0]
    assert client.put(keys, blocks).all()


def test_read_only_serves_what_it_has_and_leaves_other_models_alone(node, connect, lane, space):
    client, keys, blocks = connect(node, lane=lane), space.keys(range(4)), contents(6, KIB)
    other = Namespace("other", "uint8", 1, salt=lane).keys(range(4))
    client.put(keys[:2], blocks[:2])
    set_mode(node, space, "read-only")
    assert client.put(keys + other[:2], blocks).tolist() == [1, 1, 0, 0, 1, 1]
    assert client.put(other[2:] + keys[2:], blocks[:4]).tolist() == [1, 1, 0, 0]
    assert holds(client, keys + other[:2], blocks).tolist() == [1, 1, 0, 0, 1, 1]


def test_a_clear_between_an_offer_and_its_put_is_not_undone(node, connect, space, monkeypatch):
    def offer_then_clear(*arguments):
        answer = offer(*arguments)
        tell(node, protocol.CLEAR, pb.ClearRequest(models=[tag(space.model)], timeout_ms=9000))
        return answer

    client, keys, offer = connect(node), space.keys(range(4)), writes._Write.offer
    with monkeypatch.context() as patch:
        patch.setattr(writes._Write, "offer", offer_then_clear)
        assert not client.put(keys, contents(4, 64 * KIB)).any() and not client.contains(keys).any()
    assert client.put(keys, contents(4, 64 * KIB)).all()


def test_each_model_has_its_own_counters(node, connect, lane, space):
    client, keys, blocks = connect(node, lane=lane), space.keys(range(5)), contents(5, KIB)
    client.put(keys[:3], blocks[:3])
    client.match(keys)
    client.get_into(keys, np.zeros_like(blocks))
    client.get(keys[:1])
    client.get(keys[4:])
    models = figures(client)["models"]
    assert {
        "name": space.model,
        "mode": "on",
        "ram_hits": 4,
        "flash_hits": 0,
        "misses": 3,
        "read_bytes": 4 * KIB,
        "stored_blocks": 3,
        "stored_bytes": 3 * KIB,
        "matched_blocks": 3,
        "unmatched_blocks": 2,
        "held_bytes": 3 * KIB,
    } in models
    assert figures(client)["misses"] == sum(model["misses"] for model in models)
