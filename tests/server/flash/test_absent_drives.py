"""A drive that returns drops what was erased meanwhile, once, and keeps the rest."""

import os

import numpy as np
import pytest

from kvstore import Keys
from kvstore.names import UNKNOWN, tag
from kvstore_server.flash.format.roster import EVERYTHING, Missed, Roster
from tests.blocks import chain
from tests.server.flash.blocks import KIB, blocks, hits, store, traces
from tests.server.flash.test_erasure import wait_for_erasure
from tests.server.flash.test_restart import flags
from tests.server.test_erasure import clear

SIZE = 64 * KIB


def only(folders, *numbers):
    return flags([folders[number] for number in numbers], "4MiB")


def put(node, keys, writer="good"):
    assert node.run(node.write(keys, blocks(keys, SIZE), writer=tag(writer))).all()
    assert node.flush()
    return keys


@pytest.mark.parametrize("kind", ["models", "salts", "writers"])
def test_a_clear_that_matches_nothing_costs_an_absent_drive_nothing(direct, folders, kind):
    node = direct(2, "4MiB")
    keys = put(node, chain(8, "kept"))
    node.restart(drive=only(folders, 0))
    assert clear(node, **{kind: [tag("a slip")]}).erased
    node.crash(drive=only(folders, 0, 1))
    assert all(hits(node, keys, SIZE))


@pytest.mark.parametrize("encrypted", [False, True])
def test_an_absent_drive_erases_just_what_was_cleared(direct, folders, tmp_path, encrypted):
    (key := tmp_path / "key").write_text("ab" * 32)
    node = direct(2, "4MiB", encryption_key=key if encrypted else None)
    kept, *gone = (put(node, chain(4, salt)) for salt in ("kept", "first", "second", "deleted"))
    node.restart(drive=only(folders, 0))
    node.delete(gone[2])
    for salt in "first", "second":
        assert clear(node, salts=[tag(salt)]).erased
        node.crash()
    node.restart(drive=only(folders, 1, 0))
    wait_for_erasure(node)
    assert all(hits(node, kept, SIZE)) and not node.contains(Keys.join(gone)).any()
    assert not any(traces(folders, Keys.join(gone)))


def test_blocks_in_doubt_go_from_an_absent_drive(direct, folders):
    node = direct(1, "4MiB")
    (opaque := chain(2, "opaque")).lineage["salt"] = UNKNOWN
    put(node, opaque)
    put(node, (prompt := chain(3, "prompt")))
    node.restart(drive=only(folders, 0, 1))
    node.restart(drive=only(folders, 1))
    assert not clear(node, salts=[tag("customer")]).opaque_models
    clear(node, writers=[tag("faulty")], absent_followers=True)
    node.restart(drive=only(folders, 0, 1))
    assert node.contains(opaque + prompt).tolist() == [False, False, True, False, False]


@pytest.mark.parametrize("clearing", [False, True])
def test_an_old_list_on_a_third_drive_is_not_applied_again(direct, folders, clearing):
    node = direct(3, "4MiB")
    keys = store(node, "block", 12, SIZE)
    node.restart(drive=only(folders, 0, 1))
    clear(node, everything=True) if clearing else node.delete(keys)
    node.restart(drive=only(folders, 0, 2))  # the second keeps the list that the third now applies
    assert not node.contains(keys).any()
    put(node, keys)
    node.restart(drive=only(folders, 0, 1, 2))
    assert all(hits(node, keys, SIZE))


@pytest.mark.parametrize("clearing", [False, True])
def test_a_stale_drive_that_starts_alone_is_emptied_once(direct, folders, state_folder, clearing):
    node = direct(2, "4MiB")
    keys, notes = put(node, chain(8, "gone")), f"*/{node.drives[1].files.id.hex()}.*"
    node.restart(drive=only(folders, 0))
    clear(node, salts=[tag("gone")]) if clearing else node.delete(keys)
    assert node.flush() and any(state_folder.glob(notes))
    node.crash(drive=only(folders, 1))
    wait_for_erasure(node)
    assert not node.contains(keys).any() and not any(traces(folders[1:2], keys))
    new = put(node, chain(4, "new"))
    node.crash()
    assert all(hits(node, new, SIZE)) and not any(state_folder.glob(notes))


def test_a_stale_drive_does_not_vouch_for_another(direct, folders):
    node = direct(3, "4MiB")
    keys = store(node, "block", 12, SIZE)
    node.restart(drive=only(folders, 0, 1))
    node.delete(keys[:1])
    assert node.flush()
    node.call(node.drives[1].fail, "a test")  # with only the first delete in its list for the third
    node.delete(keys)
    assert node.flush()
    node.restart(drive=only(folders, 1))
    node.restart(drive=only(folders, 1, 2))
    assert not node.contains(keys).any()


def test_a_host_with_no_folder_for_notes_still_erases(direct, folders, monkeypatch, caplog):
    monkeypatch.setenv("XDG_STATE_HOME", os.devnull)
    node = direct(2, "4MiB")
    keys = store(node, "block", 8, SIZE)
    node.restart(drive=only(folders, 0))
    node.delete(keys[:4])
    assert node.flush() and "set XDG_STATE_HOME" in caplog.text
    node.restart(drive=only(folders, 0, 1))
    assert hits(node, keys, SIZE) == [False] * 4 + [True] * 4


def test_no_order_of_drives_loses_a_delete():
    """Each round, some drives start together and delete a key. All three then meet."""
    ids, chance = [bytes([n]) * 16 for n in (1, 2, 3)], np.random.default_rng(0)
    for _ in range(40):
        saved, holds = dict.fromkeys(ids, b""), {drive: set(range(8)) for drive in ids}
        picks = ([ids[n] for n in chance.choice(3, 2).tolist()] for _ in range(6))
        for key, present in enumerate([ids, *picks, ids]):
            roster = Roster(4096)
            for drive in present:
                roster.merge(saved[drive], drive)
            for drive in present:
                owed = roster.owed(drive)
                holds[drive] -= {key, *(range(key) if owed == EVERYTHING else owed.prints.tolist())}
                roster.caught_up(drive)
            roster.note(
                EVERYTHING if chance.random() < 0.2 else Missed(np.uint64(key).tobytes()), present
            )
            saved |= dict.fromkeys(present, roster.encode())
        assert not any(holds.values())
