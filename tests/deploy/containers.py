"""Stands in for a container engine: each program gets its own root, user, mounts and network.

The base image is this machine's /usr and Python. No cgroup or seccomp profile is applied.
"""

import contextlib
import os
import subprocess
import sys
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import psutil

from tests import blocks

BASE_PATH = f"{sys.base_prefix}/bin:/usr/bin:/usr/sbin"
_BASE = "/usr", "/bin", "/lib", "/lib64", "/sys", sys.base_prefix
# /sys shows the interfaces of the network in which it was mounted.
_OWN_SYS = "unshare", "--mount", "sh", "-c", 'mount -t sysfs sysfs /sys && exec "$@"', "-"


def sandbox(root, mounts, writable=False):
    """The start of a command line. `mounts` are (source, target, read_only)."""
    words = ["bwrap", "--bind", root, "/", "--proc", "/proc", "--dev", "/dev"]
    base = [(path, path, True) for path in _BASE if os.path.exists(path)]
    for source, target, read_only in *base, *mounts:
        for parent in reversed(Path(target).parents[:-1]):  # or they would be private to root
            words += ["--dir", parent]
        words += ["--ro-bind" if read_only else "--bind", source, target]
    words += [] if writable else ["--remount-ro", "/"]
    return [*words, "--unshare-pid", "--as-pid-1", "--cap-add", "ALL", "--chdir", "/"]


eventually = partial(blocks.eventually, seconds=60)  # containers are slow to start


class Network:
    """A bridge in a namespace of its own, with hosts on it, and no way out."""

    def __init__(self, folder, stack):
        self.folder, self.stack = folder, stack
        self._count = 1
        self.etc = folder / "etc"
        self.etc.mkdir()
        (self.etc / "nsswitch.conf").write_text("hosts: files\n")
        (self.etc / "host.conf").write_text("multi on\n")
        (self.etc / "hosts").write_text("127.0.0.1 localhost\n")
        self.switch = self._namespace()
        self._ip(self.switch, "link add lan up type bridge", "address add 10.77.0.1/24 dev lan")

    def add_host(self, *names):
        """Returns its namespace."""
        self._count += 1
        host, address, port = self._namespace(), f"10.77.0.{self._count}", f"port{self._count}"
        self._ip(self.switch, f"link add {port} up master lan type veth peer eth0 netns {host}")
        self._ip(host, f"address add {address}/24 dev eth0", "link set eth0 up")
        with (self.etc / "hosts").open("a") as hosts:
            hosts.writelines(f"{address} {name}\n" for name in names)
        return host

    def _namespace(self):
        command = ["unshare", "--net", "sh", "-c", "ip link set lo up && echo && exec cat"]
        holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.stack.enter_context(holder)
        assert holder.stdout.readline()
        return holder.pid

    def _ip(self, namespace, *commands):
        for command in commands:
            subprocess.run([*enter(namespace), "ip", *command.split()], check=True)


def enter(namespace):
    return ["nsenter", f"--net=/proc/{namespace}/ns/net"]


@dataclass
class Container:
    network: Network
    namespace: int
    root: Path
    user: int
    environment: dict
    mounts: list = field(default_factory=list)
    groups: tuple = ()
    capabilities: tuple = ()

    def start(self, *command):
        self.process = subprocess.Popen(self._words(command), env=self._environment)
        self.network.stack.callback(_kill, self.process)
        return self

    def stop(self, grace_s):
        """Returns the exit status."""
        psutil.Process(self.process.pid).children()[0].terminate()
        return self.process.wait(grace_s)

    def attempt(self, *command):
        return subprocess.run(
            self._words(command), env=self._environment, capture_output=True, text=True
        )

    def run(self, *command):
        result = self.attempt(*command)
        assert result.returncode == 0, result.stderr + result.stdout
        return result.stdout

    def fetch(self, url):
        """The page, or None unless the status is 200."""
        code = f"import urllib.request as r; print(r.urlopen({url!r}, timeout=9).read().decode())"
        command = [*enter(self.namespace), sys.executable, "-S", "-c", code]
        return subprocess.run(command, env={"PATH": BASE_PATH}, capture_output=True).stdout or None

    @property
    def _environment(self):
        return {"PATH": BASE_PATH} | self.environment

    def _words(self, command):
        mounts = [(self.network.etc, "/etc", False), *self.mounts]
        mounts.sort(key=lambda mount: len(mount[1]))
        identity = [
            f"--reuid={self.user}",
            f"--regid={self.user}",
            f"--groups={','.join(map(str, (self.user, *self.groups)))}",
            "--inh-caps=-all",
            "--bounding-set=" + ",+".join(["-all", *map(str.lower, self.capabilities)]),
            "--no-new-privs",
        ]
        outside = [*enter(self.namespace), *_OWN_SYS, *sandbox(self.root, mounts)]
        return [*outside, "setpriv", *identity, *command]


def _kill(process):
    if process.poll() is None:
        for child in psutil.Process(process.pid).children():
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
    process.wait()


def owned(folder, user=0, group=None, mode=0o755):
    folder.mkdir(parents=True, exist_ok=True)
    os.chown(folder, user, user if group is None else group)
    folder.chmod(mode)
    return folder
