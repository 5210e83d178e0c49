"""The node's TLS identity, in the forms that gRPC and the `tcp` lane need."""

import contextlib
import os
import ssl
from collections.abc import Iterator
from typing import Any, NoReturn

import grpc

from kvstore.wire.tls import SEALED_PROTOCOL
from kvstore_server.errors import SetupError


class Certificate:
    """Takes PEM. With `client_ca`, each client must show a certificate too."""

    def __init__(self, chain: bytes, key: bytes, client_ca: bytes | None = None) -> None:
        self._checks_clients = client_ca is not None
        self.replace(chain, key, client_ca)

    def for_grpc(self) -> grpc.ServerCredentials:
        """gRPC calls `changed` for each new connection, and so follows `replace`."""
        given = self._for_grpc

        def changed() -> Any:
            nonlocal given
            before, given = given, self._for_grpc
            return None if given is before else given

        return grpc.dynamic_ssl_server_credentials(given, changed, self._checks_clients)

    def replace(self, chain: bytes, key: bytes, client_ca: bytes | None = None) -> None:
        """New connections get these. If they are bad, it raises and keeps the old ones."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.num_tickets = 0
        context.set_alpn_protocols([SEALED_PROTOCOL])
        try:
            with _as_file(chain) as chain_file, _as_file(key) as key_file:
                context.load_cert_chain(chain_file, key_file, _refuse_passphrase)
        except OSError as error:
            mismatch = getattr(error, "reason", "") == "KEY_VALUES_MISMATCH"
            cause = "do not belong together" if mismatch else "are not a certificate and key in PEM"
            raise SetupError(f"--tls-cert and --tls-key {cause}") from None
        if not _suits_grpc(chain):
            raise SetupError("--tls-cert must have an RSA or ECDSA key, as gRPC takes no other")
        if client_ca is not None:
            context.verify_mode = ssl.CERT_REQUIRED
            try:
                with _as_file(client_ca) as file:
                    context.load_verify_locations(file)
            except OSError:
                raise SetupError("--tls-client-ca is not a certificate in PEM") from None
        self.pem, self.for_tcp = (chain, key, client_ca), context
        self._for_grpc = grpc.ssl_server_certificate_configuration([(key, chain)], client_ca)


@contextlib.contextmanager
def _as_file(content: bytes) -> Iterator[str]:
    """A path to these bytes in memory. `ssl` loads only from paths, and the real ones may hang."""
    with open(os.memfd_create("pem"), "wb") as file:
        file.write(content)
        file.flush()
        yield f"/proc/self/fd/{file.fileno()}"


def _suits_grpc(chain: bytes) -> bool:
    from cryptography import x509  # it takes 8 MiB, which a node without TLS is spared
    from cryptography.hazmat.primitives.asymmetric import ec, rsa

    key = x509.load_pem_x509_certificates(chain)[0].public_key()
    return isinstance(key, rsa.RSAPublicKey | ec.EllipticCurvePublicKey)


def _refuse_passphrase() -> NoReturn:
    raise SetupError("--tls-key has a passphrase; remove it with `openssl pkey`")
