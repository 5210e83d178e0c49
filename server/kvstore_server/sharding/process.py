"""A shard as its supervisor sees it: one process after another."""

import asyncio
import contextlib
import socket
import subprocess
import sys
from collections.abc import Awaitable, Callable
from typing import Concatenate, ParamSpec, TypeVar

from kvstore_server.errors import SetupError
from kvstore_server.sharding.channel import Calling
from kvstore_server.sharding.shard import Plan, Shard, Status
from kvstore_server.waiting import Tasks

P = ParamSpec("P")
T = TypeVar("T")

_CLOSE_S = 25.0  # beyond a Store's last flush, and within the 30 s that Kubernetes allows


class ShardProcess:
    def __init__(self, number: int, log_level: str) -> None:
        self.number, self._log_level = number, log_level
        self.serving = False
        self.overdue: asyncio.Task[None] | None = None  # its report, while that is late
        self.status: dict[str, Status] = {}  # by tenant, as it last reported
        self._process: subprocess.Popen[bytes] | None = None

    async def open(self, plan: Plan) -> None:
        """Starts a process, and returns once that has recovered its drives."""
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        # -P keeps the working folder, which may hold anything, out of the module path.
        command = [sys.executable, "-P", "-m", __package__]
        arguments = map(str, (theirs.fileno(), self.number, self._log_level))
        with theirs:
            try:
                self._process = subprocess.Popen(
                    [*command, *arguments], stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()]
                )
            except OSError as error:
                ours.close()
                raise SetupError(f"cannot start a shard: {error.strerror}") from None
        self._calling = Calling(ours)
        self.gone = Tasks().start(self._calling.run())
        try:
            await self.call(Shard.open, plan)
        except ConnectionError:
            raise SetupError(f"shard {self.number} {await self.end()} as it started") from None

    @property
    def pid(self) -> int:
        """0 once it has been waited for, when its CPU time passes to the supervisor's account."""
        process = self._process
        return process.pid if process and process.returncode is None else 0

    def call(
        self,
        method: Callable[Concatenate[Shard, P], Awaitable[T]],
        *arguments: P.args,
        **_: P.kwargs,
    ) -> asyncio.Future[T]:
        """It is sent at once, whether or not anyone waits for the result."""
        return self._calling.call(method, *arguments)

    async def close(self) -> set[str]:
        """Stops it in order. Returns the tenants whose blocks were all synced."""
        self.serving, synced = False, set()
        with contextlib.suppress(OSError):
            synced = await asyncio.wait_for(self.call(Shard.close), _CLOSE_S)
        self.kill()
        return synced

    def kill(self) -> None:
        if self._process:
            self._process.kill()

    async def end(self) -> str:
        """Returns once the process has let go of its drives and its RAM. Says how it ended."""
        if not (process := self._process):
            return "never ran"
        self.kill()
        await asyncio.wait([self.gone])
        while (code := process.poll()) is None:
            await asyncio.sleep(0.01)
        return f"was ended by signal {-code}" if code < 0 else f"exited with {code}"
