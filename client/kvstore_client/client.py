"""The client's public methods. AsyncClient runs these same ones on threads."""

import contextlib
import copy
import weakref
from collections.abc import Iterator
from time import monotonic
from typing import Any, Self, TypeVar

import numpy as np

from kvstore import AccessError, Keys, protocol
from kvstore.arrays import Mask
from kvstore.attention import Attention, BlockShape
from kvstore.caches import cache_tag
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client import metrics
from kvstore_client.buffers.staging import as_batch
from kvstore_client.deadline import Deadline
from kvstore_client.node.dialer import Dialer, File, Tls
from kvstore_client.routing.attending import Attending
from kvstore_client.routing.describing import Describer
from kvstore_client.routing.keeping import Keep, Keeper
from kvstore_client.routing.long_calls import LongCalls
from kvstore_client.routing.router import Router

T = TypeVar("T")
Timeout = float | Deadline | None


class Client:
    """Reads give the exact bytes or a miss, before the deadline; only a caller's mistake raises.

    Once a call returns or raises, nothing touches its buffers again. Threads may share a client.
    """

    def __init__(
        self,
        target: str = protocol.DEFAULT_ADDRESS,
        *,
        lane: str = "auto",
        timeout: float = 2.0,
        replicas: int = 1,
        token: File | None = None,
        tls: bool | File | Tls | None = None,
        near: str | None = None,
        writer: str | None = None,
    ) -> None:
        """`token` is the token, or a Path to it. `tls` is a CA's file, or True for the system's.

        Left out, both come from the environment. `near` is a node on this host, to keep copies of
        what is read from the target. `writer` is this client's name for `kvstore clear --writer`.
        """
        dialer = Dialer.of(lane, token, tls, writer)
        if not isinstance(replicas, int) or replicas < 1:
            raise ValueError(f"replicas must be a whole number, 1 or more, not {replicas!r}")
        if isinstance(timeout, str | bool):  # as an engine's settings may give it
            raise TypeError(f"timeout must be a number of seconds, such as 0.5, not {timeout!r}")
        self._timeout = timeout
        self.deadline(None)  # checks the timeout
        self._router = Router(target, dialer, replicas, near)
        self._replicas, self._forgiving = replicas, False
        self.cache_tag = 0  # which cache its puts count for; see `engines.common.describe_cache`
        self._describer = Describer(self._router)
        self._finalizer = weakref.finalize(self, self._router.close)
        self._finalizer.atexit = False  # the program's own exit handlers may still call

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Also ends this client's pins."""
        self._finalizer()

    def forgiving(self) -> Self:
        """This same client, except that a refused token gives misses. An engine must not stop."""
        twin = copy.copy(self)
        twin._forgiving = True
        vars(twin)["_original"] = self  # which closes the connections when it is collected
        return twin

    def _describe(self, cache: pb.CacheDescription) -> None:
        """For `engines.common.describe_cache`. It does not wait for any node."""
        self.cache_tag = cache_tag(cache.id)
        self._describer.describe(self, cache)

    def deadline(self, timeout: Timeout = None) -> Deadline:
        """Pass this as the `timeout` of several calls to give them one deadline between them."""
        if isinstance(timeout, Deadline):
            return timeout
        return Deadline(self._timeout if timeout is None else timeout)

    def match(
        self, keys: Keys, *, cached: int = 0, held: Mask | None = None, timeout: Timeout = None
    ) -> int:
        """How many leading blocks are held. Like a read, it counts as a use.

        The node starts to bring them from flash, except the first `cached`, which the caller has.
        `held`, if given, is filled as `contains` would answer.
        """
        if not cached >= 0:
            raise ValueError(f"cached must be 0 or more, not {cached}")
        _check_fits("held", held, keys)
        began = monotonic()
        blocks = self._calls(keys).match(keys, cached, held, self.deadline(timeout))
        metrics.count("match", keys, began, blocks)
        return self._allowed(blocks)

    def estimate(self, keys: Keys, *, copying: bool = True, timeout: Timeout = None) -> float:
        """The seconds that the leading held blocks would take to read now. It is not a use.

        Infinite if the store does not answer. Without `copying`, it is only the time of the nodes'
        drives and links, for a client that plans the reads of others.
        """
        return self._allowed(self._calls(keys).estimate(keys, copying, self.deadline(timeout)))

    def contains(self, keys: Keys, *, timeout: Timeout = None) -> Mask:
        """Which blocks are held. It does not count as a use."""
        return self._allowed(self._calls(keys).contains(keys, self.deadline(timeout)))

    def put(
        self, keys: Keys, blocks: Any, *, sent: Mask | None = None, timeout: Timeout = None
    ) -> Mask:
        """Which blocks are stored, or were there already. The first write of a key wins.

        `sent`, if given, is filled with which of those had their bytes moved by this call.
        """
        began, deadline, calls = monotonic(), self.deadline(timeout), self._calls(keys)
        _check_fits("sent", sent, keys)
        if self.cache_tag:
            keys = Keys(keys.digests, keys.lineage, keys.codec, self.cache_tag)
        try:
            source = as_batch(blocks, len(keys), deadline, writable=False)
        except TimeoutError:
            if sent is not None:
                sent[:] = False
            return self._unchecked("put", keys, began, deadline)
        try:
            written = calls.put(keys, source, deadline)
        finally:
            source.finish()
        if sent is not None:
            sent[:] = written.sent
        metrics.count_moved("put", keys, began, written.stored, source.sizes)
        return self._allowed(written.stored)

    def get_into(self, keys: Keys, out: Any, *, timeout: Timeout = None) -> Mask:
        """Which buffers now hold their blocks. The others may hold anything."""
        began, deadline, calls = monotonic(), self.deadline(timeout), self._calls(keys)
        try:
            buffers = as_batch(out, len(keys), deadline, writable=True)
        except TimeoutError:
            return self._unchecked("get", keys, began, deadline)
        try:
            hit = calls.get_into(keys, buffers, deadline)
        finally:
            buffers.finish()
        metrics.count_moved("get", keys, began, hit, buffers.sizes)
        return self._allowed(hit)

    def get(self, keys: Keys, *, timeout: Timeout = None) -> list[bytes | None]:
        began = monotonic()
        found = self._calls(keys).get(keys, self.deadline(timeout))
        metrics.count_found(keys, began, found)
        return self._allowed(found)

    @contextlib.contextmanager
    def view(self, keys: Keys, *, timeout: Timeout = None) -> Iterator[list[memoryview | None]]:
        """Read-only buffers, valid until the context exits.

        On the node's own host they are the node's memory, up to a quarter of it, and else copies.
        """
        with contextlib.ExitStack() as loans:
            began = monotonic()
            found = self._calls(keys).borrow(keys, loans, self.deadline(timeout))
            metrics.count_found(keys, began, found)
            yield self._allowed(found)

    def attend(
        self,
        keys: Keys,
        queries: Any,
        shape: BlockShape,
        *,
        scale: float | None = None,
        timeout: Timeout = None,
    ) -> Attention | None:
        """Attention over all these blocks, computed by their nodes. None if any block misses.

        `queries` is [heads, tokens, head_dim]. `scale` defaults to 1 / sqrt(head_dim).
        """
        began = monotonic()
        self._calls(keys)  # checks them
        found = Attending(self._router, queries, shape, scale, self.deadline(timeout)).over(keys)
        hits = len(keys) if found else 0
        metrics.count("attend", keys, began, hits, hits * shape.block_bytes)
        return self._allowed(found)

    def delete(self, keys: Keys, *, timeout: Timeout = None) -> Mask:
        """Which blocks were held."""
        return self._allowed(self._calls(keys).delete(keys, self.deadline(timeout)))

    def prefetch(self, keys: Keys, *, timeout: Timeout = None) -> Mask:
        """Which blocks are held. The node starts to bring those on flash into RAM."""
        return self._allowed(self._calls(keys).prefetch(keys, self.deadline(timeout)))

    def pin(self, keys: Keys, seconds: float, *, timeout: Timeout = None) -> Mask:
        """Which blocks will not be evicted for `seconds`, or until this client goes. 0 unpins."""
        if not seconds >= 0:
            raise ValueError(f"seconds must be 0 or more, not {seconds}")
        return self._allowed(self._calls(keys).pin(keys, seconds, self.deadline(timeout)))

    def keep(
        self, keys: Keys, seconds: float, *, name: str, tokens: int = 0, timeout: Timeout = 60
    ) -> Keep:
        """Keeps all these stored blocks from eviction, or else raises KeepError and keeps none.

        Unlike a pin, it outlives this client and the nodes' restarts. It replaces any keep of that
        name. `tokens` is only for listings.
        """
        self._calls(keys)  # checks them
        protocol.check_keep(name, seconds)
        if not len(keys) or not 0 <= tokens < 2**63:
            raise ValueError("a keep needs at least one key, and `tokens` of 0 or more")
        with self._keeper() as keeper:
            return keeper.keep(keys, seconds, name, tokens, self.deadline(timeout))

    def keeps(self, *, timeout: Timeout = 60) -> list[Keep]:
        """The keeps on the nodes that are up. Raises KeepError if one of those fails to answer."""
        with self._keeper() as keeper:
            return keeper.keeps(self.deadline(timeout))

    def release(self, name: str, *, timeout: Timeout = 60) -> bool:
        """Ends a keep, and says whether there was one. Raises KeepError if a node misses that."""
        protocol.check_keep(name)
        with self._keeper() as keeper:
            return keeper.release(name, self.deadline(timeout))

    def flush(self, timeout: Timeout = 60) -> bool:
        """True once every earlier put and delete is synced to flash, or evicted."""
        return self._allowed(self._router.flush(self.deadline(timeout)))

    def stats(self, *, timeout: Timeout = None) -> dict[str, dict[str, Any]]:
        """Figures for each node, by address. docs/client.md lists them."""
        return self._allowed(self._router.stats(self.deadline(timeout)))

    def _calls(self, keys: Keys) -> Router | LongCalls:
        if not isinstance(keys, Keys):
            raise TypeError(
                f"keys must come from Namespace.keys or .named, not be {type(keys).__name__}"
            )
        return self._router if len(keys.digests) <= protocol.MAX_KEYS else LongCalls(self._router)

    @contextlib.contextmanager
    def _keeper(self) -> Iterator[Keeper]:
        try:
            yield Keeper(self._router.membership, self._replicas)
        finally:
            self._allowed(None)

    def _unchecked(self, method: str, keys: Keys, began: float, deadline: Deadline) -> Mask:
        """The answer of a call whose time ran out while it checked its buffers."""
        self._router.note_timeout(f"no time to check the buffers of {len(keys)} blocks", deadline)
        metrics.count(method, keys, began, 0)
        return self._allowed(np.zeros(len(keys), bool))

    def _allowed(self, result: T) -> T:
        """Raises if the token is refused. The router treats that as a miss like any other."""
        if not self._forgiving and (denial := self._router.membership.denial):
            raise AccessError(denial)
        return result


def _check_fits(name: str, mask: Mask | None, keys: Keys) -> None:
    if mask is not None and mask.shape != (len(keys),):
        raise ValueError(f"{name} must have one entry for each of the {len(keys)} keys")
