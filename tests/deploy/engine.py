"""Runs in a container, as an engine would: `put` or `get` some blocks, and print the lanes."""

import json
import sys

from kvstore import Namespace
from kvstore_client import Client

action, target = sys.argv[1:]
keys = Namespace(model="deploy", dtype="uint8", block_tokens=1).named(map(str, range(60)))
blocks = [key * 4096 for key in keys]
with Client(target) as store:
    if action == "put":
        assert store.put(keys, blocks).all()
    assert store.get(keys) == blocks
    print(json.dumps(sorted(node["lane"] for node in store.stats().values() if node["up"])))
