"""What a node must have before it listens beyond loopback."""

import logging
import shlex
import socket

from kvstore.protocol import split_address
from kvstore_server.errors import SetupError
from kvstore_server.host.listeners import addresses_of
from kvstore_server.settings import Settings

log = logging.getLogger(__name__)


def check(settings: Settings) -> None:
    host = split_address(settings.listen)[0]
    # gRPC listens on every address that a name has.
    if all(address.is_loopback for address in addresses_of(host)):
        return
    needs, flags, waivers = [], [], []
    if not (settings.tenants or settings.allow_unauthenticated):
        needs.append("tokens")
        flags.append("--tenants secrets/tenants.toml")
        waivers.append("--allow-unauthenticated")
    if not (settings.tls_cert or settings.allow_unencrypted):
        needs.append("TLS")
        flags.append("--tls-cert secrets/node.pem --tls-key secrets/node.key")
        waivers.append("--allow-unencrypted")
    if needs:
        raise SetupError(
            f"{settings.listen} is not loopback, so it needs {' and '.join(needs)}. Run "
            f"`kvstore secrets secrets --host {shlex.quote(_public_name(settings))}` and add "
            f"`{' '.join(flags)}`, or on a trusted fabric add `{' '.join(waivers)}`"
        )
    if not (settings.tenants or settings.tls_client_ca):
        log.warning("whoever reaches %s can read, write and erase its blocks", settings.listen)


def _public_name(settings: Settings) -> str:
    host = split_address(settings.advertise or settings.listen)[0]
    return socket.gethostname() if host in ("0.0.0.0", "::") else host
