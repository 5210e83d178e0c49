"""A node under strace, and what its system calls would leave on the drives after a power cut."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

from kvstore_client.local import LocalNode

_KINDS = {
    "write": "write pwrite64 writev pwritev pwritev2 io_submit",
    "resize": "ftruncate fallocate",
    "create": "openat mkdir mkdirat",
    "rename": "rename renameat renameat2",
    "sync": "fsync fdatasync",
    "reap": "io_getevents",
}
_KIND_OF = {name: kind for kind, names in _KINDS.items() for name in names.split()}
# Each sync is held back, so that whatever does not wait for it is sure to overtake it.
_SYNC_DELAY = "30ms"


@dataclass
class Call:
    kind: str
    path: Path
    offset: int | None  # of a pwrite
    began: int  # lines of the trace
    ended: float = math.inf

    def __repr__(self):
        return f"{self.kind} of {self.path.name} at line {self.began + 1}"


class TracedNode(LocalNode):
    """Only what it does inside `root` counts."""

    def __init__(self, root, *flags):
        self._root, self._trace = root, root / "trace"
        self.command = (
            *("strace", "--daemonize", "--follow-forks", "--seccomp-bpf", "--decode-fds=path"),
            *(f"--trace={','.join(f'?{name}' for name in _KIND_OF)}", f"--output={self._trace}"),
            f"--inject=fsync,fdatasync:delay_enter={_SYNC_DELAY}",
            *LocalNode.command,
        )
        super().__init__(*flags)

    def start(self):
        self._found = set(self._root.rglob("*"))
        super().start()

    def history(self):
        """Of this run, up to now."""
        return History(_calls(self._trace.read_text().splitlines(), self._root, set(self._found)))


class History:
    def __init__(self, calls):
        self.calls = list(calls)

    def find(self, kind, name=None):
        return [c for c in self.calls if c.kind == kind and name in (None, c.path.name)]

    def unsynced(self, before=None):
        """The changes that a power cut could undo, at the end or as the call `before` begins."""
        now = before.began if before else math.inf
        syncs = [sync for sync in self.find("sync") if sync.ended < now]

        def synced(change):
            # A name is part of its folder.
            path = change.path.parent if change.kind in ("create", "rename") else change.path
            return any(sync.path == path and sync.began > change.ended for sync in syncs)

        return [c for c in self.calls if c.kind != "sync" and c.began < now and not synced(c)]

    def unsynced_writes(self, path, before):
        return [c for c in self.unsynced(before) if c.kind == "write" and c.path == path]


def _calls(lines, root, existing):
    running = {}  # by thread
    submitted = {}  # by thread: writes that kernel AIO has yet to report
    for number, line in enumerate(lines):
        thread, name, rest = re.match(r"(\d*) *(?:<\.\.\. )?(\w*)(.*)", line).groups()
        if not (kind := _KIND_OF.get(name)):
            continue
        if not rest.startswith(" resumed>"):
            running[thread] = call = _call(name, rest, number, existing)
            if call and call.path.is_relative_to(root):
                yield call
        if not (result := re.search(r"\) += (-?\d+)[^\"]*$", rest)):
            continue  # it is still running
        if kind == "reap":
            for call in submitted.pop(thread, ()):
                call.ended = number
        elif call := running.pop(thread, None):
            if name == "io_submit":
                submitted.setdefault(thread, []).append(call)
            elif result[1] != "-1":
                call.ended = number


def _call(name, arguments, number, existing):
    """None if it changes nothing. A rename goes by the file's old name."""
    kind = _KIND_OF[name]
    if kind == "reap" or (name == "io_submit" and "IOCB_CMD_PWRITE" not in arguments):
        return None
    descriptor = re.search(r"(?:\d|AT_FDCWD)<([^>]*)>", arguments)
    path = Path(descriptor[1] if descriptor else "")
    if kind in ("create", "rename"):
        path /= re.search(r'"([^"]*)"', arguments)[1]
    if kind == "create":
        if path in existing or (name == "openat" and "O_CREAT" not in arguments):
            return None
        existing.add(path)
    offset = name == "pwrite64" and re.search(
        r", (\d+)(\) += .*| <unfinished \.\.\.>)?$", arguments
    )
    return Call(kind, path, int(offset[1]) if offset else None, number)
