"""Estimates how many of a cluster's blocks are short of copies, for `status` and the metrics.

Each node lists its blocks up to some fingerprint. Below the lowest of those bounds the lists are
whole, so they show every copy of a fair sample of the blocks.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from kvstore import protocol
from kvstore.arrays import Fingerprints, among
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.deadline import Deadline
from kvstore_client.node import queries
from kvstore_client.routing.jobs import ask_all
from kvstore_client.routing.probed import ProbedNode


def survey(nodes: Sequence[ProbedNode], replicas: int, deadline: Deadline) -> None:
    """Leaves the result with the nodes, if all of them give a sample."""
    query = queries.single(protocol.SAMPLE, pb.SampleRequest())
    replies = ask_all(dict.fromkeys(nodes, query), deadline)
    if nodes and len(replies) == len(nodes):
        samples = {node.last_probe.node_id: reply for node, reply in replies.items()}
        result = estimate([node.last_probe for node in nodes], samples, replicas)
        ask_all(dict.fromkeys(nodes, queries.sync(pb.SyncRequest(survey=result))), deadline)


def estimate(
    nodes: Sequence[pb.HelloReply], samples: Mapping[str, pb.SampleReply], replicas: int
) -> pb.Survey:
    """As for `repair`, a copy on a node that drains does not count, nor do two on one host."""
    highest = min(sample.highest for sample in samples.values())

    def listed(node: pb.HelloReply) -> Fingerprints:
        raw = samples[node.node_id].fingerprints
        prints: Fingerprints = np.frombuffer(raw, np.uint64, len(raw) // 8)
        return np.sort(prints[prints <= np.uint64(highest)])

    lists = [listed(node) for node in nodes]
    blocks = np.unique(np.concatenate(lists))
    copies, on_host = np.zeros(len(blocks), int), dict[str, np.ndarray]()
    for node, prints in zip(nodes, lists, strict=True):
        if not node.draining:
            held, host = among(blocks, prints), node.host_id or node.node_id
            copies += held
            on_host[host] = on_host.get(host, False) | held
    short = (copies < replicas) | (sum(on_host.values()) < min(replicas, len(on_host)))

    def in_all(sampled: int) -> int:
        return min(sampled * 2**64 // (highest + 1), 2**64 - 1)

    return pb.Survey(blocks=in_all(len(blocks)), short_blocks=in_all(int(short.sum())))
