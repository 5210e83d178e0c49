"""Reads a /metrics page as Prometheus would."""

import http.client
from contextlib import closing

from prometheus_client.parser import text_string_to_metric_families

from tests.client.cluster.nodes import free_port


class Page:
    def __init__(self, text):
        self.families = list(text_string_to_metric_families(text))
        self.samples = [sample for family in self.families for sample in family.samples]

    def __call__(self, name, **labels):
        """The sum of the samples that have these labels, or None if there are none."""
        values = [
            sample.value
            for sample in self.samples
            if sample.name == f"kvstore_{name}" and labels.items() <= sample.labels.items()
        ]
        return sum(values) if values else None


class MetricsPort:
    def __init__(self):
        self.address = f"127.0.0.1:{free_port()}"
        self.flag = f"--metrics={self.address}"

    def get(self, path):
        with closing(http.client.HTTPConnection(self.address, timeout=20)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def scrape(self):
        status, text = self.get("/metrics")
        assert status == 200, text
        return Page(text)
