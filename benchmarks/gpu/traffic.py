"""The requests that an engine is timed on. Every engine gets the same ones, in the same order."""

from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple

from benchmarks.gpu.workload import Workload
from tests.engines.vllm_engine import Answer, Engine

WARM_UP_ARRIVALS = 2


class Restore(NamedTuple):
    first_token_s: float
    loaded_bytes: float
    same_text: bool


class Gaps(NamedTuple):
    """Seconds from each token of a running request to its next."""

    with_prefill: list[float]  # from a prompt's arrival to its first token
    after_prefill: list[float]  # from then to the next arrival, which is when its blocks are saved

    @property
    def all(self) -> list[float]:
        return self.with_prefill + self.after_prefill


class Traffic:
    def __init__(self, engine: Engine, workload: Workload) -> None:
        self._engine, self._workload = engine, workload
        self._prompts = [
            workload.prompt(workload.prompt_tokens, seed) for seed in range(workload.prompts)
        ]
        self._next_seed = workload.prompts
        self.computed: list[Answer] = []
        self.from_own_cache: list[Answer] = []

    def compute(self) -> None:
        """Answers each prompt from nothing, and then from the engine's own cache.

        The second answer is the one that a restore must match. It runs the same kernels on the
        same bytes, whereas a whole prefill may round differently.
        """
        for prompt in self._prompts:
            self.computed.append(self._engine.generate(prompt, 1))
            self.from_own_cache.append(self._engine.generate(prompt, self._workload.answer_tokens))
            self._engine.forget_and_warm_up()

    def restore(self, turns: int, loaded_bytes: Callable[[], float]) -> list[Restore]:
        """The prompts take turns, so that one's old blocks cannot stand in for its loaded ones."""
        restores = []
        for _ in range(turns):
            for prompt, expected in zip(self._prompts, self.from_own_cache, strict=True):
                before = loaded_bytes()
                answer = self._engine.generate(prompt, self._workload.answer_tokens)
                self._engine.forget_and_warm_up()
                same_text = answer.tokens == expected.tokens
                restores.append(Restore(answer.first_token_s, loaded_bytes() - before, same_text))
        return restores

    def decode_beside_arrivals(self) -> Gaps:
        """Prompts arrive by the count of tokens, not by the clock, so no engine gets more."""
        engine, workload = self._engine, self._workload
        warm_up = [self._new_prompt(workload.arrival_tokens) for _ in range(WARM_UP_ARRIVALS)]
        timed = [self._new_prompt(workload.arrival_tokens) for _ in range(workload.arrivals)]
        most_tokens = workload.prompt_tokens  # they are aborted long before that
        running = [
            engine.submit(self._new_prompt(16), most_tokens) for _ in range(workload.running)
        ]
        # They are one batch, so one of them speaks for all.
        clock = _TokenClock(engine, running[0], most_tokens)
        for arrivals in warm_up, timed:
            gaps = Gaps([], [])
            for prompt in arrivals:
                arrival = engine.submit(prompt, 1)
                while arrival not in clock.lengths:
                    gaps.with_prefill.append(clock.next_gap())
                gaps.after_prefill.extend(clock.next_gap() for _ in range(workload.steps_between))
        for request in running:
            engine.abort(request)
        engine.forget()  # which waits for the last saves
        return gaps

    def _new_prompt(self, tokens: int) -> list[int]:
        self._next_seed += 1
        return self._workload.prompt(tokens, self._next_seed)


class _TokenClock:
    def __init__(self, engine: Engine, request: str, most_tokens: int) -> None:
        self._engine, self._request, self._most_tokens = engine, request, most_tokens
        self._last_token_at = perf_counter()
        self.lengths: dict[str, int] = {}  # how many tokens each request has had

    def next_gap(self) -> float:
        """Runs the engine until the request has another token."""
        length = self.lengths.get(self._request)
        if length == self._most_tokens:
            raise RuntimeError("the arrivals waited so long that the running requests ended")
        while self.lengths.get(self._request) == length:
            self.lengths = self._engine.step()
        previous, self._last_token_at = self._last_token_at, perf_counter()
        return self._last_token_at - previous
