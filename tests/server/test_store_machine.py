"""A node and its client against a dict, through restarts, power cuts and drives that are away."""

import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from kvstore_client.node.dialer import LANES
from tests.blocks import eventually
from tests.server.flash.blocks import KIB, block, named
from tests.server.flash.faulty import MOST_CALLS
from tests.server.flash.served import Served

EXAMPLES = int(os.environ.get("MACHINE_EXAMPLES", 40))
# An example restarts its node several times, and takes a second or two.
pytestmark = [pytest.mark.long, pytest.mark.timeout(10 * EXAMPLES)]

KEYS = named("machine", 48)
LARGEST = 120 * KIB

some_keys = st.lists(st.integers(0, len(KEYS) - 1), min_size=1, max_size=24)
stretch = st.builds(lambda a, b: list(range(len(KEYS)))[a : a + b], *[st.integers(1, 40)] * 2)
batches = some_keys | stretch
sizes = st.sampled_from([1, 511, 512, 4097, 32 * KIB - 1, 32 * KIB, 50_000, LARGEST])


def footprint(data):
    """Large blocks take whole pages."""
    return len(data) if len(data) < 32 * KIB else -(-len(data) // 4096) * 4096


class StoreMachine(RuleBasedStateMachine):
    """`held` is the dict. With `roomy` drives, the node has no excuse to differ from it."""

    @initialize(roomy=st.booleans(), lane=st.sampled_from(LANES))
    def start(self, roomy, lane):
        self.root = Path(tempfile.mkdtemp())
        self.drives = [f"{self.root}/drive{n}:{'16MiB' if roomy else '1MiB'}" for n in range(2)]
        self.node = Served(lane, ram="1MiB", drive=self.drives).start()
        self.roomy, self.version = roomy, 0
        self.held = {}
        self.since_flush = {n: {None} for n in range(len(KEYS))}  # what a crash may leave

    def teardown(self):
        if hasattr(self, "node"):
            self.node.close()
            shutil.rmtree(self.root)

    @rule(which=batches, sizes=st.lists(sizes, min_size=1, max_size=3))
    def put(self, which, sizes):
        self.version += 1
        blocks = [block(KEYS[n], sizes[n % len(sizes)], self.version) for n in which]
        there = self.node.contains(KEYS[which])
        stored = self.node.put(KEYS[which], blocks)
        assert stored.all()
        for n, data, old in zip(which, blocks, there, strict=True):
            if not old:  # the first write wins
                self.held[n] = data
                self.since_flush[n].add(data)

    @rule(
        which=batches,
        size=st.sampled_from([1, 4097, 32 * KIB]),
        then=st.sampled_from(["get", "delete", "flush"]),
    )
    def put_one_by_one(self, which, size, then):
        """Such puts are committed in groups, so the next call comes with nothing in between."""
        self.version += 1
        there = self.node.contains(KEYS)
        for n in dict.fromkeys(which):
            if there[n] and not self.roomy:  # it may have been evicted by now
                continue
            assert self.node.put(KEYS[[n]], [data := block(KEYS[n], size, self.version)]).all()
            if not there[n]:
                self.held[n] = data
                self.since_flush[n].add(data)
        if then == "flush":
            self.lose_power_in_a_flush(MOST_CALLS)
        else:
            getattr(self, then)(which)

    @rule(which=batches)
    def get(self, which):
        for n, got in zip(which, self.node.get(KEYS[which]), strict=True):
            assert got == self.held.get(n) or (got is None and not self.roomy)

    @rule(which=batches)
    def delete(self, which):
        there = self.node.contains(KEYS[which])
        assert (self.node.delete(KEYS[which]) == there).all()
        for n in which:
            self.held.pop(n, None)
            self.since_flush[n].add(None)

    @rule(which=batches)
    def match(self, which):
        leading = np.append(self.node.contains(KEYS[which]), False).argmin()
        assert self.node.match(KEYS[which]) == leading

    @rule(which=batches)
    def prefetch(self, which):
        there = self.node.contains(KEYS[which])
        assert (self.node.prefetch(KEYS[which]) == there).all()

    @rule(n=st.integers(0, len(KEYS) - 1))
    def pin_one(self, n):
        self.node.pin(KEYS, 0)
        there = self.node.contains(KEYS[[n]])
        assert self.node.pin(KEYS[[n]], 600) == there or not self.roomy

    @rule()
    def flush(self):
        assert self.node.flush()
        self.since_flush = {n: {self.held.get(n)} for n in self.since_flush}

    @rule(swap=st.booleans())
    def restart(self, swap):
        self.flush()
        self.node.restart(drive=self.drives[:: -1 if swap else 1])
        self.adopt_what_is_there()

    @rule(calls=st.integers(0, MOST_CALLS))
    def lose_power_in_a_flush(self, calls):
        self.node.server.cut_power_after(calls)
        if self.node.flush():
            self.since_flush = {n: {self.held.get(n)} for n in self.since_flush}
        self.node.crash()
        self.adopt_what_is_there()

    @rule(away=st.integers(0, 1), which=batches)
    def delete_while_a_drive_is_away(self, away, which):
        self.flush()
        self.node.restart(drive=[self.drives[1 - away]])
        self.delete(which)
        self.flush()
        self.node.crash(drive=self.drives)
        self.adopt_what_is_there()

    def adopt_what_is_there(self):
        found = dict(enumerate(self.node.get(KEYS)))
        for n, got in found.items():
            assert got in self.since_flush[n] or (got is None and not self.roomy)
        self.held = {n: got for n, got in found.items() if got}
        self.since_flush = {n: {got} for n, got in found.items()}

    @invariant()
    def it_holds_what_the_dict_does(self):
        there = set(self.node.contains(KEYS).nonzero()[0].tolist())
        assert there == self.held.keys() if self.roomy else there <= self.held.keys()

    @rule()
    def the_drives_use_only_what_the_blocks_need(self):
        self.flush()
        needed = sum(map(footprint, self.held.values()))
        used = self.node.figures()["flash_used_bytes"]
        assert used == needed if self.roomy else used <= needed

    @rule()
    def deleting_everything_gives_all_the_space_back(self):
        def is_empty():
            figures = self.node.figures()
            return not any(figures[f"{use}_bytes"] for use in ("ram_used", "flash_used", "pinned"))

        self.delete(list(range(len(KEYS))))
        self.flush()
        eventually(is_empty)  # a prefetch may still hold some


TestStore = StoreMachine.TestCase
TestStore.settings = settings(
    max_examples=EXAMPLES,
    stateful_step_count=30,
    deadline=None,
    derandomize=True,
    database=None,
)
