import numpy as np

from kvstore.events import Kind, pack, unpack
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
    assert second.log_id != first.log_id and not second.pages


def test_a_lost_reply_loses_no_event():
    recorder, keys = Recorder(float, float), chain(MAX_KEYS)
    log_id = recorder.read(BEGIN).log_id
    for hits in range(5):
        recorder.note_match(keys.digests, hits)
    pages = []
    for more in True, False:
        request = pb.TraceRequest(trace_id=b"mine", log_id=log_id, received=len(pages))
        reply = recorder.read(request)
        assert reply == recorder.read(request) and reply.more == more
        pages += reply.pages
    events = [event for page in pages for event in unpack(page)]
    assert [event.hits for event in events] == [0, 1, 2, 3, 4]
    assert all((event.keys == fingerprints(keys.digests)).all() for event in events)


def test_only_stored_blocks_are_noted():
    recorder, keys = Recorder(float, float), chain(3)
    recorder.read(BEGIN)
    for stored in [False, True, True], [False] * 3:
        recorder.note_put(keys, np.full(3, 512), np.array(stored))
    ((put,),) = map(unpack, recorder.read(BEGIN).pages)
    first, *rest = fingerprints(keys.digests).tolist()
    assert (put.kind, put.parent, put.block_bytes) == (Kind.PUT, first, 512)
    assert put.keys.tolist() == rest


def test_a_malformed_page_has_no_events():
    page = pack([(chain(2).digests, Kind.MATCH, 1.0, 1, 0, 0, 0)])
    assert len(unpack(page)) == 1
    assert not any(unpack(page[:length]) for length in range(len(page)))
    assert not unpack(page + bytes(8))
