"""The commands that start a planned cluster, and an engine that uses it."""

import json
import os
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvstore.protocol import join_address
from kvstore_cli.errors import PlanError
from kvstore_cli.plan.engine import EngineModel
from kvstore_cli.plan.model import Model
from kvstore_cli.plan.storage import Storage

PORT = 7400
NEAR_ADDRESS = "127.0.0.1:7410"
_DNS_TARGET = f"dns://kvstore:{PORT}"
_FILE_SYSTEM_SHARE = 0.93  # ext4 keeps 5% for root, and some for itself
_CONNECTOR = "kvstore_client.engines.vllm"


@dataclass(frozen=True)
class Site:
    mount: str
    secrets: Path
    addresses: list[tuple[str, int]]  # of the nodes; none if DNS is to find them


def commands(model: Model, engine: EngineModel, store: Storage, site: Site) -> dict[str, Any]:
    if 0 < len(site.addresses) < store.nodes:
        raise PlanError(
            f"the plan has {store.nodes} nodes, but only {len(site.addresses)} have an --address"
        )
    addresses = site.addresses[: store.nodes]
    target = ",".join(join_address(*address) for address in addresses) or _DNS_TARGET
    client: dict[str, Any] = {"target": target, "replicas": store.parts.replicas}
    if store.near_ram_bytes:
        client["near"] = NEAR_ADDRESS
    if store.parts.codec:
        client["codec"] = store.parts.codec
    environment = {"KVSTORE_TOKEN_FILE": str(site.secrets / "default.token")}
    if store.parts.tls:
        environment |= {"KVSTORE_CA": str(site.secrets / "ca.pem"), "KVSTORE_TLS_NAME": "kvstore"}
    nodes = [_node(store, site, *address) for address in addresses or [("0.0.0.0", PORT)]]
    return {
        "secrets_command": shlex.join(["kvstore", "secrets", str(site.secrets)]),
        "command": nodes[0],
        "node_commands": nodes,
        "near_command": _near(store, site) if store.near_ram_bytes else None,
        "environment_command": shlex.join(["export", *map("=".join, environment.items())]),
        "status_command": shlex.join(["kvstore", "status", "--target", target, "--wait", "60"]),
        "engine_command": _vllm(model, engine, client),
        "client": client,
    }


def _node(store: Storage, site: Site, host: str, port: int) -> str:
    parts = store.parts
    size = int(parts.drive_bytes * _FILE_SYSTEM_SHARE)
    drive_size = f"{size // 10**9}GB" if size > 10**11 else f"{size // 10**6}MB"
    # Nodes that share a host each need drives of their own.
    before = site.addresses[: site.addresses.index((host, port))] if site.addresses else []
    first = store.drives_per_node * sum(other == host for other, _ in before)
    drives = range(first, first + store.drives_per_node)
    link_gigabits = store.links_per_node * parts.link_bytes_per_s * 8 / 1e9
    return _server(
        store,
        site,
        ("listen", join_address(host, port)),
        ("tcp-port", port + 1),
        ("ram", f"{store.ram_bytes_per_node >> 30}GiB"),
        *(("drive", f"{site.mount}{number}/kvstore:{drive_size}") for number in drives),
        ("shards", store.shards_per_node),
        ("max-blocks", store.max_blocks),
        ("link-speed", f"{link_gigabits:.6f}".rstrip("0").rstrip(".") + "Gbit/s"),
        ("headroom", f"{parts.headroom:g}"),
    )


def _near(store: Storage, site: Site) -> str:
    """It is one process, since shards would not speed a near cache up."""
    ram = "ram", f"{store.near_ram_bytes >> 30}GiB"
    return _server(
        store, site, ("listen", NEAR_ADDRESS), ram, ("max-blocks", store.near_max_blocks)
    )


def _server(store: Storage, site: Site, *flags: tuple[str, object]) -> str:
    flags += (("tenants", site.secrets / "tenants.toml"),)
    if store.parts.tls:
        flags += ("tls-cert", site.secrets / "node.pem"), ("tls-key", site.secrets / "node.key")
    words = [word for name, value in flags for word in (f"--{name}", str(value))]
    return shlex.join(["kvstore-server", *words, *["--allow-unencrypted"] * (not store.parts.tls)])


def _vllm(model: Model, engine: EngineModel, client: dict[str, Any]) -> str:
    transfer: dict[str, Any] = {"kv_connector": "KVStoreConnector", "kv_role": "kv_both"}
    if model.needs_the_tier:
        tier = {"type": "KVStoreTier", "module_path": f"{_CONNECTOR}.offloading"} | client
        # Every load passes through this buffer, so it holds all that the engine can run at once.
        running = min(engine.conversations, engine.workload.users) or 1
        extra = {"spec_name": "TieringOffloadingSpec", "secondary_tiers": [tier]}
        transfer["kv_connector"] = "OffloadingConnector"
        client = extra | {"cpu_bytes_to_use": running * engine.room_bytes}
    else:
        transfer["kv_connector_module_path"] = _CONNECTOR
    name = os.path.expanduser(model.name)
    words = ["vllm", "serve", os.path.dirname(name) or "." if os.path.isfile(name) else name]
    words += ["--tensor-parallel-size", str(engine.tensor_parallel)]
    if engine.cache.dtype in ("fp8", "nvfp4"):
        words += ["--kv-cache-dtype", engine.cache.dtype]
    elif engine.cache.dtype != "bfloat16":
        words += ["--dtype", engine.cache.dtype]
    if engine.cache.state_bytes:
        words.append("--enable-prefix-caching")
    transfer["kv_connector_extra_config"] = client
    return shlex.join([*words, "--kv-transfer-config", json.dumps(transfer)])
