"""How fast this engine computes prompts, which says when a load is not worth waiting for."""

_LEAST_TOKENS = 256  # a shorter prefill shows the engine's overhead, not its rate
_NEGLIGIBLE_S = 0.05


class Prefill:
    """Timed from a request's first step to its first token.

    That includes what shares those steps, as it would if the engine computed instead of loading.
    """

    def __init__(self) -> None:
        self._tokens = self._seconds = 0.0
        self._running: dict[str, tuple[int, float]] = {}

    def began(self, request_id: str, tokens: int, now: float) -> None:
        if tokens >= _LEAST_TOKENS:
            self._running.setdefault(request_id, (tokens, now))

    def ended(self, request_id: str, now: float, *, completed: bool) -> None:
        if (run := self._running.pop(request_id, None)) and completed:
            self._tokens = 0.8 * self._tokens + run[0]
            self._seconds = 0.8 * self._seconds + now - run[1]

    @property
    def running(self) -> list[str]:
        return list(self._running)

    def is_quicker(self, tokens: int, load_s: float) -> bool:
        """False until a prefill has been timed."""
        return load_s > _NEGLIGIBLE_S and tokens * self._seconds < load_s * self._tokens
