"""The `kvstore-server` command."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from kvstore.commands import Version, new_app, run_command
from kvstore.units import show_size
from kvstore_server import node, process
from kvstore_server import settings as config_module
from kvstore_server.errors import SetupError
from kvstore_server.flags import Config, with_flags
from kvstore_server.flash.check import check as check_drive
from kvstore_server.flash.device.files import Files
from kvstore_server.flash.format.keyfile import read_key, tenant_key
from kvstore_server.host import numa
from kvstore_server.monitoring import logs
from kvstore_server.security import tenants
from kvstore_server.settings import NODE_FLAGS, Settings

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
    process.run(lambda: node.run(settings, open_folder))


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
