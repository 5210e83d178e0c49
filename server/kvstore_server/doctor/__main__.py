"""Takes the node's flags as JSON, and prints the findings as JSON."""

import asyncio
import json
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kvstore_server import settings as config_module
from kvstore_server.doctor import drives, host, network, placement
from kvstore_server.doctor.finding import Finding
from kvstore_server.errors import SetupError
from kvstore_server.flash.format.keyfile import read_key
from kvstore_server.security import exposure, tenants
from kvstore_server.security.credentials import Credentials
from kvstore_server.sharding import layout


def examine(flags: dict[str, Any], config: Path | None) -> Iterator[Finding]:
    try:
        settings = config_module.load(flags, config)
        credentials = Credentials(settings)
        asyncio.run(credentials.read())
        shares = tenants.divide(settings, credentials.tenants)
        slices = layout.divide(settings, shares)
        read_key(settings.encryption_key)
    except SetupError as error:
        yield Finding.refusal("settings", error)
        return
    try:
        exposure.check(settings)
    except SetupError as error:
        # Only a warning: the node may get --tenants or --tls-cert, which the doctor does not take.
        yield Finding("security", "warn", "the node would not start as it is", str(error))
    folders = [drives.Folder(*drive) for drive in settings.drive]
    running = any(folder.in_use for folder in folders)
    interfaces = network.interfaces(settings.listen)
    yield placement.shards(slices)
    yield host.memory(settings, len(slices), len(shares), running)
    yield host.huge_pages()
    yield host.open_files()
    if folders:
        # A running node's AIO events are already counted as in use, so it needs no more.
        users = 0 if running else sum(bool(share.settings.drive) for share in shares.values())
        yield (aio := host.kernel_aio([users * len(each.drives) for each in slices]))
        yield from drives.examine(folders, measure=aio.status != "fail")
    speeds = [min(f.read_bytes_per_s, settings.drive_limit or f.read_bytes_per_s) for f in folders]
    # Folders on one device share its speed.
    flash_bytes_per_s = sum(dict(zip((f.device for f in folders), speeds, strict=True)).values())
    yield network.link(settings, interfaces, flash_bytes_per_s)
    yield placement.examine(settings.numa_node, slices, folders, interfaces)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # there is nothing to clean up
    given = json.loads(sys.argv[1])
    config_path = given.pop("config", None)
    json.dump([f.as_dict() for f in examine(given, config_path and Path(config_path))], sys.stdout)
