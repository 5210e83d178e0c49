"""Hosts on one bridge, each in a network namespace of its own."""

import os
import socket
import subprocess

from kvstore_client.local import LocalNode
from tests.blocks import eventually

OWN_IP = "10.77.0.1"


def run(command, *prefix):
    subprocess.run([*prefix, *command.split()], check=True)


def build_bridge():
    interfaces = [name for _, name in socket.if_nameindex()]
    assert interfaces == ["lo"], "this needs an empty network of its own: run make test-cluster"
    run("ip link set lo up")
    run("ip link add switch up type bridge")
    run(f"ip address add {OWN_IP}/24 dev switch")


class Host:
    def __init__(self, number):
        self.ip, self._cable = f"10.77.0.{10 + number}", f"cable{number}"
        self._holder = subprocess.Popen(["unshare", "--net", "sleep", "600"])
        network = f"/proc/{self._holder.pid}/ns/net"
        eventually(lambda: os.readlink(network) != os.readlink("/proc/self/ns/net"))
        self.enter = "nsenter", f"--net={network}"
        run(f"ip link add {self._cable} up type veth peer name eth0 netns {self._holder.pid}")
        self.plug()
        self.add_ip(self.ip)
        run("ip link set eth0 up", *self.enter)
        run("ip link set lo up", *self.enter)

    def close(self):
        run(f"ip link delete {self._cable}")
        self._holder.kill()
        self._holder.wait()

    def add_ip(self, ip):
        run(f"ip address add {ip}/24 dev eth0", *self.enter)

    def plug(self):
        run(f"ip link set {self._cable} master switch")

    def unplug(self):
        """Packets vanish, and neither end is told."""
        run(f"ip link set {self._cable} nomaster")

    def lose(self, percent):
        """Of the packets in each direction."""
        run("nft flush ruleset", *self.enter)
        run("nft add table inet lossy", *self.enter)
        for hook in ("input", "output") if percent else ():
            chain = f"inet lossy {hook}"
            run(f"nft add chain {chain} {{ type filter hook {hook} priority 0 ; }}", *self.enter)
            run(f"nft add rule {chain} numgen random mod 100 lt {percent} drop", *self.enter)


class HostedNode(LocalNode):
    def __init__(self, host, *flags):
        self.host, self.command = host, (*host.enter, *LocalNode.command)
        trusted = "--allow-unauthenticated", "--allow-unencrypted"
        super().__init__("--listen=0.0.0.0:7400", "--log-level=error", *trusted, *flags)

    def start(self):
        super().start()
        self.address = f"{self.host.ip}:7400"
