"""Listening beyond loopback, in a network of the test's own that has nothing else."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from kvstore_client.local import LocalNode
from tests.server.raw import refusal

ALONE = "unshare", "--map-root-user", "--net"
EVERYWHERE = "--listen=0.0.0.0:7400"


class Isolated(LocalNode):
    command = (*ALONE, *LocalNode.command)


def test_each_protection_is_waived_by_its_own_flag(secrets):
    for flags, lacking in (
        ([], "tokens and TLS"),
        (secrets.tls, "tokens"),
        (["--allow-unauthenticated"], "TLS"),
        ([*secrets.tenants, "--allow-unauthenticated"], "TLS"),
    ):
        assert f"so it needs {lacking}." in refusal(EVERYWHERE, *flags, command=Isolated.command)


@pytest.mark.parametrize("way", ["secure", "waived"])
def test_the_refusal_says_what_works(tmp_path, monkeypatch, way):
    monkeypatch.chdir(tmp_path)
    make, secure, waived = re.findall("`(.*?)`", refusal(EVERYWHERE, command=Isolated.command))
    name, *arguments = shlex.split(make)
    subprocess.run([Path(sys.executable).with_name(name), *arguments], check=True)
    flags = secure if way == "secure" else waived
    with Isolated(EVERYWHERE, "--ram=4MiB", *flags.split()) as node:
        assert node.address == "0.0.0.0:7400"
