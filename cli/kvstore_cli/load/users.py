"""Who asks what, when, and of which engine.

None of it depends on the answers. Such an *open loop* keeps up the load when the engines slow down.
"""

import math
from dataclasses import asdict, dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvstore_cli.output import Report

Tokens = NDArray[np.int64]

CONVERSATION_TURNS = 4
TOKEN_IDS = 100, 256  # ordinary tokens in any vocabulary


class Request(NamedTuple):
    due: float
    engine: int
    user: int
    turn: int
    opening: bool = False  # not measured: it stores the history that a new user arrives with

    @property
    def conversation(self) -> int:
        return self.turn // CONVERSATION_TURNS


@dataclass(frozen=True)
class Workload:
    """Each user has a long document of their own, and talks about it four turns at a time.

    So a turn needs what the turn before computed, and yet the mean prompt never changes.
    """

    interval_s: float
    context_tokens: int  # the mean prompt
    turn_tokens: int  # how much longer each turn's prompt is
    reply_tokens: int
    latency_s: float  # the target for the first token
    step_s: float  # the measured part of a step
    settle_s: float  # the part before it

    @property
    def document_tokens(self) -> int:
        return self.context_tokens - self.turn_tokens * (CONVERSATION_TURNS + 1) // 2

    @property
    def longest_tokens(self) -> int:
        return self.prompt_tokens(CONVERSATION_TURNS - 1) + self.reply_tokens

    @property
    def give_up_s(self) -> float:
        """A user gives up on a first token after this long, which bounds every queue."""
        return 10 * self.latency_s

    def describe(self) -> Report:
        return asdict(self)

    def users(self, engines: int) -> "Users":
        return Users(self, engines)

    def prompt_tokens(self, turn: int) -> int:
        return self.document_tokens + (turn % CONVERSATION_TURNS + 1) * self.turn_tokens

    def prompt(self, request: Request, seed: int = 0) -> Tokens:
        def text(count: int, conversation: int) -> Tokens:
            return np.random.default_rng((seed, request.user, conversation)).integers(
                *TOKEN_IDS, count
            )

        talk = self.prompt_tokens(request.turn) - self.document_tokens
        return np.concatenate((text(self.document_tokens, 0), text(talk, 1 + request.conversation)))


@dataclass
class _User:
    phase_s: float
    turn: int  # the last one asked
    engine: int = -1


class Users:
    """Users keep to their own random moment in the interval. Equal seeds give equal requests."""

    def __init__(self, workload: Workload, engines: int, seed: int = 0) -> None:
        self._interval_s = workload.interval_s
        self._random = np.random.default_rng(seed)
        self._users: list[_User] = []
        self._engine_order = list(range(engines))

    def join(self, count: int, start: float, seconds: float = 0.0) -> list[Request]:
        """Grows to `count` users. Gives the newcomers' openings, spread over `seconds`."""
        openings = []
        for due in np.linspace(start, start + seconds, count - len(self._users), endpoint=False):
            number, turn = len(self._users), int(self._random.integers(CONVERSATION_TURNS))
            engine = number % len(self._engine_order)
            self._users.append(_User(self._random.uniform(0, self._interval_s), turn, engine))
            openings.append(Request(float(due), engine, number, turn, opening=True))
        return openings

    def requests(self, start: float, end: float) -> list[Request]:
        moments = sorted(
            (user.phase_s + lap * self._interval_s, number)
            for number, user in enumerate(self._users)
            for lap in range(self._laps(user, start), self._laps(user, end))
        )
        return [self._ask(due, number) for due, number in moments]

    def _laps(self, user: _User, moment: float) -> int:
        return math.ceil((moment - user.phase_s) / self._interval_s)

    def _ask(self, due: float, number: int) -> Request:
        """Engines take turns, but none serves a user twice running."""
        user = self._users[number]
        skip = len(self._engine_order) > 1 and self._engine_order[0] == user.engine
        user.engine = self._engine_order.pop(int(skip))
        self._engine_order.append(user.engine)
        user.turn += 1
        return Request(due, user.engine, number, user.turn)
