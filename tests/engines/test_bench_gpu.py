"""The logic of `make bench-gpu`, on the CPU with a tiny model. It checks counts, not speed."""

from dataclasses import replace

import pytest
import tokenizers
import transformers

from benchmarks.gpu.__main__ import measure
from benchmarks.gpu.traffic import Gaps, Restore
from benchmarks.gpu.workload import ON_A_CPU
from tests.engines.vllm_models import LLAMA_BLOCK_BYTES, save_model

PROMPT_BYTES = 4 * LLAMA_BLOCK_BYTES


def save_byte_tokenizer(folder):
    bytes_as_text = tokenizers.pre_tokenizers.ByteLevel
    vocabulary = {letter: token for token, letter in enumerate(sorted(bytes_as_text.alphabet()))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = bytes_as_text()
    transformers.TokenizersBackend(tokenizer_object=tokenizer).save_pretrained(folder)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    save_byte_tokenizer(model := save_model(tmp_path_factory.mktemp("model")))
    workload = replace(ON_A_CPU, model=str(model), quick=True)
    assert workload.has_full_attention
    return measure(workload, tmp_path_factory.mktemp("logs"))


@pytest.fixture
def cells(capsys):
    """What a report shows in the row that starts with these words."""

    def cells(report, start):
        report.show()
        (row,) = [r for r in capsys.readouterr().out.splitlines() if r.startswith(f"| {start}")]
        return [cell.strip() for cell in row.split("|")[2:-1]]

    return cells


def with_store(report, **changes):
    return replace(report, store=report.store._replace(**changes))


def test_every_check_passes_and_every_restore_is_counted_at_the_node(report):
    assert [name for name, passed in report.checks().items() if not passed] == []
    assert [restore.loaded_bytes for restore in report.store.restores] == [PROMPT_BYTES] * 4
    assert report.store.load_rate > 0
    for gaps in report.alone.gaps, report.store.gaps:
        assert len(gaps.after_prefill) == ON_A_CPU.arrivals * ON_A_CPU.steps_between
        assert len(gaps.with_prefill) >= ON_A_CPU.arrivals


def test_a_cpu_gets_no_verdict_and_no_figure_for_offloading(report, cells):
    assert cells(report, "the engine's loads")[-1] == "not a GPU"
    assert cells(report, "from vLLM's CPU offloading, tuned")[0].startswith("not run")


@pytest.mark.parametrize(
    ("restore", "shown"),
    [
        (Restore(0.1, PROMPT_BYTES // 4, True), "loaded 25% of the bytes"),
        (Restore(0.1, PROMPT_BYTES, False), "gave another text"),
    ],
)
def test_a_bad_restore_fails_a_check_and_shows_no_time(restore, shown, report, cells):
    bad = with_store(report, restores=[restore])
    assert not all(bad.checks().values())
    assert cells(bad, "from kvstore") == [shown, ""]


def test_the_store_is_held_against_the_quickest_offloading_that_loaded(report, cells):
    offloading = {
        "slow": [Restore(0.4, PROMPT_BYTES, True)],
        "quick": [Restore(0.2, PROMPT_BYTES, True)],
        "idle": [Restore(0.1, 0, True)],
    }
    ours = with_store(report, restores=[Restore(0.3, PROMPT_BYTES, True)])
    assert cells(replace(ours, offloading=offloading), "from kvstore") == ["300.0 ms", "1.50"]


def test_long_prefills_do_not_hide_the_steps_that_a_save_slows(report, cells):
    without, saving = Gaps([1.0] * 10, [0.01] * 100), Gaps([1.0] * 10, [0.02] * 100)
    slowed = replace(
        with_store(report, gaps=saving),
        alone=report.alone._replace(gaps=without),
        workload=replace(report.workload, device="cuda"),
    )
    assert cells(slowed, "all")[2:4] == ["+0.0%", "yes"]
    assert cells(slowed, "just after")[2:4] == ["+100.0%", "**no**"]
    assert cells(with_store(slowed, saved_bytes=0), "all")[3] == "a check failed"
