"""How fast this engine computes prompts and loads blocks, and so which of the two to do."""

_MIN_TOKENS = 256  # a shorter prefill shows the engine's overhead, not its rate
_NEGLIGIBLE_S = 0.05  # a load this short is always made, and shows latency rather than bandwidth
_RETRY_S = 30.0
_DECAY = 0.8  # the weight of earlier prefills, after each new one


class PrefillRate:
    """Timed from a request's first step to its first token.

    That includes what shares those steps, as it would if the engine computed instead of loading.
    """

    def __init__(self) -> None:
        self._tokens = self._seconds = 0.0
        self._running: dict[str, tuple[int, float]] = {}  # by request: its tokens, and its start

    def began(self, request_id: str, tokens: int, now: float) -> None:
        if tokens >= _MIN_TOKENS:
            self._running.setdefault(request_id, (tokens, now))

    def ended(self, request_id: str, now: float, *, completed: bool) -> None:
        if (run := self._running.pop(request_id, None)) and completed:
            tokens, started = run
            self._tokens = _DECAY * self._tokens + tokens
            self._seconds = _DECAY * self._seconds + now - started

    @property
    def running(self) -> list[str]:
        return list(self._running)

    def seconds_for(self, tokens: int) -> float:
        """Infinite until a prefill has been timed."""
        return tokens * self._seconds / self._tokens if self._tokens else float("inf")


class LoadRate:
    """Timed by the workers. They load side by side, so a load takes as long as its slowest rank.

    A `forecast_s` is what the store said that its drives and its link would need for a load.
    """

    def __init__(self) -> None:
        self._block_s: float | None = None  # for one block of one cache group
        self._was_quick = False  # the last load
        self._tried_at = 0.0
        self._too_slow = 0  # loads in a row that this rate has argued against

    def observe(self, blocks: int, seconds: float, forecast_s: float, now: float) -> None:
        before, sample = self._block_s or 0.0, seconds / max(blocks, 1)
        # A wait for flash says nothing about the next load, which gets a forecast of its own.
        is_slow = seconds > max(_NEGLIGIBLE_S, 2 * forecast_s)
        # Nor does one slow load after a quick one: the node may have stalled for a moment.
        shows_our_limit = is_slow and not self._was_quick
        self._was_quick = seconds <= _NEGLIGIBLE_S
        # A quicker load replaces the estimate. A slower one moves it only half of the way.
        self._block_s = min(sample, (before + sample) / 2 if shows_our_limit else before)
        self._tried_at = now

    def declines(self, blocks: int, forecast_s: float, compute_s: float, now: float) -> bool:
        """Whether to compute instead. Never, until a load has been timed."""
        if self._block_s is None:
            return False
        limit_s = max(compute_s, _NEGLIGIBLE_S)
        if forecast_s > limit_s:
            return True
        if blocks * self._block_s <= limit_s:
            self._too_slow = 0
            return False
        # Only a load can show that the rate has recovered. So the 2nd, 4th, 8th and so on are
        # made all the same, and so is the first after a long gap.
        self._too_slow += 1
        is_trial = self._too_slow > 1 and self._too_slow.bit_count() == 1
        if is_trial or now > self._tried_at + _RETRY_S:
            self._tried_at = now
            return False
        return True
