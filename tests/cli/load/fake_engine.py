"""A server that streams as the OpenAI completions API does, with no model behind it."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def event(value):
    return f"data: {json.dumps(value)}\r\n\r\n"


def whole_reply(body):
    usage = {"completion_tokens": body["max_tokens"], "prompt_tokens_details": {"cached_tokens": 8}}
    token = event({"choices": [{"text": ""}]})
    return ": hello\n\n" + token + event({"choices": [], "usage": usage}) + "data: [DONE]\n\n"


class FakeEngine(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, model="tiny", key=None, reply=whole_reply, most_tokens=4096):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.model, self.key, self.reply, self.most_tokens = model, key, reply, most_tokens
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []  # when each came, and its body
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()

    def handle_error(self, *_):
        """A client that gave up."""

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        model = {"id": self.server.model, "max_model_len": self.server.most_tokens}
        if self._begin("/v1/models"):
            self.wfile.write(json.dumps({"data": [model]}).encode())

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((time.monotonic(), body))
        if self._begin("/v1/completions"):
            self.wfile.write(self.server.reply(body).encode())

    def _begin(self, path):
        allowed = self.headers["Authorization"] == (self.server.key and f"Bearer {self.server.key}")
        status = 404 if self.path != path else 200 if allowed else 401
        self.send_response(status)
        self.end_headers()
        return status == 200

    def log_message(self, *_):
        pass
