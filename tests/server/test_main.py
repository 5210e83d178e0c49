import socket

import psutil
import pytest

from kvstore_client.local import LocalNode
from kvstore_server import settings
from kvstore_server.errors import SetupError
from tests.blocks import chain, figures
from tests.server.raw import refusal


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--rma", "1G"], "--rma"),
        (["--ram", "lots"], "bad --ram: 'lots' is not a size"),
        (["--ram", "900TB"], "is free on this host; lower --ram"),
        (["--socket", "/dev/null/socket"], "choose another --socket"),
    ],
)
def test_a_bad_flag_gets_one_line(flags, cause):
    assert cause in refusal(*flags)


def test_a_ulimit_below_the_arena_gets_one_line():
    assert "raise ulimit -f" in refusal(command=("prlimit", "--fsize=1000000", *LocalNode.command))


def test_one_port_for_two_lanes_gets_one_line():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    assert "with --tcp-port" in refusal(f"--listen=127.0.0.1:{port}", f"--tcp-port={port}")


def test_a_port_in_use_gets_one_line_and_no_drive_is_made(start_node, tmp_path):
    line = refusal("--listen", start_node().address, "--drive", f"{tmp_path}/new:8MiB")
    assert "already in use; choose another with --listen" in line
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"ram": "64"}, "is the unit missing"),
        ({"listen": "7400"}, "bad --listen: '7400' is not HOST:PORT"),
        ({"drive": ["/mnt/a"]}, "is not FOLDER:SIZE"),
        ({"drive": ["/mnt/a:3"]}, "outside a drive's range"),
        ({"drive": ["~no-such-user/a:1G"]}, "unknown home folder"),
        ({"drive_limit": "fast"}, "bad --drive-limit"),
        ({"drive_limit": "0"}, "leave it out"),
        ({"max_blocks": "0"}, "bad --max-blocks"),
    ],
)
def test_a_bad_setting_names_its_cause(flags, cause):
    with pytest.raises(SetupError, match=cause):
        settings.load(flags, None)


@pytest.mark.parametrize("rate", ["8Gbit/s", "8Gb/s", "8 Gbps", "1GB/s", "8000mbps", 10**9])
def test_a_rate_may_be_in_bits(rate):
    assert settings.load({"link_speed": rate}, None).link_speed == 10**9


def test_flags_beat_variables_which_beat_the_file(tmp_path, monkeypatch):
    config = tmp_path / "node.toml"
    text = '\ufeffRAM = "64 GiB"\r\n\r\nmax-blocks = 5\r\ntcp_port = 1\r\ndrive-limit = "200 MB/s"'
    config.write_bytes(text.encode())
    monkeypatch.setenv("KVSTORE_MAX_BLOCKS", "6")
    monkeypatch.setenv("KVSTORE_TCP_PORT", "2")
    monkeypatch.setenv("KVSTORE_DRIVE", "/mnt/a:1TB, /mnt/b:1G")
    loaded = settings.load({"tcp_port": "3"}, config)
    assert (loaded.ram, loaded.max_blocks, loaded.tcp_port) == (64 << 30, 6, 3)
    assert loaded.drive_limit == 200_000_000
    assert [(str(d.folder), d.size) for d in loaded.drive] == [
        ("/mnt/a", 10**12),
        ("/mnt/b", 1 << 30),
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("ram = 64G", "line 1"),
        ("rams = 1", "'rams' in .*no such setting"),
        ("ram = 1\nRAM = 2", "two spellings"),
    ],
)
def test_a_bad_config_file_names_its_cause(tmp_path, text, cause):
    (config := tmp_path / "node.toml").write_text(text)
    with pytest.raises(SetupError, match=cause):
        settings.load({}, config)


def test_it_listens_on_loopback_alone_by_default(start_node):
    assert settings.load({}, None).listen == "127.0.0.1:7400"
    listening = psutil.Process(start_node().process.pid).net_connections()
    assert {c.laddr.ip.removeprefix("::ffff:") for c in listening} == {"127.0.0.1"}


def test_sigterm_is_clean_with_clients_attached(tmp_path, connect, lane):
    path = tmp_path / "s"
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(path))
    with (
        open(tmp_path / "log", "wb") as log,
        LocalNode("--ram=4M", f"--socket={path}", log=log) as node,
    ):
        client = connect(node, lane=lane)
        client.put(chain(1), [b"x"])
        with client.view(chain(1)) as (view,):
            assert figures(client)["lane"] == lane
            assert node.stop() == 0
            assert view == b"x"
    assert not path.exists()
    assert (tmp_path / "log").read_text() == ""
