from kvstore_cli import output
from kvstore_cli.commands import demo


def test_chats_move_between_workers_through_both_drives(kvstore, capsys):
    report = kvstore.report("demo")
    assert not kvstore.leftovers()
    assert (report["wrong_blocks"], report["problems"]) == (0, {})
    assert 0 < report["blocks_from_other_worker"] < report["hit_blocks"] < report["blocks"]
    hits = [tier["hit_blocks"] for tier in report["tiers"].values()]
    assert all(hits) and sum(hits) == report["hit_blocks"]
    assert [drive["read_bytes"] > 0 for drive in report["drives"]] == [True, True]

    output.emit(report, demo._render, as_json=False)
    assert f"{report['hit_blocks']:,} of {report['blocks']:,}" in capsys.readouterr().out


def test_an_unusable_scratch_folder_is_named(invoke, tmp_path):
    result = invoke("demo", "--scratch", tmp_path / "absent")
    assert "absent': No such file or directory; choose another" in str(result.exception)
