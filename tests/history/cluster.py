"""Three nodes with drives, of which one has shards; two hosts for clients; a near cache; faults."""

import contextlib
import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

from kvstore_client import Client
from tests.blocks import eventually
from tests.client.cluster.network import OWN_IP, Host, HostedNode
from tests.client.cluster.nodes import EtcdServer, holders, sees, target
from tests.history import clients
from tests.history.checker import REPLICAS
from tests.history.operations import NEAR, Operation
from tests.nodes import frozen
from tests.server.sharding.nodes import crash, shard_away

_HEALING_S = 30


class Cluster:
    def __init__(self, stack, folder, journal, *, etcd):
        self.journal, self._folder = journal, folder
        self.log = stack.enter_context((folder / "log").open("ab"))
        hosts = [stack.enter_context(contextlib.closing(Host(number))) for number in range(5)]
        self.client_hosts = hosts[3:]
        etcd = etcd and stack.enter_context(EtcdServer(folder / "etcd", host=OWN_IP))

        def start(host):
            shards = 2 if host is hosts[0] else 1
            flags = ["--ram=32MiB", "--headroom=1", f"--shards={shards}"]
            flags += (f"--drive={folder / host.ip}/{n}:{64 // shards}MiB" for n in range(shards))
            if etcd and host not in self.client_hosts:
                flags += [f"--etcd={etcd.address}", f"--advertise={host.ip}"]
            return stack.enter_context(HostedNode(host, *flags, log=self.log))

        *self.nodes, self.near = _at_once(start, hosts[:4])
        self.sharded = self.nodes[0]
        self.target = f"etcd://{etcd.address}/default" if etcd else target(self.nodes)
        self._faulty = set()
        with Client(self.target, replicas=REPLICAS, timeout=_HEALING_S) as client:
            sees(client, self.nodes)
            client.delete(clients.keys_of(["kept/none"]))  # the first change makes them members

    def command(self, host, *arguments):
        """Runs `kvstore`. Returns its status and its report."""
        arguments = "kvstore", *arguments, f"--target={self.target}", "--json"
        process = host.spawn(clients.__name__, arguments, log=self.log)
        with process.stdout as output:
            report = json.loads(output.read() or "{}")
        return process.wait(), report

    @contextlib.contextmanager
    def suffering(self, kind, node, client_host):
        """Only a one-sided cut concerns the clients' host."""
        start = time.monotonic()
        with self._fault(kind, node, client_host):
            struck = time.monotonic()
            self._faulty.add(node)
            yield
            self._faulty.remove(node)
        self.journal.add(Operation(kind, node.address, start, time.monotonic(), result=struck))

    def cut_the_power(self):
        """Kills every node that has no other fault, and starts them again."""
        nodes, start = [node for node in self.nodes if node not in self._faulty], time.monotonic()
        _at_once(crash, nodes)
        struck = time.monotonic()
        _at_once(HostedNode.start, nodes)
        self.journal.add(Operation("power cut", "all", start, time.monotonic(), result=struck))

    def restart_near_cache(self):
        def restart():
            self.near.kill()
            self.near.start()

        self.journal.record("restart", NEAR, restart)

    def audit(self):
        """Waits for the cluster to be whole, repairs it, and counts the copies of kept blocks."""
        with Client(self.target, replicas=REPLICAS) as client:
            eventually(lambda: self._is_whole(client), _HEALING_S)
            self.journal.record("audit", "the run", lambda: self._repair_and_count(client))

    def crashes(self):
        """What nodes, clients and commands have logged that no fault explains."""
        nodes = *self.nodes, self.near
        yield from (f"{n.address} has died" for n in nodes if n.process.poll() is not None)
        if "traceback" in (log := (self._folder / "log").read_text()).lower():
            yield log

    @contextlib.contextmanager
    def _fault(self, kind, node, client_host):
        match kind:
            case "kill" | "stop" | "empty":
                if kind == "stop":
                    assert node.stop() == 0, f"{node.address} did not stop cleanly"
                else:
                    crash(node)
                yield
                if kind == "empty":
                    shutil.rmtree(self._folder / node.host.ip)
                node.start()
            case "kill a shard":
                with shard_away(node, 1):
                    yield
            case "freeze":
                with frozen(node):
                    yield
            case "cut off":
                node.host.unplug()
                yield
                node.host.plug()
            case "one-sided cut":
                node.host.shun(client_host)
                yield
                node.host.lose(0)

    def _is_whole(self, client):
        time.sleep(0.1)
        stats = client.stats()
        return stats.keys() == {node.address for node in self.nodes} and all(
            node["up"]
            and sum(not member["near"] for member in node["cluster"]["members"]) == len(self.nodes)
            and not node["cluster"]["unconfirmed_blocks"]
            for node in stats.values()
        )

    def _repair_and_count(self, client):
        puts = (operation for operation in self.journal.read() if operation.kind == "put")
        kept = [key for put in puts for key in put.keys if key.startswith("kept/")]
        eventually(lambda: self.command(self.client_hosts[0], "repair")[0] == 0, _HEALING_S)
        eventually(client.flush, _HEALING_S)
        copies = holders(self.nodes, clients.keys_of(kept)).sum(axis=0).tolist() if kept else []
        return dict(zip(kept, copies, strict=True))


def _at_once(work, items):
    with ThreadPoolExecutor() as threads:
        return list(threads.map(work, items))
