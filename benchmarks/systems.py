"""The stores that are compared, behind one interface. Keys are made outside the timing."""

import contextlib
import ctypes
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import redis

from benchmarks.batches import SOURCE
from kvstore import Namespace
from kvstore.arrays import Array
from kvstore_client import shared_buffer

_VALKEY_PORT, _VALKEY_TLS_PORT, _MOONCAKE_PORT = 6379, 6380, 50051
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MOONCAKE_TUNING = {
    "MC_TCP_BIND_ADDRESS": "127.0.0.1",
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",
    "MC_TCP_SLICE_SIZE": "1048576",
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",  # or a batch of many buffers fails
    "MC_TCP_MAX_PENDING_ADMISSIONS_PER_PEER": "65535",
    "MC_STORE_MEMCPY": "1",  # for blocks in the client's own memory
    "GLOG_minloglevel": "2",
}
_MOONCAKE_SETUP = """
from mooncake.store import MooncakeDistributedStore
store = MooncakeDistributedStore()
assert store.setup("127.0.0.1", "P2PHANDSHAKE", {}, 16 << 20, "tcp", "", "127.0.0.1:50051") == 0
"""


class System:
    """`get` returns the blocks: `out`, or buffers of the system's own."""

    name: str
    source = SOURCE  # what its puts are cut from

    def settle(self) -> None:
        """Called between a put and its get, outside the timing."""

    def to_check(self, keys: Any, found: Any) -> Any:
        """The blocks, given what `get` returned. Called outside the timing."""
        return found


class Kvstore(System):
    def __init__(self, client: Any, name: str) -> None:
        self.name, self._client = name, client
        self.match = client.match

    def keys(self, salt: str, count: int) -> Any:
        return Namespace("benchmark", "uint8", 1, salt=salt).keys(range(count))

    def put(self, keys: Any, blocks: Array) -> None:
        self._client.put(keys, blocks)

    def get(self, keys: Any, out: Array) -> Any:
        self._client.get_into(keys, out)
        return out

    get_one = get

    def delete(self, keys: Any) -> None:
        self._client.delete(keys)


class InPlace(Kvstore):
    """Puts from a shared buffer, and views the blocks instead of copying them out."""

    def __init__(self, client: Any, name: str) -> None:
        super().__init__(client, name)
        self.source = shared_buffer(SOURCE.nbytes)
        self.source[:] = SOURCE

    def get(self, keys: Any, out: Array) -> Any:
        with self._client.view(keys) as views:
            return all(view is not None for view in views)

    def to_check(self, keys: Any, found: Any) -> Any:
        with self._client.view(keys) as views:
            return list(map(bytes, views)) if found else []


class Valkey(System):
    """It returns its own `bytes`, and is not charged for a copy into the caller's buffer."""

    def __init__(self, ca: Path | None = None) -> None:
        self.name, port = ("Valkey TLS", _VALKEY_TLS_PORT) if ca else ("Valkey", _VALKEY_PORT)
        self._client: Any = redis.Redis("127.0.0.1", port, ssl=bool(ca), ssl_ca_certs=str(ca))

    def keys(self, salt: str, count: int) -> Any:
        return [f"{salt}/{n}".encode() for n in range(count)]

    def put(self, keys: Any, blocks: Array) -> None:
        values = (b"".join(block) if isinstance(block, list) else block.data for block in blocks)
        self._client.mset(dict(zip(keys, values, strict=True)))

    def get(self, keys: Any, out: Array) -> Any:
        return self._client.mget(keys)

    def get_one(self, keys: Any, out: Array) -> Any:
        return [self._client.get(keys[0])]

    def match(self, keys: Any) -> int:
        return int(self._client.exists(*keys))

    def delete(self, keys: Any) -> None:
        self._client.delete(*keys)


class Mooncake(System):
    name = "Mooncake"

    def __init__(self, buffers: list[Array], segment_bytes: int) -> None:
        from mooncake.store import MooncakeDistributedStore

        self._store = MooncakeDistributedStore()
        master = f"127.0.0.1:{_MOONCAKE_PORT}"
        if self._store.setup(
            "127.0.0.1", "P2PHANDSHAKE", segment_bytes, 16 << 20, "tcp", "", master
        ):
            raise ConnectionError("cannot reach Mooncake")
        for buffer in buffers:
            self._store.register_buffer(buffer.ctypes.data, buffer.nbytes)

    def keys(self, salt: str, count: int) -> Any:
        return [f"{salt}/{n}" for n in range(count)]

    def put(self, keys: Any, blocks: Array) -> None:
        store, gathered = self._store, isinstance(blocks[0], list)
        put = store.batch_put_from_multi_buffers if gathered else store.batch_put_from
        _in_calls(put, keys, blocks)

    def get(self, keys: Any, out: Array) -> Any:
        store, scattered = self._store, isinstance(out[0], list)
        get = store.batch_get_into_multi_buffers if scattered else store.batch_get_into
        _in_calls(get, keys, out)
        return out

    get_one = get

    def match(self, keys: Any) -> int:
        return int(sum(self._store.batch_is_exist(keys)))

    def delete(self, keys: Any) -> None:
        self._store.batch_remove(keys, True)

    def close(self) -> None:
        self._store.close()


def _in_calls(call: Any, keys: Any, blocks: Any) -> None:
    """Mooncake's transfers can fail in a call of 100,000 keys."""
    for start in range(0, len(keys), step := 16_384):
        call(keys[start : start + step], *_pointers(blocks[start : start + step]))


def _pointers(blocks: Any) -> tuple[list[Any], list[Any]]:
    if isinstance(blocks[0], list):
        starts, sizes = zip(*map(_pointers, blocks), strict=True)
        return list(starts), list(sizes)
    if isinstance(blocks, list):
        return [block.ctypes.data for block in blocks], list(map(len, blocks))
    start, size = blocks.ctypes.data, blocks.shape[1]
    return list(range(start, start + blocks.nbytes, size)), [size] * len(blocks)


@contextlib.contextmanager
def running(*command: str, **options: Any) -> Iterator["subprocess.Popen[Any]"]:
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL} | options
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def keep_freed_memory() -> None:
    """Or glibc may give each reply's memory back, and Valkey's client would fault it in anew."""
    for setting, size in (_M_TRIM_THRESHOLD, 1 << 30), (_M_MMAP_THRESHOLD, 32 << 20):
        ctypes.CDLL(None).mallopt(setting, size)


@contextlib.contextmanager
def valkey(secrets: Path | None = None) -> Iterator[Valkey]:
    """With TLS, if it is given a folder that `kvstore secrets` made."""
    keep_freed_memory()
    flags = ["--maxmemory", "1gb", "--maxmemory-policy", "allkeys-lru"]
    if secrets:
        flags += "--port", "0", "--tls-port", str(_VALKEY_TLS_PORT), "--tls-auth-clients", "no"
        flags += "--tls-cert-file", f"{secrets}/node.pem", "--tls-key-file", f"{secrets}/node.key"
    with running("valkey-server", "--bind", "127.0.0.1", "--save", "", *flags):
        _await_port(_VALKEY_TLS_PORT if secrets else _VALKEY_PORT)
        yield Valkey(secrets and secrets / "ca.pem")


@contextlib.contextmanager
def mooncake(segment_bytes: int, buffers: list[Array], *, own: bool = False) -> Iterator[Mooncake]:
    """A master and our client. The memory is the client's `own`, or else a second process's."""
    os.environ.update(_MOONCAKE_TUNING)
    spec = find_spec("mooncake")
    assert spec and spec.origin
    master = Path(spec.origin).with_name("mooncake_master")
    master.chmod(0o755)  # the wheel leaves out its run bit
    holder = _MOONCAKE_SETUP.format(segment_bytes) + "print('ready', flush=True); input()"
    with contextlib.ExitStack() as stack:
        on_loopback = "--rpc_address=127.0.0.1", "--metrics_host=127.0.0.1"
        stack.enter_context(running(str(master), *on_loopback))
        _await_port(_MOONCAKE_PORT)
        if not own:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            process = stack.enter_context(running(sys.executable, "-c", holder, **pipes))
            assert process.stdout and b"ready\n" in process.stdout
        yield stack.enter_context(contextlib.closing(Mooncake(buffers, segment_bytes * own)))


def _await_port(port: int) -> None:
    for _ in range(200):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.05)
    raise TimeoutError(f"nothing listens on port {port}")
