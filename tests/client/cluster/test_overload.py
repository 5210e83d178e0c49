"""Under overload, known conversations grow, though one client matches and another puts."""

import contextlib
import select

import pytest

from kvstore import Namespace
from kvstore_client import Client
from kvstore_client.engines import lmcache
from tests.blocks import close_gate, contents
from tests.client.cluster.nodes import sees, start_nodes, target

pytestmark = pytest.mark.long

SPACE = Namespace("chat", "uint8", 1)
USERS = range(12)
KNOWN = 32  # blocks, so that a chain's next ones begin a run, on other nodes
SYSTEM = 3


def chained(user, blocks):
    return SPACE.keys([0] * SYSTEM + [user + 1] * (blocks - SYSTEM))


def names(user, blocks):
    return [f"chat@0@0@{user if n >= SYSTEM else 'system'}-{n}" for n in range(blocks)]


def named(user, blocks):
    return SPACE.named(names(user, blocks))


class LMCache:
    """Makes the calls that LMCache's server makes for a request."""

    def __init__(self, where):
        settings = {"revision": "r", "dtype": "uint8", "engine": "e", "lora": "none"}
        settings |= {"trust_settings": True}
        with pytest.MonkeyPatch.context() as patch:  # all that the plugin needs of LMCache
            patch.setattr(lmcache, "version", lambda _: "0.5.7")
            patch.setattr(lmcache.common, "log_through", lambda _: None)
            self.plugin = lmcache.KVStorePlugin(target=where, **settings)

    def exists(self, chunks):
        self.plugin.submit_batch_exists(chunks)
        return self._outcome().per_key

    def serve(self, chunks):
        held = [*self.exists(chunks), False].index(False)
        buffers = [memoryview(bytearray(8)) for _ in chunks]
        if held:
            self.plugin.submit_batch_get(chunks[:held], buffers[:held])
            assert all(self._outcome().per_key)
        self.plugin.submit_batch_set(chunks[held:], buffers[held:])
        return self._outcome().per_key

    def _outcome(self):
        assert select.select([self.plugin.event_fd()], [], [], 20)[0]
        (outcome,) = self.plugin.drain_completions()
        return outcome


class Engine:
    def __init__(self, stack, nodes):
        self.scheduler, self.worker = (stack.enter_context(Client(target(nodes))) for _ in "ab")
        self.lmcache = LMCache(target(nodes))
        stack.callback(self.lmcache.plugin.close)
        for client in self.scheduler, self.worker:
            sees(client, nodes)

    def serve(self, keys, cached=0):
        """Which of the new blocks are stored. They come in two steps, as a long prefill's do."""
        new = keys[self.scheduler.match(keys, cached=cached) :]
        steps = new[:2], new[2:]
        return [ok for step in steps for ok in self.worker.put(step, contents(len(step), 8))]


def overload(node):
    with Client(node.address, lane="tcp") as client:
        assert client.put(SPACE.named([node.address]), [bytes(16 << 20)], timeout=20).all()
    close_gate(node, SPACE.named([node.address]))


@pytest.fixture(scope="module", params=[1, 6], ids=["one node", "six nodes"])
def engine(request):
    """Its nodes know each user's conversation, and have minutes of demand on their links."""
    with contextlib.ExitStack() as stack:
        flags = [[f"--node-id={n}", "--link-speed=50kB/s"] for n in range(request.param)]
        engine = Engine(stack, nodes := start_nodes(stack, flags))
        for user in USERS:
            assert all(engine.serve(chained(user, KNOWN)) + engine.serve(named(user, KNOWN)))
            assert all(engine.lmcache.serve(names(user, KNOWN)))
        for node in nodes:
            overload(node)
        yield engine


@pytest.mark.parametrize("keys", [chained, named])
def test_known_conversations_grow(engine, keys):
    for blocks, cached in (KNOWN + 5, 0), (KNOWN + 70, 2):
        assert [user for user in USERS if not all(engine.serve(keys(user, blocks), cached))] == []


def test_lmcaches_conversations_grow(engine):
    for blocks in KNOWN + 1, KNOWN + 9:
        assert [user for user in USERS if not all(engine.lmcache.serve(names(user, blocks)))] == []


def test_lmcache_is_still_told_of_chunks_after_a_gap(engine):
    first, second = names(0, 2)
    assert engine.lmcache.exists([first, "chat@0@0@gap", second]) == [True, False, True]


def test_new_conversations_are_refused(engine):
    for user in range(100, 112):
        assert not any(engine.serve(chained(user, 8)))
        assert not any(engine.serve(named(user, 8)[SYSTEM:]))
        assert not any(engine.lmcache.serve(names(user, 8)[SYSTEM:]))


def test_a_named_system_prompt_soon_stops_passing_for_a_conversation(engine):
    """Nothing says what follows a named key, so the first two behind it are let in."""
    users = range(200, 212)
    assert not any([any(engine.serve(named(user, 8))) for user in users][2:])
    assert not any([any(engine.lmcache.serve(names(user, 8))) for user in users][2:])
