"""Dynamo's own indexer, following one engine."""

import json
import socket
import sys

from tests.blocks import eventually
from tests.engines.programs import Program, free_ports

OWN_NETWORK = [
    *("unshare", "--map-root-user", "--net"),
    *("sh", "-c", 'PATH="$PATH:/usr/sbin" ip link set lo up && exec "$@"', "--"),
]


def events_config(port):
    return {"enable_kv_cache_events": True, "publisher": "zmq", "endpoint": f"tcp://*:{port}"}


class Indexer(Program):
    """It listens on every address, so the caller must run under `OWN_NETWORK`."""

    def __init__(self, events_port, block_tokens, log):
        if [name for _, name in socket.if_nameindex()] != ["lo"]:
            raise RuntimeError("the indexer needs a network that has only loopback")
        (port,) = free_ports(1)
        command = [sys.executable, "-m", "dynamo.indexer", f"--port={port}", "--model-name=m"]
        command += f"--block-size={block_tokens}", f"--workers=1=tcp://127.0.0.1:{events_port}"
        super().__init__(command, port, log)

    def wait(self, page="health"):
        """Until it has subscribed to the engine, too."""
        super().wait(page)
        eventually(lambda: json.loads(self.call("workers"))[0]["status"] == "active")
        return self

    def tokens(self, prompt, **request):
        """How much of a prompt it believes the engine to have: in its own cache, and in all."""
        reply = json.loads(self.call("query", {"model_name": "m", "token_ids": prompt, **request}))
        found = reply["instances"].get("1", {})
        return found.get("gpu", 0), found.get("disk", 0)
