import json
import logging
import os
import pty
from datetime import datetime

from kvstore_client.local import LocalNode
from kvstore_server.monitoring.logs import RateLimit
from tests.blocks import KIB, chain, contents, eventually, holds
from tests.server.transport.test_lanes import lane_socket

ODD_NAME = '"a\n\x1b[2J'


def test_json_lines_that_are_quiet_and_cannot_be_flooded(tmp_path, connect):
    def lines():
        return [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]

    flags = "--ram=8MiB", f"--drive={tmp_path}/{ODD_NAME}:8MiB", "--log-level=info", "--headroom=1"
    with open(tmp_path / "log", "wb") as log, LocalNode(*flags, log=log) as node:
        at_start = lines()
        assert (at_start[-1]["level"], at_start[-1]["state"]) == ("INFO", "serving")
        assert datetime.fromisoformat(at_start[-1]["time"]).tzinfo

        with connect(node) as client:
            for turn in range(32):
                keys, blocks = chain(8, turn), contents(8, 64 * KIB)
                assert client.put(keys, blocks).all() and holds(client, keys, blocks).any()
        assert lines() == at_start

        for _ in range(50):
            with lane_socket(node) as sock:
                sock.sendall(b"not a frame")
                sock.recv(1024)
        assert 1 <= len(lines()) - len(at_start) <= 15

        (tmp_path / ODD_NAME / "kvstore.data").unlink()
        (error,) = eventually(lambda: [line for line in lines() if line["level"] == "ERROR"])
        assert "has been removed" in error["message"] and repr(ODD_NAME)[1:] in error["message"]


def test_a_terminal_gets_plain_text():
    screen, terminal = pty.openpty()
    with open(terminal, "wb") as log, LocalNode("--ram=8MiB", "--log-level=info", log=log):
        text = ""
        while "serving" not in text:
            text += os.read(screen, 4096).decode()
    os.close(screen)
    assert " INFO the node is serving" in text and "{" not in text


def test_the_limit_is_for_each_line_of_code_and_says_what_it_dropped():
    def record(line=1, level=logging.WARNING):
        return logging.LogRecord("test", level, "file.py", line, "message", (), None)

    now = 0
    limit = RateLimit(lambda: now)
    assert sum(limit.filter(record()) for _ in range(100)) == 5
    assert limit.filter(record(line=2)) and limit.filter(record(level=logging.ERROR))
    now = 10
    first, second = record(), record()
    assert limit.filter(first) and limit.filter(second)
    assert first.suppressed == 95 and not hasattr(second, "suppressed")
