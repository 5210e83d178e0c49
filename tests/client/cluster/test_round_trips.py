"""The requests that each call costs."""

import threading
from collections import Counter

import numpy as np
import pytest

from kvstore_client import Client
from kvstore_client.node.lanes.framed import FramedConnection
from tests.blocks import KIB, chain, contents, eventually
from tests.client.cluster.nodes import holders, scattered, up


@pytest.fixture
def replies(monkeypatch):
    """Counts them by method, leaving out those that keep track of the nodes."""
    counts, receive, lock = Counter(), FramedConnection.receive_frame, threading.Lock()

    def counting(connection, method, deadline):
        if method.name not in ("Hello", "Attach", "Sync"):
            with lock:
                counts[method.name] += 1
        return receive(connection, method, deadline)

    monkeypatch.setattr(FramedConnection, "receive_frame", counting)
    return counts


@pytest.mark.parametrize("scheme", ["", "dns://"])
def test_one_node_is_asked_nothing_but_the_call_itself(four, replies, scheme):
    keys, blocks = chain(4, f"one {scheme}"), contents(4, 64 * KIB)
    with Client(scheme + four[0].address) as client:
        eventually(lambda: up(client))
        for call, expected in [
            (lambda: client.put(keys, blocks), ["Offer", "Put"]),
            (lambda: client.put(keys, blocks), ["Offer"]),
            (lambda: client.put(chain(1, f"small {scheme}"), [b"x"]), ["Put"]),
            (lambda: client.match(keys), ["Match"]),
            (lambda: client.match(keys, held=np.zeros(4, bool)), ["Locate"]),
            (lambda: client.contains(keys), ["Contains"]),
            (lambda: client.estimate(keys), ["Estimate"]),
            (lambda: client.get_into(keys, blocks), ["Get"]),
            (lambda: client.prefetch(keys), ["Prefetch"]),
            (lambda: client.pin(keys, 1), ["Pin"]),
            (lambda: client.delete(keys), ["Delete"]),
            (client.flush, ["Flush"]),
        ]:
            replies.clear()
            assert np.all(call())
            assert replies == Counter(expected)


@pytest.mark.parametrize("size", [8, 16 * KIB])
def test_a_put_asks_each_node_once_and_sends_only_what_is_missing(four, join, replies, size):
    client, keys, blocks = join(four), scattered(80, f"once {size}"), contents(80, size)
    sent = np.zeros(80, bool)
    for count, already in (40, 0), (80, 40), (80, 80):
        replies.clear()
        assert client.put(keys[:count], blocks[:count], sent=sent[:count]).all()
        assert replies == Counter(Locate=4, Put=4 if already < count else 0)
        assert sent[:count].tolist() == [False] * already + [True] * (count - already)
    assert (holders(four, keys).sum(axis=0) == 1).all()


def test_a_match_asks_each_node_once_while_all_have_headroom(four, join, replies):
    client, keys, held = join(four), scattered(80, "match"), np.zeros(80, bool)
    assert client.put(keys[:40] + keys[50:], contents(70, 8)).all()
    replies.clear()
    assert client.match(keys, held=held) == 40 and replies == Counter(Locate=4)
    assert held.tolist() == [True] * 40 + [False] * 10 + [True] * 30


def test_a_flush_after_a_delete_asks_each_node_once(four, join, replies):
    client, keys = join(four), chain(1, "flushed")
    assert client.put(keys, [b"x"]).all() and client.delete(keys).all() and client.flush()
    replies.clear()
    assert not client.delete(keys).any() and client.flush()
    assert replies == Counter(Delete=4, Flush=4)


def test_sent_must_fit_the_keys(four, join):
    with pytest.raises(ValueError, match="one entry for each of the 2 keys"):
        join(four).put(chain(2), [b"a", b"b"], sent=np.zeros(3, bool))
