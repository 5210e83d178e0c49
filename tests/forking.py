"""Starts Python programs without waiting for their imports, which are most of a node's start.

As a script, this is the template: a process that has imported the node, and forks on request.
"""

import contextlib
import functools
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
from pathlib import Path

IMPORTED = ["kvstore_server.main", "tests.nodes"]  # more may be added until the first fork


class ForkedProcess:
    """Like a `Popen` of `python -m MODULE ARGUMENTS`, with a pipe for its standard output."""

    def __init__(self, module, arguments, environment, stderr=None):
        self.args, self.returncode = [module, *arguments], None
        self._news, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        read_end, write_end = os.pipe()
        request = json.dumps([self.args, environment, os.getcwd()]).encode()
        descriptors = theirs.fileno(), write_end, stderr.fileno() if stderr else 2
        socket.send_fds(_template(), [request], descriptors)
        theirs.close()
        os.close(write_end)
        self.stdout = os.fdopen(read_end)
        self.pid = int(self._news.recv(32))

    def poll(self, timeout=0):
        if self.returncode is None and select.select([self._news], [], [], timeout)[0]:
            self.returncode = int(self._news.recv(32, socket.MSG_PEEK))  # left for other threads
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):  # it has just ended
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def __del__(self):
        self._news.close()


@functools.cache
def _template():
    """A socket to the template, which exits when this process does."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        command = sys.executable, "-m", __name__, *IMPORTED
        subprocess.Popen(command, stdin=theirs, cwd=Path(__file__).parents[1])
    return ours


def _serve():
    for module in sys.argv[1:]:
        importlib.import_module(module)
    requests = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that no zombies gather
    while True:
        request, descriptors, *_ = socket.recv_fds(requests, 1 << 20, 3)
        if not request:
            return
        if not os.fork():
            requests.close()
            _supervise(request, *descriptors)
        for descriptor in descriptors:
            os.close(descriptor)


def _supervise(request, news, stdout, stderr):
    """Only a parent can learn how a process ended, so this one passes that on to the test."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if not (pid := os.fork()):
        os.dup2(stdout, 1)
        os.dup2(stderr, 2)
        for descriptor in news, stdout, stderr:
            os.close(descriptor)
        _run(*json.loads(request))
    try:
        os.close(stdout)
        os.write(news, b"%d" % pid)
        os.write(news, b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    finally:
        os._exit(0)


def _run(arguments, environment, folder):
    sys.argv = arguments
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    runpy.run_module(arguments[0], run_name="__main__")
    sys.exit()


if __name__ == "__main__":
    _serve()
