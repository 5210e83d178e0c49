import configparser
import re
import shlex
import shutil
import subprocess
import tomllib
from dataclasses import replace

import psutil
import pytest

from tests.deploy.containers import Container, eventually, owned
from tests.deploy.images import DOCKER

UNIT, CONFIG = DOCKER / "systemd/kvstore.service", DOCKER / "systemd/node.toml"
USER = 990


@pytest.fixture(scope="module")
def service():
    unit = configparser.ConfigParser()
    unit.read(UNIT)
    return unit["Service"]


@pytest.fixture
def host(image, network, service, tmp_path):
    """The image has the program where the unit expects it."""
    folders = {
        "/etc/kvstore": owned(tmp_path / "config", USER),
        f"/var/lib/{service['StateDirectory']}": owned(tmp_path / "state", USER),
        "/run": owned(tmp_path / "rest-of-run"),
        f"/run/{service['RuntimeDirectory']}": owned(tmp_path / "run", USER),
        "/tmp": owned(tmp_path / "tmp", mode=0o1777),
    }
    mounts = [(source, target, False) for target, source in folders.items()]
    environment = {"PATH": image.environment["PATH"]}
    return Container(network, network.add_host(), image.root, USER, environment, mounts)


def allowed_calls(group):
    listing = subprocess.check_output(["systemd-analyze", "syscall-filter", group], text=True)
    names = re.findall(r"^ +([@\w-]+)$", listing, re.MULTILINE)
    return set().union(*(allowed_calls(name) if name[0] == "@" else {name} for name in names))


def test_systemd_finds_nothing_wrong(host, tmp_path):
    shutil.copy(UNIT, tmp_path / "tmp")
    result = replace(host, user=0).attempt("systemd-analyze", "verify", f"/tmp/{UNIT.name}")
    assert (result.returncode, result.stdout + result.stderr) == (0, "")


SHARDS = {"KVSTORE_SHARDS": "2", "KVSTORE_DRIVE": "/var/lib/kvstore/0:1GiB,/var/lib/kvstore/1:1GiB"}


@pytest.mark.parametrize("settings", [{}, SHARDS], ids=["one process", "shards"])
def test_its_command_serves_within_its_filters(host, service, engine, tmp_path, settings):
    shutil.copy(CONFIG, tmp_path / "config")
    host.run("kvstore", "secrets", "/etc/kvstore")
    host.run("kvstore", "doctor", "--config", "/etc/kvstore/node.toml")
    more = {"KVSTORE_NUMA_NODE": "0", "KVSTORE_ENCRYPTION_KEY": "/etc/kvstore/at-rest.key"}
    node = replace(host, environment=host.environment | more | settings)
    node.start(
        "strace", "--follow-forks", "--output=/tmp/calls", *shlex.split(service["ExecStart"])
    )
    eventually(lambda: host.fetch(f"http://{tomllib.loads(CONFIG.read_text())['metrics']}/readyz"))

    host.environment["KVSTORE_CA"] = "/etc/kvstore/ca.pem"
    host.environment["KVSTORE_TOKEN_FILE"] = "/etc/kvstore/default.token"
    assert engine(host, "put", "127.0.0.1:7400") == ["shm"]
    no_socket = replace(host, mounts=[m for m in host.mounts if not m[1].startswith("/run")])
    assert engine(no_socket, "get", "127.0.0.1:7400") == ["tcp"]
    processes = psutil.Process(node.process.pid).children(recursive=True)
    (strace,) = (process for process in processes if process.name() == "strace")
    strace.children()[0].terminate()  # the main process alone, as with KillMode=mixed
    assert node.process.wait(int(service["TimeoutStopSec"])) == 0

    trace = (tmp_path / "tmp/calls").read_text()
    calls = set(re.findall(r"^\d+ +(\w+)\(", trace, re.MULTILINE))
    assert {"io_submit", "memfd_create", "set_mempolicy"} < calls
    assert calls - allowed_calls(service["SystemCallFilter"]) == set()
    families = set(re.findall(r" socket(?:pair)?\((\w+)", trace))
    assert families <= set(service["RestrictAddressFamilies"].split())
