import json
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from tests.deploy.containers import Container, eventually, owned
from tests.deploy.images import DOCKER, instructions

NODES = "node1", "node2", "node3"
# What the other images do for themselves.
USERS = {"etcd": 10002, "prometheus": 65534, "grafana": 472}
ENTRYPOINTS = {"etcd": [], "prometheus": ["prometheus"]}


@pytest.fixture(scope="module")
def services():
    command = ["docker-compose", "--profile=*", "config", "--format=json"]
    return json.loads(subprocess.check_output(command, cwd=DOCKER))["services"]


class Project:
    def __init__(self, services, image, network):
        self.services, self.image, self.network = services, image, network
        self.containers = {name: self._container(name) for name in services}

    def __getitem__(self, name):
        return self.containers[name]

    def command(self, name):
        service = self.services[name]
        entrypoint = service.get("entrypoint") or ENTRYPOINTS.get(name, self.image.entrypoint)
        return [*entrypoint, *(service.get("command") or ())]

    def up(self, *names):
        self["secrets"].run(*self.command("secrets"))
        for name in names:
            self[name].start(*self.command(name))
        for name in set(names) & set(NODES):
            _, *check = self.services[name]["healthcheck"]["test"]
            eventually(lambda name=name, check=check: self[name].attempt(*check).returncode == 0)

    def _container(self, name):
        service, folder = self.services[name], self.network.folder
        user = USERS.get(name, self.image.user)
        mounts = [
            (owned(folder / f"{name}-tmp", mode=0o1777), target, False)
            for target in service.get("tmpfs", ())
        ]
        for volume in service.get("volumes", ()):
            source = folder / volume["source"]
            mounts.append((source, volume["target"], volume.get("read_only", False)))
            if volume["type"] == "bind":
                assert source.is_dir()
            elif name not in USERS:  # a new volume is a copy of the image's folder
                owned(source, (self.image.root / volume["target"][1:]).stat().st_uid)
            elif not volume.get("read_only"):
                owned(source, user)
        environment = service.get("environment", {})
        if name not in USERS:
            environment = self.image.environment | environment
        host = self.network.add_host(name)
        return Container(self.network, host, self.image.root, user, environment, mounts)


@pytest.fixture
def project(services, image, network):
    return Project(services, image, network)


def test_it_publishes_to_loopback_alone_and_never_etcd(services):
    assert {p["host_ip"] for s in services.values() for p in s.get("ports", ())} == {"127.0.0.1"}
    assert "ports" not in services["etcd"]
    assert ["USER", f"{USERS['etcd']}:{USERS['etcd']}"] in instructions(DOCKER / "etcd.Dockerfile")


def test_grafana_gets_a_password_of_its_own_which_lasts(project):
    grafana, passwords = project["grafana"], set()
    for _ in range(2):
        project.up()
        passwords.add(grafana.run("cat", grafana.environment["GF_SECURITY_ADMIN_PASSWORD__FILE"]))
    assert len(passwords) == 1 and re.fullmatch("[0-9a-f]{32}\n", passwords.pop())


def test_the_cluster_serves_is_watched_and_keeps_its_blocks(project, services, engine, tmp_path):
    project.up("etcd", "prometheus", *NODES)
    admin = project["admin"]

    def all_are_up():
        status = admin.attempt(*project.command("admin"), "status", "--json")
        return not status.returncode and len(json.loads(status.stdout)) == 3

    eventually(all_are_up)
    token = {"KVSTORE_TOKEN_FILE": "/secrets/default.token"}
    inside = replace(admin, environment=admin.environment | token)
    assert engine(inside, "put", admin.environment["KVSTORE_TARGET"]) == ["tcp"] * 3

    def prometheus(path):
        page = project["prometheus"].fetch(f"http://127.0.0.1:9090/api/v1/{path}")
        return json.loads(page)["data"] if page else {}

    eventually(lambda: len(prometheus('query?query=up{job="kvstore"}==1').get("result", ())) == 3)
    assert prometheus("rules")["groups"]

    for name in NODES:
        assert project[name].stop(int(services[name]["stop_grace_period"].rstrip("s"))) == 0
    project.up(*NODES)

    # From the Docker host: through the published ports, and with no name for a container.
    ports = [(name, port) for name in NODES for port in services[name]["ports"]]
    on_host = replace(inside, namespace=project.network.switch)
    rules = (f"{port['published']}:{name}:{port['target']}" for name, port in ports)
    on_host.start("python", "-c", Path(__file__).with_name("publish.py").read_text(), *rules)
    (tmp_path / "hosts").write_text("")
    on_host = replace(on_host, mounts=[*inside.mounts, (tmp_path / "hosts", "/etc/hosts", True)])
    target = ",".join(f"127.0.0.1:{p['published']}" for _, p in ports if p["target"] == 7400)
    assert target in (DOCKER.parent / "docs/operations.md").read_text()
    assert engine(on_host, "get", target) == ["tcp"] * 3
