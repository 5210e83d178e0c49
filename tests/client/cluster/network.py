"""Hosts on one bridge, each in a network namespace of its own.

As a script, this enters a host's network and runs a module there.
"""

import ctypes
import os
import runpy
import socket
import subprocess
import sys

from kvstore_client.local import LocalNode
from tests.blocks import eventually
from tests.forking import ForkedProcess

OWN_IP = "10.77.0.1"
_CLONE_NEWNET = 0x40000000


def run(command, *prefix):
    subprocess.run([*prefix, *command.split()], check=True)


def build_bridge():
    interfaces = [name for _, name in socket.if_nameindex()]
    assert interfaces == ["lo"], "this needs an empty network of its own: run it through make"
    run("ip link set lo up")
    run("ip link add switch up type bridge")
    run(f"ip address add {OWN_IP}/24 dev switch")


class Host:
    def __init__(self, number):
        self.ip, self._cable = f"10.77.0.{10 + number}", f"cable{number}"
        self._holder = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
        self._network = network = f"/proc/{self._holder.pid}/ns/net"
        eventually(lambda: os.readlink(network) != os.readlink("/proc/self/ns/net"))
        self.enter = "nsenter", f"--net={network}"
        run(f"ip link add {self._cable} up type veth peer name eth0 netns {self._holder.pid}")
        self.plug()
        self.add_ip(self.ip)
        run("ip link set eth0 up", *self.enter)
        run("ip link set lo up", *self.enter)

    def close(self):
        run(f"ip link delete {self._cable}")
        self._holder.communicate()

    def spawn(self, module, arguments, environment=os.environ, log=None):
        return ForkedProcess(__name__, [self._network, module, *arguments], {**environment}, log)

    def add_ip(self, ip):
        run(f"ip address add {ip}/24 dev eth0", *self.enter)

    def plug(self):
        run(f"ip link set {self._cable} master switch")

    def unplug(self):
        """Packets vanish, and neither end is told."""
        run(f"ip link set {self._cable} nomaster")

    def lose(self, percent):
        """Of the packets in each direction."""
        self._drop(*[f"numgen random mod 100 lt {percent}"] * (2 if percent else 0))

    def shun(self, other):
        """Loses every packet from and to one other host, until `lose(0)`."""
        self._drop(f"ip saddr {other.ip}", f"ip daddr {other.ip}")

    def _drop(self, *incoming_and_outgoing):
        commands = ["flush ruleset", "add table inet lossy"]
        for hook, packets in zip(("input", "output"), incoming_and_outgoing, strict=False):
            chain = f"inet lossy {hook}"
            commands.append(f"add chain {chain} {{ type filter hook {hook} priority 0 ; }}")
            commands.append(f"add rule {chain} {packets} drop")
        run(f"nft {' ; '.join(commands)}", *self.enter)


class HostedNode(LocalNode):
    def __init__(self, host, *flags, log=None):
        self.host = host
        trusted = "--allow-unauthenticated", "--allow-unencrypted"
        super().__init__("--listen=0.0.0.0:7400", "--log-level=error", *trusted, *flags, log=log)

    def start(self):
        super().start()
        self.address = f"{self.host.ip}:7400"

    def _spawn(self, flags, environment):
        return self.host.spawn("kvstore_server", flags, environment, self._log)


if __name__ == "__main__":
    _, network, *sys.argv = sys.argv
    with open(network) as file:
        assert ctypes.CDLL(None).setns(file.fileno(), _CLONE_NEWNET) == 0, f"cannot enter {network}"
    runpy.run_module(sys.argv[0], run_name="__main__")
