"""What fuzzing has found, and a few seeded inputs that keep each target working."""

import random

import pytest

from kvstore import ProtocolError, protocol
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.node import queries
from kvstore_client.node.dialer import Dialer
from kvstore_client.routing.probed import ProbedNode
from kvstore_client.routing.topology import Topology
from kvstore_server.flash.format import layout
from kvstore_server.flash.format.roster import EVERYTHING, Roster
from tests.blocks import chain
from tests.fuzz import drives, parsers, replies, requests


@pytest.mark.parametrize(
    ("target", "count"), [(parsers, 500), (drives, 10), (requests, 50), (replies, 30)]
)
def test_seeded_inputs(target, count):
    for seed in range(count):
        target.run(random.Random(seed).randbytes(200))


@pytest.mark.parametrize(
    ("count", "rest", "emptied"),
    [(0, b"half an entry", False), (1, b"half", True), (2**62, b"", True)],
)
def test_a_roster_with_a_good_check_that_ends_early(count, rest, emptied):
    body, roster = layout.ROSTER_ENTRY.pack(b"d" * 16, count) + rest, Roster(4096)
    roster.merge(layout.with_check(layout.ROSTER_LENGTH.pack(len(body)) + body))
    assert (roster.owed(b"d" * 16) == EVERYTHING) == emptied


def test_a_mask_holds_only_zeros_and_ones():
    with pytest.raises(ProtocolError, match="neither 0 nor 1"):
        protocol.unpack("mask", b"\1\2", protocol.MASK)


@pytest.mark.parametrize("seconds", [float("nan"), -1.0])
def test_an_impossible_estimate_is_not_passed_on(seconds):
    with pytest.raises(ProtocolError, match="estimated"):
        queries.estimate(chain(1).digests).parse([pb.EstimateReply(seconds=seconds)])


def test_a_node_that_gives_no_weight_is_still_placed():
    (node := ProbedNode("127.0.0.1:1", Dialer())).last_probe = pb.HelloReply(node_id="a")
    assert Topology([node]).weights.tolist() == [1]
