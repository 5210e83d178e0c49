"""A lower limit drops stored blocks only if the start says that it may."""

import pytest

from kvstore_server.errors import SetupError
from kvstore_server.flash import shrinking
from kvstore_server.flash.format import layout
from tests.server.flash.blocks import KIB, MIB, hits, store
from tests.server.flash.test_format import contents, patch, server
from tests.server.flash.test_restart import flags

SIZES = [2 * MIB] + [64 * KIB] * 99


@pytest.mark.parametrize("noted", [True, False])
@pytest.mark.parametrize("setting", ["drive", "ram", "max_blocks"])
def test_a_slip_is_refused_and_changes_nothing(direct, folders, setting, noted):
    node = direct(2, "8MiB")
    keys, right = store(node, "block", len(SIZES), SIZES), dict(node.settings)
    node.stop()
    for folder in [] if noted else folders[:2]:  # as 0.2.0 leaves it
        patch(folder / layout.INDEX, layout.LIMITS_OFFSET, bytes(512))
    before = list(map(contents, folders[:2]))
    slip, words = {
        "drive": (
            [*flags(folders[2:3]), *flags(folders[:1]), *flags(folders[1:2], "2MiB")],
            "drive1' holds .* within a size of 2.0 MiB" + "; it had 8.0 MiB" * noted,
        ),
        "ram": ("1MiB", "a block of 2.0 MiB, which does not fit in 1.0 MiB of --ram"),
        "max_blocks": (99, "100 blocks, and the index has room for 99, by --max-blocks"),
    }[setting]
    with pytest.raises(SetupError, match=f"{words}.*--allow-shrink"):
        node.start(**{setting: slip})
    assert list(map(contents, folders[:2])) == before and not folders[2].exists()
    assert all(hits(node.start(**right), keys, SIZES))

    node.restart(**{setting: slip}, allow_shrink=True)
    assert 0 < (kept := node.contains(keys)).sum() < len(keys)
    node.restart(allow_shrink=False)
    assert hits(node, keys, SIZES) == kept.tolist()


def test_lower_limits_that_drop_nothing_need_no_word(direct, folders):
    node = direct(2)
    keys = store(node, "block", 20, 64 * KIB)
    node.restart(drive=flags(folders[:2], "2MiB"), ram="1MiB", max_blocks=20)
    assert all(hits(node, keys, 64 * KIB))


def test_more_records_than_a_drives_smaller_index_takes_are_refused(direct, folders):
    node = direct(1, "8MiB")
    store(node, "tiny", 8000, 1)
    with pytest.raises(SetupError, match="--allow-shrink"):
        node.restart(drive=flags(folders[:1], "1MiB"))


def test_the_same_limits_always_start_and_need_no_survey(direct, folders, monkeypatch):
    node = direct(2, max_blocks=20)
    store(node, "old", 20, 64 * KIB)
    node.restart(drive=flags(folders[:1]))
    store(node, "new", 10, 64 * KIB)
    monkeypatch.delattr(shrinking, "_survey")
    node.restart(drive=flags(folders[:2]))
    assert node.index.count == 20


def test_a_new_tenant_may_not_squeeze_out_the_blocks_of_another(direct, folders, tmp_path):
    node = direct(1, "4MiB")
    store(node, "block", 48, 64 * KIB)
    node.stop()
    (file := tmp_path / "tenants").write_text("tenants.default.token = 'a'\ntenants.b.token = 'b'")
    result = server(f"--drive={folders[0]}:4MiB", f"--tenants={file}")
    assert result.returncode == 2 and not (folders[0] / "tenants").exists()
    assert "of tenant default" in result.stderr and "--allow-shrink" in result.stderr
