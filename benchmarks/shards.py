"""What shards cost: the time of small calls beside one process's, and of a dead shard's return."""

import statistics
import tempfile
import timeit
from collections.abc import Callable
from time import monotonic, sleep

import numpy as np
import psutil

from benchmarks.report import print_table, verdict
from kvstore import Namespace, protocol
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client import Client
from kvstore_client.deadline import Deadline
from kvstore_client.local import LocalNode

_SHARDS = 4
_KEYS = Namespace("benchmark", "uint8", 1).keys(range(1024))
_ABSENT = Namespace("benchmark", "uint8", 1, salt="absent").keys([0])
_BLOCKS = np.ones((len(_KEYS), 512), np.uint8)


def main() -> None:
    print_table(["µs", "one process", f"{_SHARDS} shards", "ratio", "2x met"], _small_calls())
    print_table(["a killed shard holds", "seconds until all hit", "5 s met"], _returns())


def _small_calls() -> list[list[str]]:
    with (
        LocalNode("--ram=128MiB") as whole,
        LocalNode("--ram=128MiB", f"--shards={_SHARDS}") as sharded,
        Client(whole.address, lane="tcp") as one,
        Client(sharded.address, lane="tcp") as four,
    ):
        assert one.put(_KEYS, _BLOCKS).all() and four.put(_KEYS, _BLOCKS).all()
        out, rows = np.empty_like(_BLOCKS), []
        calls: dict[str, Callable[[Client], object]] = {
            "1,024-key `match`": lambda client: client.match(_KEYS) == len(_KEYS),
            "the same as bare requests, each shard's keys sorted beforehand": _bare_match(),
            "`get_into`, 1,024 x 512 B": lambda client: client.get_into(_KEYS, out).all(),
            "`get`, one block": lambda client: client.get(_KEYS[:1])[0],
            "`delete`, one key": lambda client: len(client.delete(_ABSENT)),
        }
        for name, call in calls.items():
            assert call(one) and call(four)
            turns = [[_median_s(call, client) for client in (one, four)] for _ in range(5)]
            ours, theirs = np.median(turns, axis=0)
            met = verdict(theirs <= 2 * ours) if name.endswith("`match`") else ""
            rows.append(
                [name, f"{ours * 1e6:.0f}", f"{theirs * 1e6:.0f}", f"{theirs / ours:.1f}", met]
            )
        return rows


def _median_s(call: Callable[[Client], object], client: Client) -> float:
    return statistics.median(timeit.repeat(lambda: call(client), number=1, repeat=100))


def _bare_match() -> Callable[[Client], object]:
    """The least that any match over several processes could cost: it places and joins nothing."""
    prepared = {}

    def match(client: Client) -> bool:
        if client not in prepared:
            topology = client._router.membership.topology(Deadline(1))
            places = topology.places(_KEYS, topology.candidates(_KEYS, 1))[:, 0]
            prepared[client] = [
                (checkout.connection, pb.KeysRequest(keys=bytes(_KEYS[places == number])))
                for number, endpoint in enumerate(topology.endpoints)
                if (checkout := endpoint.check_out())
            ]
        deadline, asked = Deadline(1), prepared[client]
        for connection, request in asked:
            connection.send_frame(protocol.MATCH, request, deadline)
        counts = (each.receive_frame(protocol.MATCH, deadline).count for each, _ in asked)
        return sum(counts) == len(_KEYS)

    return match


def _returns() -> list[list[str]]:
    rows = []
    for count in 10_000, 1_000_000:
        keys = Namespace("benchmark", "uint8", 1).keys(np.arange(2 * count))
        with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
            drives = [f"--drive={folder}/{number}:256MiB" for number in range(4)]
            with (
                LocalNode("--ram=2GiB", "--shards=2", *drives) as node,
                Client(node.address, timeout=60) as client,
            ):
                assert client.put(keys, np.ones((len(keys), 64), np.uint8)).all() and client.flush()
                shard = psutil.Process(node.process.pid).children()[0]
                shard.kill()
                began = monotonic()
                while shard.is_running() or not client.contains(keys[-64:]).all():
                    sleep(0.02)
                seconds = monotonic() - began
                assert client.contains(keys).all()
        rows.append([f"1 GiB of RAM, {count:,} blocks", f"{seconds:.1f}", verdict(seconds <= 5)])
    return rows


if __name__ == "__main__":
    main()
