"""The record, the hints and the verdict, with no node around them."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvstore import cluster, protocol
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.deadline import Deadline
from kvstore_client.node.dialer import Dialer
from kvstore_client.node.remote import RemoteNode
from kvstore_server.cluster import hints
from kvstore_server.cluster.ledger import FILE, Ledger, Verdict
from tests.blocks import eventually

MEMBERS = st.builds(
    pb.ClusterMember,
    node_id=st.sampled_from("abc"),
    version=st.integers(0, 3),
    run_id=st.binary(max_size=1),
    left=st.booleans(),
)
RECORDS = st.builds(
    pb.ClusterRecord,
    members=st.lists(MEMBERS, max_size=4),
    replicas=st.integers(0, 3),
    replicas_version=st.integers(0, 2),
)


@given(st.lists(RECORDS, min_size=1, max_size=4), st.randoms())
def test_records_agree_in_whatever_order_they_meet(records, random):
    whole = cluster.merge(records)
    assert cluster.merge([whole, *records]) == whole
    assert cluster.merge(random.sample(records, len(records))) == whole
    gone = {entry.node_id for record in records for entry in record.members if entry.left}
    assert {entry.node_id for entry in whole.members if entry.left} == gone


def member(name, run=b"1", ledger=b"1", **fields):
    return pb.ClusterMember(node_id=name, run_id=run, ledger_id=ledger, **fields)


def restarted(ledger, key=None, hints_bytes=1 << 30):
    return Ledger([b"", b"{}", ledger.encode(hints_bytes)], key)


@pytest.fixture
def ledger():
    ledger = Ledger([], None)
    ledger.merge("a", pb.ClusterRecord(members=[*map(member, "abc"), member("n", near=True)]))
    ledger.confirm("a")
    return restarted(ledger)


@pytest.mark.parametrize(
    ("witnesses", "verdict"),
    [
        ([], Verdict.WAIT),
        ([member("a"), member("n"), member("stranger")], Verdict.WAIT),
        ([member("b")], Verdict.SERVE),
        ([member("b", run=b"2")], Verdict.WAIT),
        ([member("b", run=b"2"), member("c", run=b"2")], Verdict.SERVE),
        ([member("b", run=b"2"), member("c", b"2", b"2")], Verdict.SERVE),
        ([member("b", b"2", b"2"), member("c", b"2", b"2")], Verdict.DROP),
    ],
)
def test_the_verdict(ledger, witnesses, verdict):
    assert ledger.may_have_missed_erasures and ledger.verdict("a", witnesses) is verdict


def test_a_run_that_began_during_the_absence_never_becomes_a_witness(ledger):
    ledger.merge("a", pb.ClusterRecord(members=[member("a"), member("b", run=b"2", version=1)]))
    assert restarted(ledger).verdict("a", [member("b", run=b"2")]) is Verdict.WAIT


def test_a_node_with_a_new_id_drops_its_blocks(ledger):
    assert ledger.verdict("z", [member("b")]) is Verdict.DROP


def test_a_record_that_does_not_list_the_node_is_passed_over():
    ledger = Ledger([], None)
    ledger.merge("a", pb.ClusterRecord(members=map(member, "bc")))
    assert not ledger.record.members and not ledger.may_have_missed_erasures


def delete(number, keys=1):
    return pb.Hint(erasure_id=number.to_bytes(8), keys=number.to_bytes(16) * keys)


def listed(log, node_id):
    found, cursor = [], 0
    while True:
        page = log.page(node_id, cursor)
        assert page.ByteSize() < 1 << 20
        found += page.hints
        if not (cursor := page.cursor):
            return found


def test_hints_come_back_in_order_until_they_are_done():
    log, deletes = hints.HintLog(), [delete(number, 1000) for number in range(100)]
    for hint in deletes * 2:
        log.keep(hint, "ab")
    log.remove("a", [hint.erasure_id for hint in deletes[:90]])

    def also_for(other):
        return [pb.Hint(erasure_id=h.erasure_id, keys=h.keys, node_ids=other) for h in deletes[90:]]

    assert listed(log, "a") == also_for(["b"]) and listed(log, "b") == deletes[:90] + also_for(
        ["a"]
    )
    log.remove("a", [hint.erasure_id for hint in deletes])
    assert log.newest() == {"b": deletes[-1].erasure_id}


def test_only_the_node_that_is_too_far_behind_is_told_to_clear_everything():
    logs = hints.HintLog(), hints.HintLog()
    for log in logs:
        log.keep(delete(0), ["near", "far"])
        for number in range(1, 18):
            log.keep(delete(number, protocol.MAX_KEYS), ["far"])
        first, *later = listed(log, "far")
        assert listed(log, "near") == [delete(0)] and first.clear.everything and len(later) == 1
    assert listed(logs[0], "far") == listed(logs[1], "far")


def test_hints_that_do_not_fit_on_a_drive_are_saved_as_a_clear(ledger):
    ledger.hints.keep(delete(1, 1000), "b")
    assert listed(restarted(ledger).hints, "b") == [delete(1, 1000)]
    (hint,) = listed(restarted(ledger, hints_bytes=4096).hints, "b")
    assert hint.clear.everything and listed(ledger.hints, "b") == [delete(1, 1000)]


def test_the_file_is_encoded_once_for_all_drives(ledger):
    """With full hints, each encoding holds up the node for a fifth of a second."""
    first = ledger.encode(hints.MAX_BYTES)
    assert ledger.encode(2 * hints.MAX_BYTES) is first
    ledger.hints.keep(delete(1, 1), "b")
    assert ledger.encode(hints.MAX_BYTES) != first


def test_an_encrypted_ledger_shows_nothing_and_opens_only_with_its_key():
    ledger = Ledger([], key := bytes(32))
    ledger.merge("secret", pb.ClusterRecord(members=[member("secret")]))
    assert b"secret" not in ledger.encode(0) and restarted(ledger, key).record == ledger.record
    assert not restarted(ledger, b"x" * 32).record.members


def test_a_tenant_cannot_set_a_mode_by_carrying_one(start_node, secrets):
    def call(token, method, request):
        node = RemoteNode(started.address, Dialer(token=token))
        try:
            return node.call(method, request, Deadline(2))
        finally:
            node.close()

    def sync(token, *modes):
        return call(token, protocol.SYNC, pb.SyncRequest(modes=modes)).modes

    started = start_node(*secrets.tenants)
    call(f"a:{secrets.admin}", protocol.SET_MODE, pb.SetModeRequest(model="m", mode="off"))
    true = sync(secrets.a)
    forged = pb.SignedModes(settings=b'[["m","on",4000000000000000000]]', proofs=true.proofs)
    assert b'"off"' in true.settings and sync(secrets.a, forged) == true
    assert sync(secrets.b, true).settings == b"[]"


def test_a_hint_is_kept_for_a_member_that_this_node_has_yet_to_hear_of(ledger):
    ledger.keep_hints([pb.Hint(erasure_id=bytes(8), node_ids=["new"])])
    ledger.merge("a", pb.ClusterRecord(members=[member("a"), member("other")]))
    assert restarted(ledger).hints.count("new") == 1
    ledger.merge("a", pb.ClusterRecord(members=[member("a"), member("new", left=True)]))
    ledger.keep_hints([pb.Hint(erasure_id=bytes(8), node_ids=["new"])])
    assert not ledger.hints.newest()


def test_hints_are_kept_for_no_more_nodes_than_a_cluster_can_have(ledger):
    ledger.keep_hints([pb.Hint(erasure_id=bytes(8), node_ids=map(str, range(5000)))])
    ledger.keep_hints([pb.Hint(erasure_id=bytes(8), node_ids=["b"])])
    assert len(ledger.hints.newest()) == cluster.MAX_MEMBERS + 1 and ledger.hints.count("b")


def test_shrinking_reads_each_hint_a_few_times_however_many_nodes_lose_theirs(monkeypatch):
    class CountedEntry(hints._Entry):
        reads = 0

        def __iter__(self):
            CountedEntry.reads += 1
            return super().__iter__()

    monkeypatch.setattr(hints, "_Entry", CountedEntry)
    log, nodes = hints.HintLog(), [*map(str, range(200))]
    for number in range(10):
        log.keep(delete(number), nodes)
    small = log.within(100 * 100 * 7)
    assert CountedEntry.reads < 5 * 200 * 10
    assert 80 < sum(small.count(node) == 10 for node in nodes) < 100


def test_no_flipped_bit_changes_what_the_file_says(ledger):
    ledger.hints.keep(delete(1), "b")
    whole = ledger.encode(hints.MAX_BYTES)
    for at, byte in enumerate(whole):
        damaged = whole[:at] + bytes([byte ^ 1]) + whole[at + 1 :]
        assert not Ledger([damaged], None).record.members


def test_a_hint_for_an_id_that_no_node_can_have_is_refused(start_node):
    """Each such id would be in every Hello, which could then outgrow a message."""
    with contextlib.closing(RemoteNode(start_node().address, Dialer.of())) as node:
        for name, kept in ("x" * 128, True), ("\N{SNOWMAN}" * 128, False):
            request = pb.HintsRequest(keep=[pb.Hint(erasure_id=bytes(8), node_ids=[name])])
            assert (node.call(protocol.HINTS, request, Deadline(20)) is not None) is kept
        assert "longer than 128 bytes" in node.last_problem


def test_a_drive_epoch_is_told_once_it_could_be_saved(start_node, tmp_path):
    def sync(**fields):
        with contextlib.closing(RemoteNode(node.address, Dialer.of())) as remote:
            return remote.call(protocol.SYNC, pb.SyncRequest(**fields), Deadline(20)).hello

    node = start_node("--node-id=a", f"--drive={tmp_path}:32MiB")
    before = sync(record=pb.ClusterRecord(members=[member("a")])).drive_epochs
    node.stop()
    (obstacle := tmp_path / f"{FILE}.new").mkdir()
    node.start()
    assert sync().drive_epochs == before
    obstacle.rmdir()
    eventually(lambda: sync().drive_epochs != before, 10)
