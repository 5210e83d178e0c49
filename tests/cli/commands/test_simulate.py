import json

import pytest

from benchmarks.traffic import generate


def test_it_reports_each_capacity_in_order(invoke, write_trace):
    trace = write_trace([request.tolist() for request in generate("documents", 600)])
    flags = "--simulate", "--block-size=100MB", "--capacities=1PB, 5%,1TB", "--json"
    report = json.loads(invoke("replay", trace, *flags).stdout)
    small, terabyte, endless = report["capacities"]
    assert small["capacity_blocks"] == report["distinct_blocks"] // 20
    assert terabyte["capacity_blocks"] == 10_000
    rates = small["prefix_hit_rate"]
    assert rates["lru"] < rates["default"] < rates["belady"]
    assert list(endless["prefix_hit_rate"].values()) == pytest.approx(
        [report["unlimited_hit_rate"]] * 3
    )


def test_compression_is_as_good_as_that_much_more_room(invoke, write_trace):
    trace = write_trace([request.tolist() for request in generate("documents", 600)])
    flags = "replay", trace, "--simulate", "--block-size=1MB", "--json"
    small, large = json.loads(invoke(*flags, "--capacities=1GB,1.5GB").stdout)["capacities"]
    [coded] = json.loads(invoke(*flags, "--capacities=1GB", "--compression=1.5").stdout)[
        "capacities"
    ]
    assert coded["capacity_bytes"] == small["capacity_bytes"]
    assert coded["prefix_hit_rate"] == large["prefix_hit_rate"] != small["prefix_hit_rate"]


@pytest.mark.parametrize("prompts", [[[1]], [[1, 2], [], [1, 2, 3]]])
def test_it_draws_a_table_and_a_plot_of_even_the_shortest_trace(kvstore, write_trace, prompts):
    result = kvstore.run("replay", write_trace(prompts), "--simulate", PYTHONIOENCODING="ascii")
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.count("Belady") == 2


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        *((f"--simulate --capacities={c}", "is neither") for c in ("x", "nan%", "inf%", "1%,")),
        *((f"--simulate --capacities={c}", "holds no block") for c in ("0%", "-1%", "100")),
        ("--simulate --ram=1GiB", "--ram is for a store"),
        ("--capacities=1%", "--capacities is for --simulate"),
        ("--compression=1.45", "--compression is for --simulate"),
        *((f"--simulate --compression={x}", "--compression") for x in ("nan", "0.7", "inf")),
    ],
)
def test_a_bad_option_gets_one_line(kvstore, write_trace, flags, cause):
    assert cause in kvstore.refusal("replay", write_trace([[1, 2]]), *flags.split())
