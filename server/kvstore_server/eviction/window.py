"""Which requests count as *just stored*. Their blocks are not evicted while any others are left.

That is the last six that stored anything. But a tier with room for only a few prompts would then be
all window, and so mere LRU. There the window takes half of the room, and at least four requests.
If even LRU often cannot keep four whole, there is no promise to keep, and one is the least.
"""

from kvstore_server.eviction.requests import Request

_MOST, _PROMISED = 6, 4  # requests
_SHARE = 1 / 2  # of a small tier
_HALF_LIFE = 1000  # requests, over which the figures below fade
_OFTEN = 5  # requests that LRU lost
_FADING = 0.5 ** (1 / _HALF_LIFE)


class JustStored:
    def __init__(self) -> None:
        self._requests: dict[Request, None] = {}  # oldest first
        self._sizes = self._squared_sizes = self._lost_by_lru = 0.0

    @property
    def typical_size(self) -> float:
        """Of the prompt that a typical block is in, as a share of the node's room."""
        return self._squared_sizes / self._sizes if self._sizes else 0.0

    def note(self, request: Request) -> None:
        """The request is storing blocks, or is about to."""
        self._requests.pop(request, None)
        self._requests[request] = None
        if len(self._requests) > _MOST:
            del self._requests[next(iter(self._requests))]

    def measure(self, request: Request, size: float, lru_start: int) -> None:
        """Its size is known, or has grown. LRU has evicted all stretches before `lru_start`."""
        if not request.size:
            promised = list(self._requests)[-_PROMISED:][0]
            lost = promised.stretches[-1].serial < lru_start
            self._lost_by_lru = self._lost_by_lru * _FADING + lost
            self._sizes *= _FADING
            self._squared_sizes *= _FADING
        before, request.size = request.size, max(size, request.size)
        self._sizes += request.size - before
        self._squared_sizes += request.size**2 - before**2

    def start(self, share: float, clock: int) -> int:
        """The rank above which they are, in a tier with this share of the node's room."""
        fit = int(_SHARE * share / max(self.typical_size, 1e-9))
        least = _PROMISED if share == 1 and self._lost_by_lru < _OFTEN else 1
        latest = list(self._requests)[-max(fit, least) :]
        return min((request.ranked_at for request in latest), default=clock) - 1
