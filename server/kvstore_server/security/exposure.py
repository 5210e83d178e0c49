"""Whom a node serves without tokens, and what it must have to listen beyond loopback."""

import logging
import shlex
import socket

from kvstore.protocol import split_address
from kvstore_server.errors import SetupError
from kvstore_server.host import peers
from kvstore_server.host.listeners import addresses_of, listen
from kvstore_server.settings import Settings

log = logging.getLogger(__name__)


def is_owner_only(settings: Settings) -> bool:
    """Whether the node has no way to know a client but by its user, and so admits only its own."""
    return not (settings.tenants or settings.tls_client_ca or settings.allow_unauthenticated)


def check(settings: Settings) -> None:
    host = split_address(settings.listen)[0]
    # The node listens on every address that a name has.
    if all(address.is_loopback for address in addresses_of(host)):
        if is_owner_only(settings):
            _check_users_are_known(host)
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


def _check_users_are_known(host: str) -> None:
    """A sandbox may hide sockets' users, and a user namespace may not map the node's own user."""
    with listen(host, 0, "--listen") as (listener, *_), socket.socket(listener.family) as client:
        client.connect(listener.getsockname())
        with listener.accept()[0] as accepted:
            if peers.identify(accepted).user is None:
                raise SetupError(
                    "this system does not tell which user a connection comes from, so the node "
                    "cannot keep other users out. Run `kvstore secrets secrets` and add `--tenants "
                    "secrets/tenants.toml`, or if you trust them all add `--allow-unauthenticated`"
                )


def _public_name(settings: Settings) -> str:
    host = split_address(settings.advertise or settings.listen)[0]
    return socket.gethostname() if host in ("0.0.0.0", "::") else host
