"""A throwaway node in a child process, for commands, benchmarks and tests."""

import contextlib
import os
import socket
import subprocess
import sys
from typing import IO, Self

_READY = "kvstore-server listening on "


class LocalNode:
    """Takes the flags of `kvstore-server`, and listens on a free loopback port unless they say."""

    # -P, or a file in the current folder could stand in for a module.
    command: tuple[str, ...] = (sys.executable, "-P", "-m", "kvstore_server")

    def __init__(self, *flags: str, log: IO[bytes] | None = None) -> None:
        self.flags = flags
        self.address = "127.0.0.1:0"
        self._log = log
        self._held = contextlib.ExitStack()
        self.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self._held.close()

    def start(self) -> None:
        """Returns once the node serves. After a stop, it starts again on the same address."""
        defaults = "--listen", self.address, "--log-level", "warning"
        # The operator's KVSTORE_DRIVE must not hand a real drive to a throwaway node.
        environment = {k: v for k, v in os.environ.items() if not k.upper().startswith("KVSTORE_")}
        self.process = self._spawn([*defaults, *self.flags], environment)
        assert self.process.stdout
        with self.process.stdout as output, contextlib.ExitStack() as if_interrupted:
            if_interrupted.callback(self.kill)
            line = output.readline()
            if_interrupted.pop_all()
        self._held.close()
        if not line.startswith(_READY):
            raise ChildProcessError(f"the node exited with status {self.process.wait()}")
        self.address = line.removeprefix(_READY).strip()

    def stop(self) -> int:
        """Stops the node cleanly. Returns its exit status."""
        self.process.terminate()
        return self._wait()

    def kill(self) -> None:
        self.process.kill()
        self._wait()

    def _spawn(self, flags: list[str], environment: dict[str, str]) -> subprocess.Popen[str]:
        return subprocess.Popen(
            [*self.command, *flags],
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=environment,
            text=True,
        )

    def _wait(self) -> int:
        """Then holds the port without listening, or the system could give it to another."""
        status = self.process.wait()
        host, _, port = self.address.rpartition(":")
        if host.startswith("127."):
            self._held.close()
            sock = self._held.enter_context(socket.socket())
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            with contextlib.suppress(OSError):  # it has been taken already
                sock.bind((host, int(port)))
        return status
