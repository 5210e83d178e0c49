"""`kvstore load` on two real vLLM servers. The model is tiny, so this checks counts, not speed."""

import json
import subprocess
import sys
from pathlib import Path

from tests.engines.vllm_models import save_model
from tests.engines.vllm_servers import serving

FLAGS = "--skip-tokenizer-init --dtype=float32 --max-model-len=2048 --kv-cache-memory-bytes=8M"
RAMP = "--users=6 --max-users=6 --context=1600 --turn=256 --reply=4 --interval=3 --latency=20"


def test_only_the_side_with_the_store_uses_it(store, tmp_path, monkeypatch):
    monkeypatch.setenv("KVSTORE_ENDPOINT_KEY", "secret")
    flags = [*FLAGS.split(), "--api-key=secret"]
    with serving(save_model(tmp_path / "model"), store.address, tmp_path, flags) as urls:
        command = [Path(sys.executable).with_name("kvstore"), "load", *RAMP.split(), "--hold=0"]
        command += ["--json", "-o", tmp_path, "--target", store.address, "--endpoint", *urls]
        report = json.loads(subprocess.check_output(command))
    without, ours = (report["steps"][0][side] for side in ("without_store", "with_store"))
    assert (without["failures"], ours["failures"]) == ({}, {})
    assert without["traffic"]["average_bytes_per_s"] == 0
    assert ours["traffic"]["ram_hits"] > 0
    assert ours["hit_rate"]["all"] > 0.7 > without["hit_rate"]["all"]
    assert ours["tokens_per_s"] > 0
    assert store.figure("blocks") == 0 and not report["left_behind"]
