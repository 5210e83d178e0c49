"""The checker on small histories: it finds each broken promise, and no other."""

import pytest

from tests.history.checker import Checker
from tests.history.operations import GARBAGE, NEAR, Journal, Operation


def call(kind, start, result=None, *, who="a", took=0.1, **fields):
    return Operation(kind, who, start, start + took, result=result, timeout=2.0, **fields)


def put(start, put_id="p", **fields):
    return call("put", start, ["k"], keys=["k"], id=put_id, **fields)


def delete(start, held=("k",), **fields):
    return call("delete", start, [*held], keys=["k"], **fields)


def flush(start, result=True, **fields):
    return call("flush", start, result, **fields)


def clear(start, result):
    return Operation("clear", "kvstore", start, start + 0.1, ["k"], result)


def read(start, put_id="p", *, who="b", **fields):
    return call("read", start, {"k": put_id} if put_id else {}, who=who, **fields)


def fault(kind, start, end, node="x"):
    return Operation(kind, node, start, end, result=start + 0.1)


def audit(start, copies):
    return Operation("audit", "the run", start, start + 0.1, result={"k": copies})


def killed(operation):
    operation.result, operation.cut_short = None, True
    return operation


def new_client_reads(start, **fields):
    return [Operation("open", "new", start, start), read(start + 0.01, who="new", **fields)]


MISSED = [put(0), fault("kill", 1, 5), delete(2), flush(3, False)]
FLUSHED = [put(0), flush(1)]

BROKEN = {
    "a read gave bytes that nobody had put": [
        [put(0), read(1, GARBAGE)],
        [read(0), put(1)],
        [call("put", 0, ["other"], keys=["other"], id="p"), read(1)],
    ],
    "an acknowledged erasure was undone": [
        [put(0), delete(1), flush(2), read(3)],
        [put(0), delete(1, held=()), flush(2, False), flush(3), read(4)],
        [put(0), clear(1, "erased"), read(2)],
        [put(0), delete(1), flush(2), put(3, "q"), read(4, "q"), read(5)],
        [put(0), delete(1), flush(2), fault("empty", 3, 4), read(5)],
        [call("put", 0, [], keys=["k"], id="p"), delete(1), flush(2), read(3)],
        [killed(put(0, who="c")), delete(1), flush(2), read(3)],
        [put(0), clear(1, "erased"), read(2, who=NEAR)],
    ],
    "an erasure did not outlive its sender": [
        [*MISSED, *new_client_reads(6)],
        [*MISSED, read(6, who="x")],
        [put(0), fault("freeze", 1, 5), clear(2, "kept"), *new_client_reads(6)],
    ],
    "a flushed block was lost": [
        [*FLUSHED, fault("power cut", 2, 3), audit(4, 0)],
        [*FLUSHED, audit(2, 2), fault("empty", 3, 4), audit(5, 0)],
        [put(0), flush(1), flush(2, False), audit(3, 0)],
    ],
    "a copy did not come back": [[*FLUSHED, fault("empty", 2, 3), audit(4, 1)]],
    "a call passed its deadline of 2.0 s": [[read(0, None, took=2.5)]],
}

ALLOWED = {
    "a miss": [*FLUSHED, read(2, None)],
    "a read during its put": [put(0, took=1), read(0.5)],
    "a later put": [delete(0), flush(1), put(2), read(3)],
    "a put during the delete": [put(0.95), delete(1), flush(2), read(3)],
    "a read during the flush": [put(0), delete(1), flush(2), read(2.05)],
    "a flush during the delete": [put(0), delete(1), flush(1.05), read(3)],
    "another client's flush": [put(0), delete(1), flush(2, who="b"), read(3)],
    "a clear that failed": [put(0), clear(1, "failed"), *new_client_reads(2)],
    "a client that never lost the node": [*MISSED, read(6)],
    "a new client that may not reach a keeper": [
        *(*MISSED, fault("cut off", 4, 7, "y"), *new_client_reads(6))
    ],
    "a new client that stopped waiting": [*MISSED, *new_client_reads(6, took=1)],
    "a keeper was emptied": [*MISSED, fault("empty", 4, 5, "y"), *new_client_reads(6)],
    "a keeper crashed before the flush": [
        *MISSED,
        fault("kill", 2.5, 4, "y"),
        *new_client_reads(6),
    ],
    "no node answered the delete": [put(0), delete(1, ()), flush(2, False), *new_client_reads(3)],
    "a frozen node asked alone": [
        *(put(0), fault("freeze", 1, 5), delete(2), flush(3, False), read(6, who="x"))
    ],
    "a loss that a flush told of": [put(0), flush(1, False), flush(2), audit(3, 0)],
    "a loss that another thread was told of": [put(0), flush(0.05, False), flush(1), audit(3, 0)],
    "the only copy was emptied": [*FLUSHED, fault("empty", 2, 3), audit(4, 0), audit(5, 0)],
    "an earlier delete may be made again": [delete(0), put(1), flush(2), audit(3, 0)],
    "a put that was cut short": [killed(put(0, took=3)), read(4)],
    "a put that was cut short after the delete": [
        *(killed(put(0, who="c", took=1.5)), delete(1), flush(2), read(3))
    ],
    "a flush that was cut short": [*MISSED[:-1], killed(flush(3)), *new_client_reads(6)],
    "a read that was cut short": [killed(read(0))],
    "a delete that was cut short": [*FLUSHED, killed(delete(2, who="c")), audit(3, 0)],
    "a deleted block in the near cache": [put(0), delete(1), flush(2), read(3, who=NEAR)],
    "a clear that the near cache has yet to get": [
        *MISSED[:2],
        clear(2, "kept"),
        read(6, who=NEAR),
    ],
    "a key that audits do not count": [*FLUSHED, Operation("audit", "the run", 2, 3, result={})],
    "copies came back": [*FLUSHED, audit(2, 2), fault("empty", 3, 4), audit(5, 2)],
}


@pytest.mark.parametrize(
    ("promise", "history"), [(name, each) for name, some in BROKEN.items() for each in some]
)
def test_a_broken_promise_is_found(promise, history):
    assert [violation.promise for violation in Checker(history).violations()] == [promise]


@pytest.mark.parametrize("name", ALLOWED)
def test_there_is_no_false_alarm(name):
    assert Checker(ALLOWED[name]).violations() == []


def test_a_failure_shows_only_the_operations_that_matter():
    noise = [put(0.5, "q", who="c"), read(2.5, None), fault("freeze", 8, 9)]
    checker = Checker([put(0), delete(1), flush(2), fault("kill", 3, 4), read(5), *noise])
    assert checker.explain(*checker.violations()).splitlines() == [
        "an acknowledged erasure was undone: k",
        "   0.000 to    0.100 s  a: put p -> True",
        "   1.000 to    1.100 s  a: delete -> True",
        "   2.000 to    2.100 s  a: flush -> True",
        "   3.000 to    4.000 s  x: kill",
        "   5.000 to    5.100 s  b: read -> p",
    ]


def test_a_writer_that_is_killed_in_mid_line_spoils_no_other(tmp_path):
    journal = Journal(tmp_path / "history")
    journal.add(put(0))
    journal.path.write_bytes(journal.path.read_bytes()[:-9])
    journal.add(flush(1))
    assert [operation.kind for operation in journal.read()] == ["flush"]


def test_counts_say_what_there_was_to_judge():
    counts = Checker([*MISSED, flush(6), read(0.5), clear(7, "failed")]).counts()
    assert counts["acknowledged delete"] == counts["erasure left as a hint"] == counts["hit"] == 1
    assert counts["kill"] == 1 and not counts["acknowledged clear"]
