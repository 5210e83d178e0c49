import base64
import json
import os
import re
import subprocess

import pytest
import yaml

from tests.deploy.containers import Container, eventually, owned
from tests.deploy.images import DOCKER

CHART = DOCKER / "helm/kvstore"
SMALL = "ram=32Mi", "drives.size=32Mi"
NO_CLUSTER = {"KUBECONFIG": os.devnull}


def helm(*words, values=()):
    command = ["helm", *words, CHART, "--namespace=llm", *(f"--set={value}" for value in values)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | NO_CLUSTER)


class Release:
    """Does what Kubernetes would with the rendered chart."""

    def __init__(self, image, network, *values):
        self.image, self.network = image, network
        result = helm("install", "--dry-run=client", "--output=json", "kv", values=SMALL + values)
        assert result.returncode == 0, result.stderr
        release = json.loads(result.stdout)
        objects = list(filter(None, yaml.safe_load_all(release["manifest"])))
        self.secrets = {o["metadata"]["name"]: o["data"] for o in objects if o["kind"] == "Secret"}
        (service,) = (o for o in objects if o["kind"] == "Service")
        (self.workload,) = (o["spec"] for o in objects if o["apiVersion"] == "apps/v1")
        self.pod = self.workload["template"]["spec"]
        (self.node,) = self.pod["containers"]

        assert service["spec"]["selector"] == self.workload["template"]["metadata"]["labels"]
        assert (
            service["spec"]["clusterIP"] == "None" and service["spec"]["publishNotReadyAddresses"]
        )
        self.service_name = f"{service['metadata']['name']}.llm.svc"
        notes = re.search(r"target (\S+), .*?:\n(.*)", release["info"]["notes"], re.DOTALL)
        self.target, self.engine_pod = notes[1], yaml.safe_load(notes[2])

    def start_node(self, host, namespace=None):
        namespace = namespace or self.network.add_host(self.service_name)
        for spec in self.pod.get("initContainers", ()):
            self._container(self.pod, spec, host, namespace).run(*spec["command"])
        node = self._container(self.pod, self.node, host, namespace).start(*self.image.entrypoint)
        for name in "startupProbe", "livenessProbe", "readinessProbe":
            eventually(lambda name=name: self.probe(node, name))
        return node

    def engine(self, host):
        """It is neither root nor the node's user."""
        spec = self.engine_pod["containers"][0] | {"securityContext": {"runAsUser": 1000}}
        return self._container(self.engine_pod, spec, host, self.network.add_host())

    def probe(self, node, name):
        request = self.node[name]["httpGet"]
        (port,) = (p["containerPort"] for p in self.node["ports"] if p["name"] == request["port"])
        return bool(node.fetch(f"http://127.0.0.1:{port}{request['path']}"))

    def stop(self, node):
        assert node.stop(self.pod["terminationGracePeriodSeconds"]) == 0

    def _container(self, pod, spec, host, namespace):
        security = pod.get("securityContext", {}) | spec["securityContext"]
        group = security.get("fsGroup", 0)
        volumes = {v["name"]: self._volume(v, host, group) for v in pod["volumes"]}
        for claim in self.workload.get("volumeClaimTemplates") or ():
            name = claim["metadata"]["name"]
            volumes[name] = owned(self.network.folder / host / name, 0, group, 0o2775)
        return Container(
            self.network,
            namespace,
            self.image.root,
            security["runAsUser"],
            self.image.environment | {e["name"]: e["value"] for e in spec.get("env", ())},
            [(volumes[m["name"]], m["mountPath"], m.get("readOnly")) for m in spec["volumeMounts"]],
            security.get("supplementalGroups", ()),
            security.get("capabilities", {}).get("add", ()),
        )

    def _volume(self, volume, host, group):
        if "hostPath" in volume:
            folder = self.network.folder / host / volume["hostPath"]["path"][1:]
            return folder if folder.exists() else owned(folder)
        secret, folder = volume["secret"], self.network.folder / host / volume["name"]
        if not folder.exists():
            data = self.secrets[secret["secretName"]]
            paths = {item["key"]: item["path"] for item in secret.get("items", ())}
            for key in paths or data:
                file = owned(folder / "..data") / key
                file.write_bytes(base64.b64decode(data[key]))
                file.chmod(secret.get("defaultMode", 0o644))
                os.chown(file, 0, group)
                (folder / paths.get(key, key)).symlink_to(f"..data/{key}")
        return folder


@pytest.mark.parametrize("mode", ["StatefulSet", "DaemonSet"])
@pytest.mark.parametrize("more", [(), ("podMonitor.enabled=true", "drives.count=0")])
def test_it_lints(mode, more):
    result = helm("lint", "--strict", values=[f"mode={mode}", *more])
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("value", ["ram=8GB", "mode=Deployment", "drive.size=1Ti"])
def test_a_mistaken_value_is_refused(value):
    result = helm("template", values=[value])
    assert result.returncode and re.split("[.=]", value)[0] in result.stderr


def test_a_drain_keeps_the_recorded_copies_unless_told_otherwise():
    assert "--replicas" not in helm("template").stdout
    assert "--replicas=2" in helm("template", values=["drain.copies=2"]).stdout


@pytest.mark.parametrize(
    ("values", "shards"),
    [([], 0), (["drives.count=10"], 5), (["drives.count=10", "settings.shards=3"], 3)],
)
def test_the_memory_limit_has_room_for_the_shards(values, shards):
    limit = re.search(r"limits: {memory: (\d+)Mi}", helm("template", values=values).stdout)
    assert int(limit[1]) == 8192 + 2048 + 512 + 128 * shards


def test_a_statefulset_hands_its_blocks_on_when_a_pod_stops(image, network, engine):
    values = "drives.count=2", "drives.encrypt=true", "settings.max-blocks=10000000"
    release = Release(image, network, *values)
    nodes = [release.start_node(f"host{n}") for n in range(release.workload["replicas"])]
    client = release.engine("gpu")
    assert engine(client, "put", release.target) == ["tcp"] * 3
    assert len(json.loads(nodes[0].run("kvstore", "status", "--json"))) == 3

    for node in nodes[:2]:
        node.run(*release.node["lifecycle"]["preStop"]["exec"]["command"])
        assert release.probe(node, "livenessProbe") and not release.probe(node, "readinessProbe")
        release.stop(node)
    release.stop(nodes[2])
    release.start_node("host2", nodes[2].namespace)
    assert engine(client, "get", release.target) == ["tcp"]


@pytest.mark.parametrize("more", [(), ("settings.shards=2",)], ids=["one process", "shards"])
def test_a_daemonset_serves_its_hosts_engines_over_shm(image, network, engine, more):
    drives = "drives.hostPaths={/mnt/a/kv,/mnt/b/kv}"
    release = Release(image, network, "mode=DaemonSet", drives, *more)
    nodes = [release.start_node(host) for host in ("gpu0", "gpu1")]
    client = release.engine("gpu0")
    assert engine(client, "put", release.target) == ["shm", "tcp"]
    release.stop(nodes[0])
    release.start_node("gpu0", nodes[0].namespace)
    assert engine(client, "get", release.target) == ["shm", "tcp"]


def test_an_existing_secret_is_that_of_kvstore_secrets(image, network, engine, tmp_path):
    release = Release(image, network, "existingSecret=mine", "drives.count=0", "drain.seconds=0")
    assert not release.secrets and "lifecycle" not in release.node
    mounts = [(owned(tmp_path / "made"), "/secrets", False)]
    Container(network, network.switch, image.root, 0, image.environment, mounts).run(
        "kvstore", "secrets", "/secrets"
    )
    files = (tmp_path / "made").iterdir()
    release.secrets["mine"] = {file.name: base64.b64encode(file.read_bytes()) for file in files}
    release.start_node("host")
    client = release.engine("gpu")
    assert engine(client, "put", release.target) == ["tcp"]
    assert client.run("ls", "/etc/kvstore").split() == ["ca.pem", "default.token"]
