"""The `kvstore-server` command."""

import asyncio
import logging
import os
import resource
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
import uvloop
from typer import Option

from kvstore.commands import Version, new_app, run_command
from kvstore.units import show_size
from kvstore_server import node
from kvstore_server import settings as config_module
from kvstore_server.errors import SetupError
from kvstore_server.flash.check import check as check_drive
from kvstore_server.flash.device.files import Files
from kvstore_server.flash.format.keyfile import read_key, tenant_key
from kvstore_server.host import heap, numa
from kvstore_server.monitoring import logs
from kvstore_server.security import tenants
from kvstore_server.settings import Settings

app = new_app()


def _text(metavar: str, description: str) -> Any:
    return Option(metavar=metavar, help=description, show_default=False)


@app.command()
def serve(
    context: typer.Context,
    listen: Annotated[
        str | None, _text("HOST:PORT", "gRPC address. Default 127.0.0.1:7400.")
    ] = None,
    ram: Annotated[
        str | None, _text("SIZE", "RAM for blocks, taken at start. Default 1GiB.")
    ] = None,
    drive: Annotated[
        list[str] | None, _text("FOLDER:SIZE", "A drive to stripe over. Repeat it for each one.")
    ] = None,
    max_blocks: Annotated[
        str | None,
        _text(
            "N", "Cap on the index. Default: what fits in 256MiB or a quarter of --ram, if more."
        ),
    ] = None,
    max_age: Annotated[
        str | None, _text("DURATION", "Expire each block this long after it was stored: 12h, 7d.")
    ] = None,
    eviction: Annotated[
        str | None, _text("POLICY", "adaptive, the default, or lru to compare it with.")
    ] = None,
    drive_limit: Annotated[
        str | None, _text("RATE", "Cap on each drive's bandwidth, such as 200MB/s.")
    ] = None,
    drive_write_budget: Annotated[
        str | None, _text("SIZE", "The most to write to each drive in a day (UTC).")
    ] = None,
    encryption_key: Annotated[
        str | None, _text("FILE", "Encrypt the drives with this key: 64 hex digits.")
    ] = None,
    headroom: Annotated[
        str | None,
        _text(
            "X", "Bandwidth kept for bursts, as a multiple of average demand. Default 2; 1 is off."
        ),
    ] = None,
    link_speed: Annotated[
        str | None, _text("RATE", "Such as 25Gbit/s. Default: what the system reports.")
    ] = None,
    tcp_port: Annotated[
        str | None, _text("PORT", "Port of the tcp lane, for a firewall. Default: any free one.")
    ] = None,
    socket: Annotated[
        str | None, _text("PATH", "Unix socket of the shm lane, to share between containers.")
    ] = None,
    node_id: Annotated[
        str | None, _text("NAME", "Places blocks in a cluster. Default: the one on the drives.")
    ] = None,
    advertise: Annotated[
        str | None, _text("HOST[:PORT]", "Where clients should reach this node, if not --listen.")
    ] = None,
    etcd: Annotated[
        str | None, _text("HOST:PORT,...", "Register in this etcd, for etcd:// clients.")
    ] = None,
    cluster: Annotated[str | None, _text("NAME", "The cluster in etcd. Default: default.")] = None,
    etcd_ca: Annotated[str | None, _text("FILE", "Use TLS to etcd, and trust this CA.")] = None,
    etcd_cert: Annotated[str | None, _text("FILE", "A client certificate for etcd.")] = None,
    etcd_key: Annotated[str | None, _text("FILE", "That certificate's key.")] = None,
    etcd_user: Annotated[
        str | None, _text("NAME", "A user of etcd. Its password is KVSTORE_ETCD_PASSWORD.")
    ] = None,
    numa_node: Annotated[
        str | None, _text("N", "Keep the threads and memory on this NUMA node.")
    ] = None,
    tenants: Annotated[
        str | None, _text("FILE", "Tokens and quotas, in TOML. `kvstore secrets` makes one.")
    ] = None,
    tls_cert: Annotated[str | None, _text("FILE", "Use TLS, with this certificate chain.")] = None,
    tls_key: Annotated[str | None, _text("FILE", "That certificate's key.")] = None,
    tls_client_ca: Annotated[
        str | None, _text("FILE", "Admit only clients with a certificate from this CA.")
    ] = None,
    allow_unauthenticated: Annotated[
        bool,
        Option("--allow-unauthenticated", help="Let anyone on the network read, write and erase."),
    ] = False,
    allow_unencrypted: Annotated[
        bool,
        Option("--allow-unencrypted", help="Send blocks and tokens over the network in the clear."),
    ] = False,
    metrics: Annotated[
        str | None, _text("HOST:PORT", "Serve /metrics, /healthz and /readyz here, over HTTP.")
    ] = None,
    log_level: Annotated[str | None, _text("LEVEL", "debug, info, warning or error.")] = None,
    config: Annotated[
        Path | None,
        Option(metavar="FILE", envvar="KVSTORE_CONFIG", help="TOML file with any of these flags."),
    ] = None,
    check: Annotated[
        bool, Option("--check", help="Verify every block on the drives, change nothing, and exit.")
    ] = False,
    version: Version = False,
) -> None:
    """A kvstore node: KV-cache blocks in RAM and on striped flash.

    Each setting is also a KVSTORE_* variable, such as KVSTORE_RAM. Flags come first, then
    variables, then the file.
    """
    flags = {
        k: v
        for k, v in context.params.items()
        if k in Settings.model_fields and v not in (None, (), False)
    }
    try:
        settings = config_module.load(flags, config)
        logs.configure(settings.log_level)
        if check:
            raise typer.Exit(_check(settings))
        run(settings)
    except SetupError as error:
        print(f"kvstore-server: {error}", file=sys.stderr)
        raise typer.Exit(2) from None


def run(settings: Settings, open_folder: Callable[[Path], Files] = Files) -> None:
    if settings.numa_node is not None:
        numa.bind(settings.numa_node)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    heap.configure()
    loop = uvloop.new_event_loop()
    asyncio.set_event_loop(loop)
    loop.run_until_complete(node.run(settings, open_folder))
    # All is synced. An ordinary exit would wait for every thread, even one on a hung drive.
    logging.shutdown()
    os._exit(0)


def _check(settings: Settings) -> int:
    if not settings.drive:
        raise SetupError("--check needs the drives to check; add --drive FOLDER:SIZE")
    damaged, key = False, read_key(settings.encryption_key)
    found = (tenants.found_on(drive) or {drive: tenants.DEFAULT} for drive, _ in settings.drive)
    for folder, tenant in (item for on_drive in found for item in on_drive.items()):
        report = check_drive(folder, tenant_key(key, tenant))
        damaged |= report.bad_blocks > 0
        print(
            f"{folder}: {report.good_blocks} good blocks ({show_size(report.good_bytes)}), "
            f"{report.bad_blocks} damaged"
        )
    return int(damaged)


def main() -> None:
    run_command(app, "kvstore-server")
