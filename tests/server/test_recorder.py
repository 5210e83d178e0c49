import numpy as np

from kvstore.events import Kind, take_events
from kvstore.keys import fingerprints
from kvstore.protocol import MAX_KEYS, TRACE_LEASE_S
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_server.store.recorder import Recorder
from tests.blocks import chain

BEGIN = pb.TraceRequest(trace_id=b"mine")


def test_it_is_on_only_while_someone_reads():
    now = 0.0
    recorder = Recorder(lambda: now, lambda: now)
    assert not recorder.on
    first = recorder.read(BEGIN)
    recorder.note_match(chain(2).digests, 1)
    now += TRACE_LEASE_S
    recorder.tick()
    assert recorder.on and recorder.read(pb.TraceRequest(trace_id=b"another")).busy
    now += 1
    recorder.tick()
    assert not recorder.on
    second = recorder.read(BEGIN)
    assert second.log_id != first.log_id and not second.events


def test_a_lost_reply_loses_no_event_and_pages_may_cut_one():
    recorder, keys = Recorder(float, float), chain(MAX_KEYS)
    log_id = recorder.read(BEGIN).log_id
    for hits in range(3):
        recorder.note_match(keys.digests, hits)
    log, offset, events = bytearray(), 0, []
    for more in True, False:
        request = pb.TraceRequest(trace_id=b"mine", log_id=log_id, offset=offset)
        reply = recorder.read(request)
        assert reply == recorder.read(request) and reply.more == more
        log, offset = log + reply.events, offset + len(reply.events)
        events += take_events(log)
    assert [event.hits for event in events] == [0, 1, 2] and not log
    assert all((event.keys == fingerprints(keys.digests)).all() for event in events)


def test_only_stored_blocks_and_reports_of_this_trace_are_noted():
    recorder, keys = Recorder(float, lambda: 100.0), chain(3)
    recorder.take_report(pb.TracedMatch(keys=bytes(keys), traced_at=100))
    recorder.read(BEGIN)
    for stored in [False, True, True], [False] * 3:
        recorder.note_put(keys, np.full(3, 512), np.array(stored))
    for traced_at in 99, 100, 101, np.nan:
        recorder.take_report(pb.TracedMatch(keys=bytes(keys), traced_at=traced_at))
    put, match = take_events(bytearray(recorder.read(BEGIN).events))
    first, *rest = fingerprints(keys.digests).tolist()
    assert (put.kind, put.keys.tolist(), put.parent, put.block_bytes) == (
        Kind.PUT,
        rest,
        first,
        512,
    )
    assert (match.kind, match.time) == (Kind.MATCH, 100)
