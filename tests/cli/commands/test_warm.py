"""`kvstore warm`, with a stand-in engine. tests/engines has it with vLLM."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from kvstore import Namespace
from kvstore_client.engines.warming import Prefix
from tests.blocks import KIB, contents, figures

SPACE, TEXT = Namespace("model", "uint8", 16), "Answer in the manner of a pirate. " * 5


def chat_tokens(messages):
    return list("".join(f"<{m['role']}>{m['content']}</>" for m in messages).encode())


class Engine(BaseHTTPRequestHandler):
    """A token is a byte. Like vLLM's, its saves end after its reply."""

    def do_GET(self):
        self.reply({"data": [{"id": "model"}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        if "messages" in body:
            self.reply({"choices": [{}], "prompt_token_ids": chat_tokens(body["messages"])})
        elif isinstance(body["prompt"], str):
            self.reply({"choices": [{"prompt_token_ids": list(body["prompt"].encode())}]})
        else:
            keys = SPACE.keys(body["prompt"][:-1])
            given = {"kvstore_keys": Prefix(keys, 16 * len(keys)).as_json()}
            self.reply({"choices": [{}], "kv_transfer_params": self.server.given or given})
            self.server.lost_saves -= 1
            if self.server.lost_saves < 0 and not self.server.given:
                self.server.store.put(keys, contents(len(keys), KIB), timeout=20)

    def reply(self, value):
        self.send_response(200)
        self.send_header("Content-Length", len(raw := json.dumps(value).encode()))
        self.end_headers()
        self.wfile.write(raw)

    def log_message(self, *_):
        pass


@pytest.fixture
def start(start_node, connect, invoke, tmp_path):
    """Starts a node and an engine. `engine.warm` runs the command on both."""
    (file := tmp_path / "pirate.txt").write_text(TEXT + "\n")
    engine = ThreadingHTTPServer(("127.0.0.1", 0), Engine)
    engine.daemon_threads = False
    threading.Thread(target=engine.serve_forever, args=(0.01,)).start()

    def start(*flags, **options):
        engine.store = connect(node := start_node(*flags), **options)
        engine.bodies, engine.given, engine.lost_saves = [], None, 0
        engine.run = lambda *words: invoke("warm", "-t", node.address, *words)
        url = f"--endpoint=http://127.0.0.1:{engine.server_port}"
        engine.warm = lambda *words: engine.run(file, url, "--for=7d", *words)
        return engine

    yield start
    engine.shutdown()
    engine.server_close()


@pytest.mark.parametrize("role", ["system", "user", "none"])
def test_it_keeps_what_real_requests_begin_with(start, role):
    engine = start()
    result = engine.warm(f"--role={role}", "--json", '--fields={"cache_salt": "a"}')
    report = json.loads(result.stdout)
    real = chat_tokens([{"role": role, "content": TEXT + "Today is Monday."}])
    blocks = engine.store.match(SPACE.keys(list(TEXT.encode()) if role == "none" else real))
    assert result.exit_code == 0 and blocks >= 10
    assert (report["name"], report["tokens"]) == ("pirate.txt", 16 * blocks)
    assert report["bytes"] == figures(engine.store)["kept_bytes"] == blocks * KIB
    assert {body["cache_salt"] for body in engine.bodies} == {"a"}


def test_it_lists_replaces_and_releases(start):
    engine = start()
    said = engine.warm("--role=none").stdout
    assert "160 tokens, 10.0 KiB" in said and "will lose it at a restart" in said
    assert engine.warm().exit_code == 0
    assert engine.run("--list").stdout.count("pirate.txt") == 1
    assert "is released" in engine.run("--release=pirate.txt").stdout
    assert "Nothing is kept" in engine.run("--list").stdout


def test_it_fails_unless_the_store_has_the_blocks(start):
    engine = start()
    engine.lost_saves = 3
    assert "not in the store" in str(engine.warm("--patience=0").exception)
    assert engine.store.keeps() == []
    engine.lost_saves = 1
    assert engine.warm("--patience=0.5").exit_code == 0


@pytest.mark.parametrize(
    ("flags", "given", "cause"),
    [
        (["--keep-quota=4KiB"], None, "quota of 4.0 KiB"),
        (["--max-age=1d"], None, "--max-age ends it early"),
        ([], {"other": 1}, "must be vLLM"),
        ([], {"kvstore_keys": {"error": "it is too short"}}, "it is too short"),
        ([], {"kvstore_keys": {"keys": "AA"}}, "malformed"),
    ],
)
def test_a_failure_names_its_cause(start, flags, given, cause):
    engine = start(*flags)
    engine.given = given
    result = engine.warm()
    assert result.exit_code == 1 and cause in str(result.exception)


def test_the_admin_names_the_tenant(start, secrets, monkeypatch):
    engine = start(*secrets.tenants, token=secrets.b)
    monkeypatch.setenv("KVSTORE_TOKEN", secrets.admin)
    assert "choose with --tenant among a, b" in str(engine.warm().exception)
    assert engine.warm("--tenant=b").exit_code == 0
    assert [
        row["tenant"] for row in json.loads(engine.run("--list", "--json").stdout)["keeps"]
    ] == ["b"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["f", "--list"], "one of FILE"),
        (["f"], "--endpoint"),
        (["--list", "--for=1h"], "go with a FILE"),
        (["f", "--for=3M"], "minutes or months"),
        (["--release="], "a keep's name"),
    ],
)
def test_bad_usage(invoke, words, cause):
    result = invoke("warm", "-t", "not an address", *words)
    assert result.exit_code == 2 and cause in " ".join(result.output.split())
