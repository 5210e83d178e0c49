"""Runs each page's sh and python blocks in order, in one shell, on a network of its own."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.plan.configs import LLAMA_8B
from tests.docs.pages import PAGES, blocks

pytestmark = pytest.mark.long

# A block is named by its page and by some words that only it has there.
NOT_RUN = {
    ("attention", "AttendingModel"): "needs the engine",
    ("README", "make demo"): "it runs these tests",
    ("adapters", "import weights"): "needs a model",
    ("cli", "kvstore bench"): "a benchmark; tests/cli/commands runs a shorter one",
    ("gpu", "import torch"): "needs a GPU",
    ("gpu", "pytest -m gpu"): "needs a GPU",
    ("lmcache", "lmcache server"): "needs the engines",
    ("load", "a first look"): "takes minutes; tests/cli/load runs shorter ramps",
    ("offloading", "vllm serve"): "needs the engine and a GPU",
    ("operations", "compose up"): "needs Docker",
    ("operations", "grafana cat"): "needs Docker",
    ("operations", "compose cp"): "needs Docker",
    ("operations", "helm install"): "needs Kubernetes",
    ("operations", "kubectl exec"): "needs Kubernetes",
    ("operations", "useradd"): "changes the host",
    ("routers", "vllm serve"): "needs the engine",
    ("routers", "dynamo.indexer"): "needs Dynamo; tests/engines runs it",
    ("routers", "dynamo.frontend"): "needs Dynamo, on a vLLM that it supports",
    ("sglang", "launch_server"): "needs the engine",
    ("transformers", "pip install"): "installs the engine",
    ("transformers", "StoredModel"): "needs the engine",
    ("vllm", "pip install"): "installs the engine",
    ("vllm", "vllm serve"): "needs the engine",
    ("vllm", "--vllm-pd-disaggregation"): "needs the engine; tests/engines runs it",
    ("warm", "--endpoint"): "needs the engine; tests/engines runs it",
}

# What the text around a block takes to be there already.
_MEMBER = "serve kvstore-server $SECURE --listen"
GIVEN = {
    ("attention", "store.attend"): "serve kvstore-server",
    ("client", "store.match(keys)"): "serve kvstore-server",
    ("cli", "kvstore trace"): "serve kvstore-server",
    ("cli", "kvstore replay"): "gzip --keep trace.jsonl",
    ("erasure", "clear --salt"): """
        export KVSTORE_TARGET=127.0.0.1:7401
        serve kvstore-server --listen $KVSTORE_TARGET""",
    ("warm", "--list"): "serve kvstore-server",
    ("protocol", "-plaintext"): "serve kvstore-server",
    ("protocol", "-cacert"): "stop; kvstore secrets secrets; serve kvstore-server $SECURE",
    ("cluster", "--etcd"): f"""
        etcd --heartbeat-interval 20 --election-timeout 200 2>etcd.log &
        kvstore secrets secrets
        {_MEMBER} 10.0.1.11:7400 --etcd etcd1:2379 --cluster chat
        {_MEMBER} 10.0.1.11:7401 --etcd etcd1:2379 --cluster chat""",
    ("cluster", "near="): f"""
        export KVSTORE_TOKEN_FILE=secrets/default.token
        {_MEMBER} 127.0.0.1:7400""",
    ("plan", "kvstore doctor"): """echo 'ram = "16MiB"' >node.toml""",
    ("plan", "--numa-node"): """
        kvstore secrets . --host 10.0.0.11
        printf '%s = "%s"\\n' tenants tenants.toml tls_cert node.pem tls_key node.key >common.toml
        """,
}

_USE_THE_STORE = """
keys = Namespace("m", "uint8", 1).keys([1])
assert store.put(keys, [b"a"]).all() and store.get(keys) == [b"a"]"""

SUBSTITUTIONS = {
    # Sizes and folders.
    r"--ram \d+GiB": "--ram 16MiB",
    r"(--drive \S+):\d+(TB|GiB)": r"\1:64MiB",
    r"/mnt/|/etc/kvstore/": "./",
    # What this host lacks.
    r"^pip install \..*": "",
    r"Qwen/Qwen3-8B": "config.json",
    # What would not end.
    r"--duration 1h": "--duration 1",
    r"^kvstore-server [^&\n]*$": r"serve \g<0>",
    r"^kvstore status --watch": r"\g<0> | grep --max-count 1 7400",
    # A fragment gets its imports, and must then work.
    r"\Astore = Client.*": "from kvstore import Namespace\n"
    + r"from kvstore_client import Client\n\g<0>"
    + _USE_THE_STORE,
}

# A command that only ends well may still have done nothing.
SHOWS = {"protocol": '"data": "aGVsbG8="', "monitoring": "kvstore_hits_total"}
TOOLS = {"cluster": "etcd", "monitoring": "curl", "protocol": "grpcurl"}


def entries(table, page, block):
    return [value for (name, words), value in table.items() if name == page and words in block.code]


def examples(page):
    runnable = (block for block in blocks(page) if block.language in ("sh", "python"))
    return [block for block in runnable if not entries(NOT_RUN, page, block)]


def script(page):
    yield Path(__file__).with_name("prelude.sh").read_text()
    for block in examples(page):
        yield from entries(GIVEN, page, block)
        code = block.code
        for pattern, replacement in SUBSTITUTIONS.items():
            code = re.sub(pattern, replacement, code, flags=re.MULTILINE)
        yield code if block.language == "sh" else f"python - <<'END'\n{code}\nEND"


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)])
def test_the_examples_run(page, tmp_path):
    if page in TOOLS and not shutil.which(TOOLS[page]):
        pytest.skip(f"{TOOLS[page]} is not installed")
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    (trace,) = (block.code for block in blocks("cli") if block.language == "json")
    (tmp_path / "trace.jsonl").write_text(trace)
    (tmp_path / "page.sh").write_text("\n".join(script(page)))
    environment = {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin",
        "HOME": str(tmp_path),
        "KVSTORE_SCRATCH": str(tmp_path),
        "KVSTORE_RAM": "16MiB",
    }
    with (tmp_path / "log").open("w") as log:
        shell = subprocess.Popen(
            ["unshare", "--map-root-user", "--net", "--mount", "bash", "page.sh"],
            cwd=tmp_path,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        status = shell.wait()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
    shown = (tmp_path / "log").read_text()
    assert status == 0 and SHOWS.get(page, "") in shown, shown


def test_each_entry_names_one_block():
    for page, words in [*NOT_RUN, *GIVEN]:
        assert sum(words in block.code for block in blocks(page)) == 1, (page, words)
