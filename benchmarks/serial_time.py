"""The seconds of a node's work that more cores could not share: on its loop, or in the GIL.

The loop's are all the CPU time of a process's main thread, by the kernel's clock. For the other
threads, `perf` samples the CPU time that they spend outside the kernel, and all of it counts as in
the GIL but for the cipher's inner loops and waits for locks. So that counts some work for which the
GIL is released, and leaves out page faults for which it is not. Against timers at each taking and
release of the GIL, it comes out too high, by about a third.

Sampling who has the GIL, as py-spy does, would on a host with few cores count the time for which
its holder waits for a CPU.
"""

import contextlib
import os
import re
import signal
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

_SAMPLE_NS = 200_000
# The functions that are known to run without the GIL: OpenSSL's assembly for AES-GCM on x86-64, and
# those in which glibc waits for a lock, such as the GIL's own.
_RELEASED = re.compile(
    r"^_?(aesni_|ossl_aes_gcm_..crypt_avx|gcm_ghash_)|lll_lock_wait|futex_abstimed"
)


@dataclass
class SerialTime:
    """Of one process."""

    loop_s: float
    gil_s: float  # of its other threads

    @property
    def seconds(self) -> float:
        return self.loop_s + self.gil_s


@contextlib.contextmanager
def serial_times(pid: int) -> Iterator[list[SerialTime]]:
    """Afterwards, the list has an entry for this process and each of its descendants."""
    pids = [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]
    times: list[SerialTime] = []
    with tempfile.TemporaryDirectory() as folder:
        with _recording(pids, samples := Path(folder, "samples")):
            before = list(map(_main_thread_s, pids))
            yield times
            after = list(map(_main_thread_s, pids))
        counts = _samples_in_gil(samples)
    for each, start, end in zip(pids, before, after, strict=True):
        times.append(SerialTime(end - start, counts[each] * _SAMPLE_NS / 1e9))


def _main_thread_s(pid: int) -> float:
    return int(Path(f"/proc/{pid}/task/{pid}/schedstat").read_text().split()[0]) / 1e9


@contextlib.contextmanager
def _recording(pids: list[int], samples: Path) -> Iterator[None]:
    answers, answering = os.pipe()
    flags = (
        f"record --quiet --no-buildid --no-bpf-event --event cpu-clock:u --count {_SAMPLE_NS} "
        f"--delay -1 --control fd:0,{answering} --pid {','.join(map(str, pids))} --output"
    )
    command = "perf", *flags.split(), samples
    with (
        open(answers, "rb", 0) as answer,
        subprocess.Popen(command, 0, stdin=subprocess.PIPE, pass_fds=[answering]) as perf,
    ):
        os.close(answering)
        try:
            assert perf.stdin
            perf.stdin.write(b"enable\n")
            assert answer.read(3) == b"ack", "perf could not sample the node"
            yield
        finally:
            perf.send_signal(signal.SIGINT)
            perf.wait()  # before its pipes close, which would make it give up its file


def _samples_in_gil(samples: Path) -> Counter[int]:
    """By process, leaving out its main thread."""
    command = "perf", "script", "--fields", "pid,tid,ip,sym", "--input", samples
    lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    found = re.findall(r"(\d+)/(\d+) +\w+ (.*)", lines)
    return Counter(
        int(pid) for pid, tid, name in found if tid != pid and not _RELEASED.search(name)
    )
