"""An encrypted drive shows nothing, gives the exact bytes or a miss, and refuses another key."""

import contextlib
import os
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand

from kvstore.v1 import kvstore_pb2 as pb
from kvstore_server.errors import SetupError
from kvstore_server.flash.device import encrypted as encrypted_io
from kvstore_server.flash.device.pool import Pool
from kvstore_server.flash.format import layout
from kvstore_server.flash.format.cipher import Nonces
from kvstore_server.flash.format.keyfile import read_key
from kvstore_server.security.tenants import Share
from kvstore_server.settings import Settings
from kvstore_server.stores import open_stores
from tests.server.flash import test_limits
from tests.server.flash.blocks import KIB, MIB, blocks, hits, store, traces
from tests.server.flash.faulty import set_fault
from tests.server.flash.test_faults import flip
from tests.server.flash.test_format import CHAIN, CHAIN_SIZES, contents, patch, server
from tests.server.flash.test_limits import scatter
from tests.server.flash.test_restart import MIXED, flags

# Never write this file again. It has two 1 MiB drives under KEY that hold CHAIN, but for its last
# two blocks, which went while drive0 was away.
FIXTURE = Path(__file__).with_name("format-101.tar.xz")
KEY = bytes(range(32))
RECORD_BYTES = 128


@pytest.fixture
def key(tmp_path):
    (path := tmp_path / "at-rest.key").write_text(KEY.hex() + "\n")
    return path


@pytest.fixture
def encrypted(direct, key):
    return lambda *drives, **settings: direct(*drives, encryption_key=key, **settings)


@pytest.fixture
def archived(tmp_path):
    with tarfile.open(FIXTURE) as archive:
        archive.extractall(tmp_path, filter="data")


def places(node, keys):
    index = node.index
    return (index.flash[index.find(keys.digests)] + layout.HEADER_BYTES).tolist()


def test_blocks_come_back_and_the_files_show_nothing_of_them(served, key, folders):
    node = served(2, "4MiB", encryption_key=key)
    keys = store(node, "block", len(MIXED), MIXED)
    node.crash(drive=flags(folders[:1], "4MiB"))
    node.delete(gone := keys[:20])  # their keys go into the roster
    assert node.flush()
    assert not any(traces(folders, keys))
    model = keys.lineage["model"][:1].tobytes() + keys.lineage["salt"][:1].tobytes()
    assert model not in (folders[0] / layout.INDEX).read_bytes()
    node.crash(drive=flags(folders[:2], "4MiB"))
    assert hits(node, keys, MIXED) == [n >= len(gone) for n in range(len(keys))]


@pytest.mark.parametrize("size", [8 * MIB, 8 * MIB + 1])
def test_blocks_around_the_size_of_the_staging_buffer(served, key, size):
    node = served(1, "20MiB", ram="18MiB", encryption_key=key)
    keys = store(node, "block", 1, size)
    node.restart()
    assert all(hits(node, keys, size))


@pytest.mark.parametrize("size", [1, 512, 3000, 40_000, 300_001])
def test_a_changed_bit_or_swapped_blocks_give_misses(encrypted, folders, monkeypatch, size):
    monkeypatch.setattr(encrypted_io, "_STAGE_BYTES", 128 * KIB)
    # With a pool of their own, or a later test would read past the end of one of these stages.
    monkeypatch.setattr(encrypted_io, "_stages", Pool(encrypted_io._new_stage, 8))
    node = encrypted(1, "4MiB")
    keys = store(node, "block", 6, size)
    at, path = places(node, keys), folders[0] / layout.DATA
    node.stop()
    data = path.read_bytes()
    flip(path, at[0] + size - 1)
    if size > 1:  # two single bytes may be the same
        patch(path, at[2], data[at[3] :][:size])
        patch(path, at[3], data[at[2] :][:size])
    node.start()
    assert hits(node, keys, size) == [False, True, size == 1, size == 1, True, True]
    assert node.put(keys, blocks(keys, size)).all()
    node.restart()
    assert all(hits(node, keys, size))


def test_a_changed_bit_anywhere_in_a_record_costs_that_block(served, key, folders):
    node = served(1, "4MiB", encryption_key=key)
    keys = store(node, "block", 2 * RECORD_BYTES, 512)
    node.stop()
    for byte in range(RECORD_BYTES):
        flip(
            folders[0] / layout.INDEX,
            layout.record_position(2 * byte, RECORD_BYTES) + byte,
            byte % 8,
        )
    node.start()
    assert hits(node, keys, 512) == [n % 2 == 1 for n in range(len(keys))]


def test_a_bad_sector_costs_only_its_blocks(encrypted, folders):
    node = encrypted(1, "4MiB")
    keys = store(node, "block", 8, 4096)
    start = places(node, keys)[3]
    node.restart()
    set_fault(folders[0], bad=[layout.DATA, start, start + 1])
    assert hits(node, keys, 4096) == [n != 3 for n in range(8)]


@pytest.mark.parametrize("calls", range(0, 14, 2))
def test_a_power_cut_while_blocks_move_loses_none(encrypted, monkeypatch, calls):
    test_limits.test_a_power_cut_while_blocks_move_loses_none(encrypted, monkeypatch, calls)


def test_no_nonce_repeats_over_moves_crashes_and_a_restored_copy(encrypted, folders, monkeypatch):
    take, nonces = Nonces.take, []
    monkeypatch.setattr(Nonces, "take", lambda *a: nonces.append(take(*a)) or nonces[-1])
    node = encrypted(1, "4MiB", ram="1MiB")
    kept = scatter(node)
    shutil.copytree(folders[0], folders[1])
    for folder in folders[:2]:
        node.crash(drive=flags([folder], "4MiB"))
        before = places(node, kept)
        store(node, "large", 60, 40_000)
        assert places(node, kept) != before
        assert all(hits(node, kept, 512))
    assert len(np.unique(np.vstack(nonces), axis=0)) == sum(map(len, nonces)) > 12_000


def test_erasure_leaves_no_ciphertext(encrypted, folders):
    node = encrypted(1, "4MiB")
    keys = store(node, "block", len(MIXED), MIXED)
    node.delete(keys[::2])
    assert node.erase()
    node.crash()
    assert hits(node, keys, MIXED) == [n % 2 == 1 for n in range(len(keys))]
    node.delete(keys)
    assert node.erase()
    for name in layout.DATA, layout.INDEX:
        assert not (folders[0] / name).read_bytes()[layout.HEADER_BYTES :].strip(b"\0")


def test_format_101_opens(archived, encrypted):
    assert hits(node := encrypted(2, "1MiB"), CHAIN, CHAIN_SIZES) == [True] * 6 + [False] * 2
    slots = node.index.find(CHAIN.digests[:6])
    assert (node.index.lineage(slots) == CHAIN.lineage[:6]).all()
    assert not node.index.caches(slots).any()


def test_format_101_has_the_documented_layout(archived, folders):
    def derive(key, info):
        return HKDFExpand(SHA256(), 32, b"kvstore " + info).derive(key)

    index, data = ((folders[0] / name).read_bytes() for name in (layout.INDEX, layout.DATA))
    tenant, drive_id = derive(KEY, b"tenant default"), index[16:32]
    assert index[8:12] == (101).to_bytes(4, "little")
    assert drive_id[8:] == derive(tenant, b"id " + drive_id[:8])[:8]
    row = index[4096:][:RECORD_BYTES]
    record = AESGCM(derive(tenant, b"records " + drive_id)).decrypt(row[:12], row[12:], None)
    size, offset = (int.from_bytes(field, "little") for field in (record[56:60], record[64:72]))
    hidden = data[4096 + offset :][:size] + record[84:]
    payload = AESGCM(derive(tenant, b"payloads " + drive_id)).decrypt(record[72:84], hidden, None)
    assert (record[8:24], payload) == (CHAIN[0], blocks(CHAIN, CHAIN_SIZES)[0])


@pytest.mark.parametrize(
    ("first", "then", "message"),
    [("1", "2", "with another key"), ("1", "", "it is encrypted"), ("", "1", "is not encrypted")],
)
def test_another_key_is_refused_and_no_drive_is_changed(direct, folders, key, first, then, message):
    def using(digit):
        key.write_text(digit * 64)
        return {"encryption_key": key if digit else None}

    node = direct(1, "1MiB", **using(first))
    keys = store(node, "block", 4, 40_000)
    node.stop()
    before = contents(folders[0])
    with pytest.raises(SetupError, match=message):
        node.start(drive=flags([folders[1], folders[0]], "2MiB"), **using(then))
    assert (contents(folders[0]), folders[1].exists()) == (before, False)
    node.start(drive=flags(folders[:1], "1MiB"), **using(first))
    assert all(hits(node, keys, 40_000))


def test_a_folder_is_refused_to_another_tenant_before_any_is_made(encrypted, folders, key):
    node = encrypted(1, "1MiB")
    node.stop()
    shares = {
        name: Share(Settings(ram="1MiB", drive=[drive], encryption_key=key))
        for name, drive in {"new": f"{folders[1]}:1MiB", "thief": f"{folders[0]}:8MiB"}.items()
    }
    with pytest.raises(SetupError, match="for another tenant"):
        node.run(
            contextlib.AsyncExitStack().enter_async_context(
                open_stores(shares, pb.HelloReply(), list)
            )
        )
    assert not folders[1].exists()


def test_the_command_serves_checks_and_refuses(start_node, connect, drives, folders, key):
    node = start_node(*drives(1, "4MiB"), "--encryption-key", key)
    keys = store(connect(node), "block", 8, 100_000)
    node.kill()
    node.start()
    assert all(hits(connect(node), keys, 100_000))
    node.stop()
    flip(folders[0] / layout.DATA, layout.HEADER_BYTES + 150_000)
    result = server("--check", *drives(1), f"--encryption-key={key}")
    assert (result.returncode, ", 1 damaged" in result.stdout) == (1, True)
    result = server(*drives(1))
    [line] = result.stderr.splitlines()
    assert (result.returncode, "give its key with --encryption-key" in line) == (2, True)


@pytest.mark.parametrize("text", ["{}", "\ufeff{}\r\n", " {} \n\n"])
def test_a_key_file_as_people_save_it(key, text):
    key.write_text(text.format(KEY.hex().upper()), "utf-8")
    assert read_key(key) == KEY


def test_a_key_may_come_through_a_pipe(direct):
    reader, writer = os.pipe()
    with open(reader), open(writer, "w") as pipe:
        pipe.write(KEY.hex())
        pipe.close()
        assert direct(2, "1MiB", encryption_key=f"/dev/fd/{reader}").flush()


@pytest.mark.parametrize("raw", [b"", b"ab" * 31, b"ab" * 33, b"xy" * 32, b"\xab" * 32])
def test_a_bad_key_file_is_refused_without_being_shown(key, raw):
    key.write_bytes(raw)
    with pytest.raises(SetupError, match="must hold 64 hex digits") as refusal:
        read_key(key)
    assert "abab" not in str(refusal.value)
    with pytest.raises(SetupError, match=r"cannot read --encryption-key .*No such file"):
        read_key(key.with_name("missing"))
