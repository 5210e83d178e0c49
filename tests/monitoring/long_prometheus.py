"""A real Prometheus scrapes a loaded node and its client. Run by `make test-monitoring`."""

import contextlib
import http.client
import json
import math
import re
import subprocess
import time
from pathlib import Path
from urllib.parse import urlencode

import prometheus_client
import pytest
import yaml

from kvstore_client import Client
from kvstore_client.local import LocalNode
from tests.blocks import chain, eventually
from tests.client.cluster.load import KEPT, Load
from tests.client.cluster.nodes import free_port
from tests.nodes import break_drive
from tests.scraping import MetricsPort

ROOT = Path(__file__).parents[2]
RULES = ROOT / "docker/prometheus/alerts.yml"
DASHBOARD = json.loads((ROOT / "docker/grafana/dashboards/kvstore.json").read_text())
PANELS = [panel for panel in DASHBOARD["panels"] if panel["type"] != "row"]
ALL_RULES = [
    rule for group in yaml.safe_load(RULES.read_text())["groups"] for rule in group["rules"]
]
WINDOW_S = 5
# On a healthy node, these may show nothing but zeros.
QUIET = (
    *("Failed drives", "Blocks leaving", "RAM that cannot be evicted", "Blocks refused"),
    *("Reads waiting for a drive", "Clients turned away", "Models that are off or read-only"),
    *("Drives stalled or failed", "Errors and checksum failures", "Client problems"),
    *("Blocks hidden since a restart", "Erasures yet to arrive", "Blocks short of copies"),
)


class Prometheus:
    def __init__(self, folder, **jobs):
        self.address = f"127.0.0.1:{free_port()}"
        config = {
            "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
            "rule_files": [str(RULES)],
            "scrape_configs": [
                {"job_name": job, "static_configs": [{"targets": [target]}]}
                for job, target in jobs.items()
            ],
        }
        (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        flags = "--config.file=prometheus.yml", "--storage.tsdb.path=data", "--log.level=warn"
        self._process = subprocess.Popen(
            ["prometheus", f"--web.listen-address={self.address}", *flags], cwd=folder
        )

    def close(self):
        self._process.kill()
        self._process.wait()

    def ask(self, path, **parameters):
        with contextlib.closing(http.client.HTTPConnection(self.address, timeout=20)) as connection:
            connection.request("GET", f"/api/v1/{path}?{urlencode(parameters)}")
            response = connection.getresponse()
            body = response.read()
        assert response.status == 200, body
        return json.loads(body)["data"]

    def values(self, query, **at):
        return [float(row["value"][1]) for row in self.ask("query", query=query, **at)["result"]]

    def scraping(self):
        with contextlib.suppress(ConnectionError, AssertionError):  # it is still starting
            return self.values("up") == [1, 1]

    def alerts(self):
        return {alert["labels"]["alertname"] for alert in self.ask("alerts")["alerts"]}


class Stack:
    """A node and an engine that have been under load until `loaded_at`."""

    def __init__(self, stack, folder):
        self.port, self.drives = MetricsPort(), [folder / "drive0", folder / "drive1"]
        flags = "--ram=8MiB", "--headroom=1", "--drive-write-budget=100GiB", self.port.flag
        drives = (f"--drive={drive}:64MiB" for drive in self.drives)
        self.node = stack.enter_context(LocalNode(*flags, *drives))
        # By a name, since a target of one address would not make the node a member.
        self.client = stack.enter_context(Client(f"dns://{self.node.address}"))
        engine, _ = prometheus_client.start_http_server(0, "127.0.0.1")
        stack.callback(engine.shutdown)
        jobs = {"kvstore": self.port.address, "engine": f"127.0.0.1:{engine.server_port}"}
        self.prometheus = stack.enter_context(contextlib.closing(Prometheus(folder, **jobs)))
        eventually(self.prometheus.scraping, 60)
        with Load(self.client):
            time.sleep(WINDOW_S + 1)
            self.loaded_at = time.time()


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Stack(stack, tmp_path_factory.mktemp("monitoring"))


def filled_in(query, prometheus):
    """As Grafana does it, with "All" chosen for each variable."""
    for variable in DASHBOARD["templating"]["list"]:
        if variable["type"] == "query":
            metric, label = re.fullmatch(
                r"label_values\((\w+), (\w+)\)", variable["query"]
            ).groups()
            assert prometheus.values(metric)
            values = prometheus.ask(f"label/{label}/values", **{"match[]": metric})
            query = query.replace(
                f"${variable['name']}", variable.get("allValue", "|".join(values))
            )
    return query.replace("$__rate_interval", f"{WINDOW_S}s")


@pytest.mark.parametrize("panel", PANELS, ids=lambda panel: panel["title"])
def test_every_query_of_a_panel_has_data(stack, panel):
    for target in panel["targets"]:
        query = filled_in(target["expr"], stack.prometheus)
        values = list(filter(math.isfinite, stack.prometheus.values(query, time=stack.loaded_at)))
        assert values, query
        assert any(values) or panel["title"] in QUIET or "misses" in query, query


def test_every_series_that_a_rule_reads_exists(stack):
    expressions = " ".join(rule["expr"] for rule in ALL_RULES)
    selectors = set(re.findall(r"\b(?:kvstore[_:][\w:]+|process_\w+|up)(?:\{.*?\})?", expressions))
    assert len(selectors) > 20
    assert [selector for selector in selectors if not stack.prometheus.values(selector)] == []


def test_every_alert_has_a_unit_test_and_advice():
    for rule in (rule for rule in ALL_RULES if "alert" in rule):
        assert f"alertname: {rule['alert']}\n" in Path(__file__).with_name("alerts.yml").read_text()
        assert f"`{rule['alert']}`" in (ROOT / "docs/operations.md").read_text()


def test_the_pages_pass_promtool(stack):
    for page in stack.port.get("/metrics")[1], prometheus_client.generate_latest().decode():
        subprocess.run(["promtool", "check", "metrics"], input=page, text=True, check=True)


def test_real_faults_raise_their_alerts(stack):
    prometheus = stack.prometheus
    assert prometheus.alerts() <= {"KvstoreNodeSlow", "KvstoreDown"}  # a busy host; the start
    eventually(lambda: "KvstoreDown" not in prometheus.alerts())

    with open(stack.drives[0] / "kvstore.data", "r+b") as data:
        data.seek(1 << 20)
        data.write(b"\xff" * (32 << 20))
    for keys in KEPT:
        stack.client.get(keys)
    eventually(lambda: "KvstoreChecksumFailures" in prometheus.alerts())

    # A member that Prometheus has never heard of comes, and goes.
    with LocalNode("--ram=8MiB") as other, Client(f"{stack.node.address},{other.address}") as both:
        eventually(lambda: both.put(chain(1, "joining"), [b"block"]).all())
        eventually(lambda: len(prometheus.values("kvstore_member_info")) == 2)
    eventually(lambda: "KvstoreMemberDown" in prometheus.alerts())

    break_drive(stack.drives[1])
    eventually(lambda: "KvstoreDriveFailed" in prometheus.alerts())

    stack.node.kill()
    eventually(lambda: {"KvstoreNodeDown", "KvstoreDown"} <= prometheus.alerts())
    rules = [rule for group in prometheus.ask("rules")["groups"] for rule in group["rules"]]
    assert {rule["health"] for rule in rules} == {"ok"}
