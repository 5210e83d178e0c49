"""A damaged or forged drive is refused or opens. Then it gives no wrong block, and still works."""

import contextlib
import functools
import tempfile
import time
from pathlib import Path

import numpy as np

from kvstore import checksums
from kvstore_server.erasure import state_file
from kvstore_server.errors import SetupError
from kvstore_server.flash.check import check
from kvstore_server.flash.format import layout
from kvstore_server.flash.format.keyfile import tenant_key
from tests.fuzz.choices import KEYS, SIZES, Choices
from tests.server.flash.blocks import blocks, hits, store
from tests.server.flash.direct import Direct

_KEY = bytes(32)


@contextlib.contextmanager
def _node(encrypted):
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "drive")).mkdir()
        (key := Path(scratch, "key")).write_text(_KEY.hex())
        settings = {"drive": [f"{folder}:1MiB"], "encryption_key": key if encrypted else None}
        with contextlib.closing(Direct(ram="1MiB", max_blocks=64, **settings)) as node:
            yield node, folder


@functools.cache
def _healthy(encrypted):
    with _node(encrypted) as (node, folder):
        assert node.start().put(KEYS, blocks(KEYS, SIZES)).all()
        node.stop()
        return {path.name: path.read_bytes() for path in folder.iterdir()}


def _overwrite(choices, files):
    file = files[choices.pick(layout.FILES)]
    at = choices.pick([0, 512, 1024, layout.HEADER_BYTES]) + choices.below(1024)
    file[at : at + len(blob)] = (blob := choices.blob())


def _cut(choices, files):
    del files[choices.pick(layout.FILES)][choices.below(choices.pick([64, 5000, 1 << 17])) :]


def _forge_label(choices, files):
    version = choices.pick([layout.VERSION, layout.ENCRYPTED_VERSION, choices.number(32)])
    label = layout.with_check(layout.LABEL.pack(layout.MAGIC, version, choices.take(16)))
    files[choices.pick(layout.FILES)][: len(label)] = label


def _forge_wear(choices, files):
    day = choices.pick([int(time.time()) // 86_400, choices.number(64)])
    wear = layout.with_check(layout.WEAR.pack(day, choices.number(64)))
    files[layout.INDEX][layout.WEAR_OFFSET : layout.WEAR_OFFSET + len(wear)] = wear


def _forge_record(choices, files):
    """Copies a record to some place, with one of its words changed and a check to match."""
    source, target = (layout.record_position(choices.below(12)) for _ in range(2))
    raw = files[layout.INDEX][source:][: layout.RECORD.itemsize].ljust(layout.RECORD.itemsize)
    words = np.frombuffer(raw, choices.pick(["<u4", "<u8"]))
    words[choices.below(len(words))] = choices.number(8 * words.itemsize)
    record = np.frombuffer(raw, layout.RECORD)
    record["check"] = layout.record_checks(record)
    files[layout.INDEX][target : target + len(raw)] = raw


def _forge_roster(choices, files):
    drive_id = choices.pick([files[layout.ROSTER][16:32], choices.take(16)])
    body = drive_id + choices.number(64).to_bytes(8, "little") + choices.spoil(KEYS[0])
    raw = layout.with_check(layout.ROSTER_LENGTH.pack(len(body)) + body)
    files[layout.ROSTER][layout.HEADER_BYTES : layout.HEADER_BYTES + len(raw)] = raw


def _forge_notes(choices, files):
    files[state_file.FILE] = choices.spoil(b'{"modes": [], "names": ["flash", "#1"]}')


_HARMS = _overwrite, _cut, _forge_label, _forge_wear, _forge_record, _forge_roster, _forge_notes


def run(data):
    choices = Choices(data)
    encrypted = choices.below(4) == 3
    files = {name: bytearray(raw) for name, raw in _healthy(encrypted).items()}
    for _ in range(1 + choices.below(6)):
        choices.pick(_HARMS)(choices, files)
    with _node(encrypted) as (node, folder):
        for name, raw in files.items():
            (folder / name).write_bytes(raw)
        with contextlib.suppress(SetupError):
            check(folder, tenant_key(_KEY, "default") if encrypted else None)
        try:
            node.start()
        except SetupError:
            assert {name: (folder / name).read_bytes() for name in files} == files
            return
        _assert_no_wrong_block(node, encrypted)
        node.drives[0].stats()
        new = store(node, "new", len(SIZES), SIZES)
        assert node.erase()
        node.restart()
        assert all(hits(node, new, SIZES))


def _assert_no_wrong_block(node, encrypted):
    """On a plain drive, it is the client's checksum that stops a wrong one."""
    index = node.index
    kept = index.checksum[index.find(KEYS.digests)].tolist()
    for key, got, right, checksum in zip(
        KEYS, node.get(KEYS), blocks(KEYS, SIZES), kept, strict=True
    ):
        if got not in (None, right):
            assert not encrypted
            assert checksums.checksum_one(key, got) != checksum
