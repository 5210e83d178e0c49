"""Objects that live in processes of their own, since threads would wait for one GIL."""

import contextlib
import logging
import subprocess
import sys
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, Pipe
from typing import Any

from kvstore_cli.errors import CommandError
from kvstore_cli.signals import guarded


class Worker:
    """A process that holds one object. Follow each `send` with a `receive`.

    The first function sent makes the object. Each later one is a method to call on it.
    """

    def __init__(self) -> None:
        if sys.platform == "win32":
            raise CommandError("this command's worker processes do not run on Windows")
        self._pipe, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-Pc", f"import {__name__} as w; w.serve({theirs.fileno()})"],
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C is for the command, which then ends its workers
            )

    def send(self, function: Callable[..., object], *arguments: object) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` will say so
            self._pipe.send((function, arguments))

    def receive(self) -> Any:
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            raise CommandError(f"a worker ended with status {self._process.wait()}") from None

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._pipe.close()


@contextlib.contextmanager
def start_workers(
    count: int, make: Callable[..., object], *arguments: object
) -> Iterator[list[Worker]]:
    with guarded(_processes(count)) as workers:
        call_all(workers, make, *arguments)
        yield workers


def call_all(
    workers: list[Worker], function: Callable[..., object], *arguments: object
) -> list[Any]:
    """Runs it in all of the workers at once."""
    for worker in workers:
        worker.send(function, *arguments)
    return [worker.receive() for worker in workers]


def serve(descriptor: int) -> None:
    """A worker's life. It ends with its pipe, so it cannot outlive even a killed command."""
    logging.disable(logging.WARNING)
    with Connection(descriptor) as pipe, contextlib.suppress(EOFError, ConnectionError):
        make, arguments = pipe.recv()
        subject = make(*arguments)
        pipe.send(None)
        while True:
            method, arguments = pipe.recv()
            pipe.send(method(subject, *arguments))


@contextlib.contextmanager
def _processes(count: int) -> Iterator[list[Worker]]:
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(contextlib.closing(Worker())) for _ in range(count)]
