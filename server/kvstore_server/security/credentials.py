"""Reads the tenants file and the certificate, at start and whenever they change.

They often lie on a network mount, which may hang. So the loop touches them only through aiofiles,
which waits in a thread, and the node serves on with what it read before.
"""

import asyncio
import logging
from collections.abc import Callable, Mapping
from pathlib import Path

import aiofiles
import aiofiles.os

from kvstore_server.errors import SetupError
from kvstore_server.security import tenants
from kvstore_server.security.certificate import Certificate
from kvstore_server.security.tenants import TenantsFile
from kvstore_server.settings import Settings, unreadable

log = logging.getLogger(__name__)

_POLL_S = 0.5
_SLOW_S = 10.0


class Credentials:
    """Call `read`. Then run each `follow_` in its own task, so that neither waits for the other."""

    def __init__(self, settings: Settings) -> None:
        cert, key, client_ca = settings.tls_cert, settings.tls_key, settings.tls_client_ca
        if (cert or key or client_ca) and not (cert and key):
            raise SetupError("TLS needs both --tls-cert and --tls-key")
        self.certificate: Certificate | None = None
        self.tenants: TenantsFile | None = None  # as it was at start
        self._settings = settings
        self._tls = _FileGroup({"--tls-cert": cert, "--tls-key": key, "--tls-client-ca": client_ca})
        self._tenants = _FileGroup({"--tenants": settings.tenants})

    async def read(self) -> None:
        if self._settings.tls_cert:
            self.certificate = Certificate(*await self._tls.read())
        if path := self._settings.tenants:
            self.tenants = tenants.parse(path, *await self._tenants.read())

    async def follow_certificate(self, on_change: Callable[..., None]) -> None:
        """`on_change` is given the arguments for `Certificate.replace`."""
        await self._tls.follow(on_change)

    async def follow_tenants(self, on_change: Callable[[TenantsFile], None]) -> None:
        if path := self._settings.tenants:
            await self._tenants.follow(lambda raw: on_change(tenants.parse(path, raw)))


class _FileGroup:
    """Files that are read together, by the flags that name them."""

    def __init__(self, paths: Mapping[str, Path | None]) -> None:
        self._paths = {flag: path for flag, path in paths.items() if path}
        self._names = ", ".join(repr(str(path)) for path in self._paths.values())
        self._last_read: object = None

    async def read(self) -> list[bytes]:
        versions = await self._versions()  # first, so that no change is missed
        contents = [await _read(path, flag) for flag, path in self._paths.items()]
        self._last_read = versions  # only now, so that a read that fails is tried again
        return contents

    async def follow(self, on_change: Callable[..., None]) -> None:
        """Calls `on_change` with the files' contents after each change."""
        loop, seen = asyncio.get_running_loop(), None
        logged: object = None  # the last error, and for which version of the files
        while True:
            await asyncio.sleep(_POLL_S)
            warning = loop.call_later(_SLOW_S, self._warn_of_hang)
            try:
                before, seen = seen, await self._versions()
                # Wait until two polls agree, since a file that just changed may be half written.
                if seen == before != self._last_read:
                    on_change(*await self.read())
                    log.info("took up the change to %s", self._names)
            except SetupError as error:
                if logged != (seen, str(error)):
                    log.error("%s; keeping what was read before", error)
                logged = seen, str(error)
            except Exception:  # whatever is in the files, it is no reason to stop serving
                log.exception("cannot take up %s; keeping what was read before", self._names)
            finally:
                warning.cancel()

    def _warn_of_hang(self) -> None:
        log.warning("reading %s hangs; keeping what was read before", self._names)

    async def _versions(self) -> object:
        """A value that changes whenever one of the files does, or whether it can be found."""
        try:
            stats = [await aiofiles.os.stat(path) for path in self._paths.values()]
        except OSError as error:
            return error.errno
        return [(stat.st_ino, stat.st_ctime_ns, stat.st_size) for stat in stats]


async def _read(path: Path, flag: str) -> bytes:
    try:
        async with aiofiles.open(path, "rb") as file:
            return await file.read()
    except OSError as error:
        raise unreadable(path, flag, error) from None
