"""Counts the copies of all of a cluster's blocks, and restores those that are missing."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from kvstore import Keys, cluster
from kvstore.arrays import Mask, Sizes, total
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.deadline import Deadline
from kvstore_client.routing import keeping
from kvstore_client.routing.lookup import Lookup
from kvstore_client.routing.probed import ProbedNode
from kvstore_client.routing.sweep import CALL_S, HIDDEN, Progress, ShortOfCopiesError, Sweep


@dataclass
class Findings:
    short_blocks: int = 0
    short_bytes: int = 0
    unreachable: dict[str, str] = field(default_factory=dict)  # why, by address
    obstacle: str = ""  # what kept copies from being made, if that is known
    unkept: str = ""  # what is wrong with the keeps, if anything


class Repair(Sweep):
    def record_replicas(self) -> None:
        """Makes `replicas` the cluster's own number of copies."""
        self.membership.topology_for_writing(deadline := Deadline(CALL_S))
        if (record := self.membership.record).replicas != self.replicas:
            version = cluster.next_version(record.replicas_version)
            amendment = pb.ClusterRecord(replicas=self.replicas, replicas_version=version)
            if not self.membership.amend(amendment, deadline):
                raise ConnectionError("no node has taken the new number of copies")

    def run(self, report: Callable[[Progress], object]) -> Findings:
        """Counts again after copying, since a full node makes room by evicting other copies."""
        self.membership.topology_for_writing(Deadline(CALL_S))
        self._wait_for_nodes()
        obstacle = refusal = ""
        for node in self.topology().nodes:
            try:
                self._restore_keeps(node)
            except ShortOfCopiesError as error:
                refusal = str(error)
        with contextlib.suppress(keeping.KeepError):  # the check reports what is left
            keeping.release_replaced(self.topology(), self.replicas, Deadline(CALL_S))
        try:
            for node, keys, sizes in self._short_blocks(report):
                self._restore(node, keys, sizes)
            if self.progress.copied_blocks:
                self._flush()
        except ShortOfCopiesError as error:
            obstacle = str(error)
        findings = self.check(report)
        findings.obstacle = obstacle or findings.obstacle
        if findings.unkept:
            findings.unkept = refusal or findings.unkept
        self.membership.survey(Deadline(CALL_S), fresh_s=0)  # for the nodes' metrics
        return findings

    def check(self, report: Callable[[Progress], object]) -> Findings:
        self._wait_for_nodes()
        findings = Findings(unreachable=self._unreachable())
        for _, keys, sizes in self._short_blocks(report):
            findings.short_blocks += len(keys)
            findings.short_bytes += total(sizes)
        try:
            faults = keeping.faults(self.topology(), self.replicas, Deadline(CALL_S))
            findings.unkept = "; ".join(faults)
        except keeping.KeepError as error:
            findings.unkept = f"could not check the keeps: {error}"
        findings.unreachable |= self._unreachable()
        if findings.short_blocks and (nodes := self.topology().writable) < self.replicas:
            findings.obstacle = f"{self.replicas} copies are wanted, with only {nodes} nodes in use"
        return findings

    def _short_blocks(
        self, report: Callable[[Progress], object]
    ) -> Iterator[tuple[ProbedNode, Keys, Sizes]]:
        """Goes through every node. A block counts once, with the first node that has it."""
        self.progress.blocks, done = 0, set[ProbedNode]()
        for node in self.topology().nodes:
            for keys, sizes in self._batches(node):
                census, here = self._census(node, keys)
                new = here & ~_counts_elsewhere(census.lookup, node, done)
                if (short := new & census.short).any():
                    yield node, keys[short], sizes[short]
                self.progress.blocks += int(new.sum())
                report(self.progress)
            done.add(node)

    def _unreachable(self) -> dict[str, str]:
        """The nodes whose blocks cannot be counted."""
        membership = self.membership
        causes = {node.address: HIDDEN for node in membership.catching_up()}
        for entry in membership.absent():
            causes[entry.address] = "it is down; start it, or use `kvstore forget`"
        if not membership.record.members:  # then every listed node may have blocks
            causes |= {node.address: node.last_problem for node in membership.nodes if node.down}
        return causes


def _counts_elsewhere(lookup: Lookup, node: ProbedNode, done: set[ProbedNode]) -> Mask:
    """The blocks that an earlier node has, or any other if this one is no candidate for them."""
    nodes, candidates = lookup.topology.nodes, lookup.candidates
    earlier = np.array([each in done for each in nodes], bool)[candidates]
    its = np.array([each is node for each in nodes], bool)[candidates].any(axis=1, keepdims=True)
    elsewhere: Mask = (lookup.held & (earlier | ~its)).any(axis=1)
    return elsewhere
