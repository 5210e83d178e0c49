"""Judges a whole history. It knows nothing of the store but its promises.

One operation is *before* another only if it ended before the other began. Those that overlap may
have taken effect in either order, so they never count against each other.
"""

import math
from collections import Counter, defaultdict
from typing import NamedTuple

from tests.deadlines import SLACK_S
from tests.history.operations import CRASHES, FAULTS, NEAR, Operation

REPLICAS = 2
# A new client waits for every node for half of its call's time, and then goes on without the rest.
_HEARD_FROM_ALL = 0.45
_GAVE_UP = 0.9  # a call that took this share of its time may have left something undone


class Violation(NamedTuple):
    promise: str
    key: str | None
    operations: list[Operation]


class Checker:
    def __init__(self, history):
        self._history = sorted(history, key=lambda operation: operation.start)
        # A put that was cut short may have been stored. Other such calls promise nothing.
        self._puts = {put.id: put for put in self._history if put.kind == "put"}
        self._opens = {opened.who: opened for opened in self._all("open")}
        self._faults, self._emptyings = self._all(*FAULTS), self._all("empty")
        self._flushes, self._erasures = defaultdict(list), defaultdict(list)
        for flush in self._all("flush"):
            self._flushes[flush.who].append(flush)
        # Each erasure that counts, with the operation from whose end it does.
        self._acknowledged, self._handed_over = {}, {}
        for erasure in self._history:
            for key in erasure.keys if erasure.kind in ("delete", "clear") else ():
                self._erasures[key].append(erasure)
        for erasure in self._all("delete", "clear"):
            if proof := self._acknowledgement(erasure):
                self._acknowledged[erasure] = proof
            if proof := self._handover(erasure):
                self._handed_over[erasure] = proof

    def violations(self):
        return [*self._late_calls(), *self._bad_reads(), *self._lost_blocks()]

    def counts(self):
        """How much there was to judge. A run in which nothing worked would break no promise."""
        counts = Counter(operation.kind for operation in self._history)
        counts.update(f"acknowledged {erasure.kind}" for erasure in self._acknowledged)
        counts["erasure left as a hint"] = sum(
            any(fault.start < erasure.start and proof.end < fault.end for fault in self._faults)
            for erasure, proof in self._handed_over.items()
        )
        counts["hit"] = sum(len(read.result) for read in self._all("read"))
        counts["hit in the near cache"] = sum(
            len(read.result) for read in self._all("read") if read.who == NEAR
        )
        counts["call cut short"] = sum(operation.cut_short for operation in self._history)
        counts["flushed block"] = sum(1 for _ in self._flushed_blocks())
        return counts

    def explain(self, violation):
        """The operations that matter, among the faults of that time."""
        promise, key, operations = violation
        start, end = min(each.start for each in operations), max(each.end for each in operations)
        shown = {*operations, *(fault for fault in self._faults if fault.overlaps(start, end))}
        origin = self._history[0].start
        lines = (each.describe(key, origin) for each in self._history if each in shown)
        return "\n".join([f"{promise}: {key}" if key else promise, *lines])

    def _all(self, *kinds):
        """Those that ran to their end."""
        return [each for each in self._history if each.kind in kinds and not each.cut_short]

    def _flushes_after(self, operation):
        return (flush for flush in self._flushes[operation.who] if operation.end < flush.start)

    def _acknowledgement(self, erasure):
        if erasure.kind == "clear":
            return erasure if erasure.result == "erased" else None
        true = (flush for flush in self._flushes_after(erasure) if flush.result)
        return min(true, key=lambda flush: flush.end, default=None)

    def _handover(self, erasure):
        """What shows that every member has the erasure on a drive, or that others keep it there."""
        if erasure.kind == "clear":
            proof = erasure if erasure.result == "kept" else None
        else:  # a key that was held shows that some node answered
            proof = next(self._flushes_after(erasure), None) if erasure.result else None
        if proof is None or _gave_up(erasure) or _gave_up(proof):
            return None
        struck = any(f.start <= proof.end and erasure.start <= f.result for f in self._faults)
        return None if struck else proof

    def _late_calls(self):
        for call in self._history:
            late = call.timeout and call.end - call.start > call.timeout + SLACK_S
            if late and not call.cut_short:
                yield Violation(f"a call passed its deadline of {call.timeout} s", None, [call])

    def _bad_reads(self):
        later_erasures = {}
        for read in self._all("read"):
            for key, put_id in read.result.items():
                put = self._puts.get(put_id)
                if put is None or key not in put.keys or read.end < put.start:
                    yield Violation("a read gave bytes that nobody had put", key, [read])
                    continue
                if (key, put) not in later_erasures:
                    later_erasures[key, put] = [e for e in self._erasures[key] if put.end < e.start]
                if violation := self._undone(key, put, later_erasures[key, put], read):
                    yield violation

    def _undone(self, key, put, erasures, read):
        for erasure in erasures:
            if read.start < erasure.start:
                break
            # A near cache may keep a deleted block, as long as it is not served to a client.
            if read.who == NEAR and erasure.kind == "delete":
                continue
            if (proof := self._acknowledged.get(erasure)) and proof.end < read.start:
                operations = [put, erasure, proof, read]
                return Violation("an acknowledged erasure was undone", key, operations)
            if (proof := self._handed_over.get(erasure)) and self._must_know(read, erasure, proof):
                operations = [put, erasure, proof, read]
                return Violation("an erasure did not outlive its sender", key, operations)
        return None

    def _must_know(self, read, erasure, proof):
        """Whether this reader is promised an erasure that some member has missed."""
        faults = [fault for fault in self._faults if fault.overlaps(erasure.start, read.end)]
        if read.start <= proof.end or any(fault.kind == "empty" for fault in faults):
            return False
        if opened := self._opens.get(read.who):  # a new client, which could reach every node
            return (
                proof.end < opened.start
                and read.end - opened.start < _HEARD_FROM_ALL * read.timeout
                and all(fault.end < opened.start for fault in faults)
            )
        # A node asked alone, which was stopped all through the erasure while the others ran.
        return len(faults) == 1 and all(
            fault.kind in CRASHES and fault.who == read.who and proof.end < fault.end
            for fault in faults
        )

    def _flushed_blocks(self):
        """Those that no erasure covers, since one that is made again may take a newer block."""
        for put in self._puts.values():
            # A flush tells of a loss only once, so every one that may be the next has to be True.
            flushes = [flush for flush in self._flushes[put.who] if put.start < flush.end]
            if (proof := next(self._flushes_after(put), None)) and all(
                flush.result for flush in flushes if flush.start <= proof.end
            ):
                yield from ((key, put, proof) for key in put.result if not self._erasures.get(key))

    def _lost_blocks(self):
        audits = self._all("audit")
        for key, put, flush in self._flushed_blocks():
            copies, since, proof = 1, put.start, [put, flush]
            for audit in audits:
                if audit.start <= flush.end or key not in audit.result:
                    continue
                copies -= sum(empty.overlaps(since, audit.start) for empty in self._emptyings)
                found = audit.result[key]
                if copies > 0 and not found:
                    yield Violation("a flushed block was lost", key, [*proof, audit])
                elif 0 < found < REPLICAS:
                    yield Violation("a copy did not come back", key, [*proof, audit])
                if found < REPLICAS:
                    break
                copies, since, proof = REPLICAS, audit.end, [put, flush, audit]


def _gave_up(call):
    return call.end - call.start > _GAVE_UP * (call.timeout or math.inf)
