"""A node's id, and its entry in etcd, by which clients find it."""

import asyncio
import contextlib
import logging
import os
import re
import secrets
import socket
from collections import Counter
from collections.abc import AsyncIterator
from hashlib import sha256
from pathlib import Path

from kvstore.etcd import Etcd, EtcdAccess
from kvstore.protocol import join_address, split_address
from kvstore_server.errors import SetupError
from kvstore_server.host.folders import sync_folder
from kvstore_server.settings import NODE_ID, Settings
from kvstore_server.waiting import Tasks

log = logging.getLogger(__name__)

ID_FILE = "kvstore.node"
_LEASE_S = 10
_RENEW_S = 1.0
_LEAVE_S = 2.0  # how long a stopping node waits for etcd to take its entry out


def identify(chosen: str | None, folders: list[Path], address: str) -> str:
    """The id that places blocks on this node. Every drive keeps it, so that any may be lost."""
    kept = {folder: _read_id(folder) for folder in folders}
    votes = Counter(sorted(filter(None, kept.values())))
    # A node with no drives has nowhere to keep an id. One made from its address is the same after a
    # restart, so the other nodes' blocks stay where placement looks for them.
    by_address = sha256(f"{socket.gethostname()} {address}".encode()).hexdigest()[:16]
    fresh = secrets.token_hex(8) if folders else by_address
    node_id = chosen or max(votes, key=votes.__getitem__, default=fresh)
    for folder in folders:
        if kept[folder] != node_id:
            _write_id(folder, node_id)
    return node_id


def open_etcd(settings: Settings) -> Etcd | None:
    if not settings.etcd:
        return None
    password = settings.etcd_password and settings.etcd_password.get_secret_value()
    files = settings.etcd_ca, settings.etcd_cert, settings.etcd_key
    try:
        access = EtcdAccess(*files, settings.etcd_user, password or None)
        return Etcd(settings.etcd, settings.cluster, access)
    except ValueError as error:
        raise SetupError(f"cannot use --etcd: {error}") from None


def public_address(settings: Settings, port: int) -> str:
    """Where clients should reach a node that listens on this port."""
    host, own_port = split_address(settings.advertise or settings.listen)
    return join_address(host, own_port or port)


@contextlib.asynccontextmanager
async def registered(etcd: Etcd, address: str, node_id: str) -> AsyncIterator[None]:
    """Keeps the node in etcd. The node serves on whether or not etcd answers."""
    leaving = asyncio.Event()
    task = Tasks().start(_stay_registered(etcd, address, node_id, leaving))
    try:
        yield
    finally:
        leaving.set()
        await asyncio.wait([task], timeout=_LEAVE_S)
        task.cancel()


async def _stay_registered(etcd: Etcd, address: str, node_id: str, leaving: asyncio.Event) -> None:
    lease, failing = "", False
    while not leaving.is_set():
        try:
            renewed = await asyncio.to_thread(etcd.renew, lease) if lease else False
            if not renewed:
                lease = await asyncio.to_thread(etcd.register, address, node_id, _LEASE_S)
                log.info("registered in etcd as %s", address)
            failing = False
        except (ConnectionError, KeyError, TypeError, ValueError) as error:  # or a malformed reply
            log.log(logging.DEBUG if failing else logging.WARNING, "%r; trying on", str(error))
            failing = True
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(leaving.wait(), _RENEW_S)
    if lease:
        with contextlib.suppress(ConnectionError):  # it runs out by itself
            await asyncio.to_thread(etcd.revoke, lease)


def _read_id(folder: Path) -> str:
    try:
        text = (folder / ID_FILE).read_text("ascii", "replace")
    except OSError:
        return ""
    return text.strip() if re.fullmatch(NODE_ID + "\n", text) else ""


def _write_id(folder: Path, node_id: str) -> None:
    try:
        with open(folder / ID_FILE, "w", opener=_open_no_link) as file:
            print(node_id, file=file, flush=True)
            os.fsync(file.fileno())
        sync_folder(folder)
    except OSError as error:
        log.warning("cannot keep the node's id in %r: %s", str(folder), error.strerror)


def _open_no_link(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)
