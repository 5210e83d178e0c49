import json


def by_check(report):
    return {finding["check"]: finding for finding in report["findings"]}


def contents(folder):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.iterdir()}


def test_it_takes_the_nodes_settings_and_makes_nothing(kvstore, tmp_path):
    drive = kvstore.scratch / "not/yet"
    (tmp_path / "node.toml").write_text(f'ram = "1PiB"\ndrive = ["{drive}:8MiB"]\n')
    report = kvstore.report("doctor", "--config", tmp_path / "node.toml", KVSTORE_RAM="32M")
    checks = by_check(report)
    assert report["ready"]
    assert {"memory", "huge pages", "open files", "kernel AIO", "link", "NUMA"} < checks.keys()
    assert "--ram 32.0 MiB" in checks["memory"]["found"]
    figures = checks[f"drive {drive}"]["figures"]
    assert figures["sample_bytes"] == 8 << 20 and figures["read_bytes_per_s"] > 0
    assert kvstore.leftovers() == []


def test_it_leaves_a_nodes_drive_as_it_is(kvstore, start_node, tmp_path):
    folder = tmp_path / "drive"
    flags = "--ram=16MiB", f"--drive={folder}:8MiB"
    node = start_node(*flags)
    assert "not timed" in by_check(kvstore.report("doctor", *flags))[f"drive {folder}"]["found"]
    node.stop()
    before = contents(folder)
    assert "O_DIRECT works" in json.dumps(kvstore.report("doctor", *flags))
    assert contents(folder) == before


def test_it_fails_and_says_what_to_change(kvstore, tmp_path):
    result = kvstore.run("doctor", "--ram=1PiB", f"--drive={tmp_path}/[red]:200TB", COLUMNS="400")
    assert result.returncode == 1
    for expected in "lower --ram", "free some space", "/[red]", "would fail":
        assert expected in result.stdout
