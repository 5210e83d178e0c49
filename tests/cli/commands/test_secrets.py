import json
import stat

import pytest

from tests.blocks import chain, contents, holds


def test_secrets_are_private_and_never_replaced_or_printed(invoke, tmp_path):
    folder = tmp_path / "with space"
    result = invoke("secrets", folder, "--host", "10.1.2.3", "--host", "*.kv.example")
    assert f"--tls-cert '{folder}/node.pem' --tls-key '{folder}/node.key'" in result.output
    made = {path: path.read_text() for path in folder.iterdir()}
    for path, text in made.items():
        assert path.suffix == ".pem" or stat.S_IMODE(path.stat().st_mode) == 0o600
        assert text.strip() not in result.output
    assert "exists; choose another folder" in str(invoke("secrets", folder).exception)
    assert made == {path: path.read_text() for path in folder.iterdir()}


@pytest.mark.parametrize("flag", ["--host=node:7400", "--tenant=../a", "--tenant=admin"])
def test_a_bad_name_is_refused_before_anything_is_written(invoke, tmp_path, flag):
    assert invoke("secrets", tmp_path, flag).exit_code == 2
    assert not list(tmp_path.iterdir())


def test_a_drain_needs_the_admin_token_and_moves_every_tenant(
    invoke, start_node, connect, secrets, monkeypatch
):
    leaving, staying = (start_node("--ram=8MiB", *secrets.tenants, *secrets.tls) for _ in "ab")
    monkeypatch.setenv("KVSTORE_CA", str(secrets.ca))
    keys, blocks = chain(4), {secrets.a: contents(4, 999), secrets.b: contents(4, 999, 1)}
    for token in blocks:
        assert connect(leaving, token=token).put(keys, blocks[token]).all()
    command = "drain", leaving.address, f"--target={leaving.address},{staying.address}", "--json"
    monkeypatch.setenv("KVSTORE_TOKEN", secrets.a)
    assert "needs the admin token" in str(invoke(*command).exception)
    monkeypatch.setenv("KVSTORE_TOKEN", secrets.admin)
    assert json.loads(invoke(*command).stdout)["copied_blocks"] == 8
    for token in blocks:
        assert holds(connect(staying, token=token), keys, blocks[token]).all()
