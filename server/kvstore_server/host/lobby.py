"""Bounds what has not authenticated, without letting one peer push out another."""

from collections.abc import Iterator
from typing import Generic, TypeVar

from kvstore_server.host.peers import Peer

T = TypeVar("T")


class Lobby(Generic[T]):
    """Connections, or calls, by peer. A newcomer is never refused: someone else makes way.

    That is the oldest of the peer that has the most, so a flood displaces only itself.
    """

    def __init__(self) -> None:
        self._peers: dict[T, Peer] = {}
        self._by_peer: dict[Peer, dict[T, None]] = {}  # oldest first
        self._by_count: dict[int, dict[Peer, None]] = {}

    def add(self, entry: T, peer: Peer) -> None:
        self._peers[entry] = peer
        entries = self._by_peer.setdefault(peer, {})
        entries[entry] = None
        self._recount(peer, len(entries) - 1, len(entries))

    def discard(self, entry: T) -> None:
        if (peer := self._peers.pop(entry, None)) is not None:
            del (entries := self._by_peer[peer])[entry]
            self._recount(peer, len(entries) + 1, len(entries))

    def trim(self, most: int) -> Iterator[T]:
        """Removes entries until there are only so many, and yields each for the caller to close."""
        while len(self._peers) > most:
            peer = next(iter(self._by_count[max(self._by_count)]))
            self.discard(entry := next(iter(self._by_peer[peer])))
            yield entry

    def _recount(self, peer: Peer, before: int, now: int) -> None:
        if before:
            del self._by_count[before][peer]
            if not self._by_count[before]:
                del self._by_count[before]
        if now:
            self._by_count.setdefault(now, {})[peer] = None
        else:
            del self._by_peer[peer]
