"""Clusters of real nodes, and a real etcd."""

import contextlib
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from kvstore import Namespace
from kvstore_client import Client
from kvstore_client.deadline import Deadline
from kvstore_client.node import queries
from kvstore_client.node.dialer import Dialer
from kvstore_client.node.remote import RemoteNode
from tests.blocks import eventually
from tests.nodes import ForkedNode


def start_nodes(stack, flags_of_each):
    def start(flags):
        return stack.enter_context(ForkedNode("--ram=32MiB", *map(str, flags)))

    with ThreadPoolExecutor() as threads:
        return list(threads.map(start, flags_of_each))


def target(nodes):
    return ",".join(node.address for node in nodes)


def scattered(count, salt):
    """Keys that route one by one, so that every node gets some."""
    return Namespace("test", "uint8", 1, salt=str(salt)).named(map(str, range(count)))


def holders(nodes, keys):
    """A row for each node, asked alone, and a column for each key."""

    def ask(node):
        with Client(node.address) as client:
            return client.contains(keys)

    return np.array([ask(node) for node in nodes])


def copies(nodes, keys):
    return holders(nodes, keys).sum(axis=0)


def origins(nodes, keys):
    """For each key, the set of its copies' checksums, writers and ages."""
    found = [set() for _ in keys]
    for node in nodes:
        with contextlib.closing(RemoteNode(node.address, Dialer())) as remote:
            located = queries.locate(keys.digests, origins=True).ask(remote, Deadline(20))
        for row in located.held.nonzero()[0]:
            found[row].add(located.origins.item(row))
    return found


def up(client):
    return {address for address, node in client.stats().items() if node["up"]}


def sees(client, nodes, seconds=20):
    eventually(lambda: up(client) == {node.address for node in nodes}, seconds)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return sock.getsockname()[1]


class EtcdServer:
    def __init__(self, folder, *flags, host="127.0.0.1", scheme="http"):
        if not shutil.which("etcd"):
            pytest.skip("etcd is not installed; Debian has it in etcd-server")
        self.folder, self.address = folder, f"{host}:{free_port()}"
        clients, peers = f"{scheme}://{self.address}", f"http://127.0.0.1:{free_port()}"
        self._command = [
            *("etcd", f"--data-dir={folder}", "--heartbeat-interval=20", "--election-timeout=200"),
            *(f"--listen-client-urls={clients}", f"--advertise-client-urls={clients}"),
            *(f"--listen-peer-urls={peers}", f"--initial-advertise-peer-urls={peers}"),
            *(f"--initial-cluster=default={peers}", *flags),
        ]
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        self.process = subprocess.Popen(self._command, stderr=subprocess.DEVNULL)

    def kill(self, *, forget=False):
        self.process.kill()
        self.process.wait()
        if forget:
            shutil.rmtree(self.folder)
