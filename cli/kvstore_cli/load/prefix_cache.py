"""A modelled GPU's own cache of earlier prompts. The least recently used go first."""

from collections import OrderedDict
from itertools import takewhile
from typing import Protocol

from kvstore_cli.load.traced import TracedWorkload
from kvstore_cli.load.users import Request, Workload


class PrefixCache(Protocol):
    def take(self, request: Request) -> int:
        """A request is admitted. Returns how many of its leading tokens are here."""

    def keep(self, request: Request) -> None:
        """It has ended."""

    def shrink_to(self, tokens: int) -> None: ...


def prefix_cache(workload: Workload) -> PrefixCache:
    return _ByBlock(workload) if isinstance(workload, TracedWorkload) else _ByUser(workload)


class _ByUser:
    """Generated users share nothing, so it is enough to keep each one's last prompt."""

    def __init__(self, workload: Workload) -> None:
        self._workload, self._tokens = workload, 0
        self._last: OrderedDict[int, tuple[int, int]] = OrderedDict()  # conversation and tokens

    def take(self, request: Request) -> int:
        conversation, tokens = self._forget(request.user)
        same = conversation == request.conversation
        return tokens if same else min(tokens, self._workload.document_tokens)

    def keep(self, request: Request) -> None:
        self._forget(request.user)
        tokens = self._workload.prompt_tokens(request.turn)
        self._last[request.user] = request.conversation, tokens
        self._tokens += tokens

    def shrink_to(self, tokens: int) -> None:
        while self._tokens > tokens:
            self._forget(next(iter(self._last)))

    def _forget(self, user: int) -> tuple[int, int]:
        conversation, tokens = self._last.pop(user, (0, 0))
        self._tokens -= tokens
        return conversation, tokens


class _ByBlock:
    def __init__(self, workload: TracedWorkload) -> None:
        self._workload = workload
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def take(self, request: Request) -> int:
        blocks = self._workload.blocks(request.turn).tolist()
        self._use(found := list(takewhile(self._blocks.__contains__, blocks)))
        return len(found) * self._workload.block_tokens

    def keep(self, request: Request) -> None:
        self._use(self._workload.blocks(request.turn).tolist())

    def shrink_to(self, tokens: int) -> None:
        while len(self._blocks) * self._workload.block_tokens > tokens:
            self._blocks.popitem(last=False)

    def _use(self, blocks: list[int]) -> None:
        for block in reversed(blocks):  # so that a prompt leaves from its end
            self._blocks[block] = None
            self._blocks.move_to_end(block)
