import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from time import monotonic

import numpy as np
import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

from kvstore import Namespace
from kvstore_client import metrics
from tests.blocks import contents, eventually
from tests.nodes import ForkedNode, frozen
from tests.scraping import Page

PROGRAM = """
import multiprocessing, sys
from kvstore import Namespace
from kvstore_client import Client
client = Client(sys.argv[1])
keys = Namespace("program", "uint8", 1).keys([1, 2])
"""


@pytest.fixture(scope="module")
def node():
    with ForkedNode("--ram=16MiB") as node:
        yield node


def scrape(*registry):
    return Page(generate_latest(*registry).decode())


def run(node, code, **environment):
    command = [sys.executable, "-Werror::UserWarning", "-c", PROGRAM + textwrap.dedent(code)]
    return subprocess.run(
        [*command, node.address],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=True,
    )


def test_every_way_to_read_shows_in_the_default_registry(node, connect):
    model = 'every "way"\n'
    client, keys = connect(node), Namespace(model, "uint8", 1).keys(range(4))
    blocks = contents(4, 100)
    client.put(keys[:3], blocks[:3])
    client.match(keys)
    client.match(keys[:0])
    for some in slice(4), slice(1), slice(3, 4):
        client.get_into(keys[some], np.empty_like(blocks[some]))
        client.get(keys[some])
        with client.view(keys[some]):
            pass

    page = scrape()
    for method, counts in {
        "put": (1, 3, 0, 300),
        "match": (1, 3, 1, 0),
        "get": (9, 12, 6, 1200),
    }.items():
        names = "call_seconds_count", "hits_total", "misses_total", "bytes_total"
        assert tuple(page(f"client_{n}", method=method, model=model) for n in names) == counts
        assert page("client_call_seconds_sum", method=method, model=model) > 0
    assert scrape()("client_hits_total", model=model) == 18, "a scrape counts nothing twice"


def test_only_the_bytes_that_moved_count_when_sizes_differ(node, connect):
    client, keys = connect(node), Namespace("sizes", "uint8", 1).keys(range(3))
    client.put(keys[1:], [bytes(20), bytes(300)])
    client.get_into(keys, [bytearray(size) for size in (1, 20, 300)])
    assert scrape()("client_bytes_total", model="sizes") == 2 * 320


def test_a_timeout_is_counted_with_the_time_that_it_took(node, connect):
    client, keys = connect(node), Namespace("timeouts", "uint8", 1).keys([1])
    client.match(keys)
    before = eventually(lambda: (page := scrape())("client_problems_total") is not None and page)
    with frozen(node):
        client.get(keys, timeout=0.2)
    after = scrape()
    assert after("client_problems_total", kind="timeouts") > before(
        "client_problems_total", kind="timeouts"
    )
    assert after("client_call_seconds_bucket", method="get", model="timeouts", le="0.1") == 0
    assert after("client_call_seconds_count", method="get", model="timeouts") == 1


def test_threads_lose_no_count():
    keys = Namespace("threads", "uint8", 1).keys([1])

    def count(_):
        for turn in range(10_000):
            metrics.count("match", keys, monotonic(), 1)
            metrics.count_found(keys, monotonic(), [b"block"])
            if turn % 500 == 0:
                metrics.settled()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor() as threads:
            list(threads.map(count, range(4)))
    finally:
        sys.setswitchinterval(interval)
    page = scrape()
    assert page("client_hits_total", model="threads") == 80_000
    assert page("client_call_seconds_count", model="threads") == 80_000


def test_the_library_is_loaded_only_by_the_program_and_models_are_bounded(node):
    code = """
        for number in range(300):
            client.match(Namespace(str(number), "uint8", 1).keys([1]))
        assert "prometheus_client" not in sys.modules
        import prometheus_client, kvstore_client.prometheus
        print(prometheus_client.generate_latest().decode())
    """
    page = Page(run(node, code).stdout)
    assert page("client_misses_total") == 300
    assert page("client_misses_total", model="#other") == 300 - 256


def test_multiprocess_mode_sums_forked_workers_and_counts_nothing_twice(node, tmp_path):
    code = """
        def work():
            worker = multiprocessing.get_context("fork").Process(target=client.match, args=[keys])
            worker.start()
            return worker

        client.match(keys)
        early = work()
        from kvstore_client.prometheus import exporter
        exporter.publish()
        client.match(keys)
        for worker in early, work():
            worker.join()
            assert worker.exitcode == 0
    """
    run(node, code, PROMETHEUS_MULTIPROC_DIR=str(tmp_path))
    MultiProcessCollector(registry := CollectorRegistry(), tmp_path)
    page = scrape(registry)
    assert page("client_misses_total", model="program") == 8
    assert page("client_call_seconds_count", model="program") == 4


def test_a_missing_multiprocess_folder_is_one_warning(node, tmp_path):
    code = "assert client.match(keys) == 0"
    result = run(node, code, PROMETHEUS_MULTIPROC_DIR=str(tmp_path / "missing"))
    (line,) = result.stderr.splitlines()
    assert "cannot write to PROMETHEUS_MULTIPROC_DIR" in line
