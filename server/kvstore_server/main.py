"""The `kvstore-server` command."""

import asyncio
import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
import uvloop
from typer import Option

from kvstore.commands import Version, new_app, run_command
from kvstore.units import show_size
from kvstore_server import failures, node
from kvstore_server import settings as config_module
from kvstore_server.errors import SetupError
from kvstore_server.flags import Config, with_flags
from kvstore_server.flash.check import check as check_drive
from kvstore_server.flash.device.files import Files
from kvstore_server.flash.format.keyfile import read_key, tenant_key
from kvstore_server.host import heap, numa, shortage
from kvstore_server.monitoring import logs
from kvstore_server.security import tenants
from kvstore_server.settings import NODE_FLAGS, Settings

# For small files, checksums and etcd. It is as many as asyncio would start when it needs them.
_SPARE_THREADS = min(32, (os.cpu_count() or 1) + 4)

app = new_app()


@app.command()
@with_flags(NODE_FLAGS)
def serve(
    *,
    config: Config = None,
    check: Annotated[
        bool, Option("--check", help="Verify every block on the drives, change nothing, and exit.")
    ] = False,
    version: Version = False,
    **flags: Any,
) -> None:
    """A kvstore node: KV-cache blocks in RAM and on striped flash.

    Each setting is also a KVSTORE_* variable, such as KVSTORE_RAM. Flags come first, then
    variables, then the file.
    """
    given = {name: value for name, value in flags.items() if value is not None}
    try:
        settings = config_module.load(given, config)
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
    shortage.allow_most_files()
    heap.configure()
    loop = uvloop.new_event_loop()
    asyncio.set_event_loop(loop)
    failures.exit_on_failure(loop)
    loop.set_default_executor(shortage.started_threads(_SPARE_THREADS, "spare"))
    try:
        loop.run_until_complete(node.run(settings, open_folder))
    except SetupError:
        raise
    except Exception as error:  # noqa: BLE001 (it is logged)
        failures.crash(error)
    # Everything is synced by now. An ordinary exit would wait for every thread, and one that is
    # stuck on a hung drive would keep the process alive.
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
