"""The node's TLS identity, in the forms that gRPC and the `tcp` lane need."""

import logging
import ssl
from pathlib import Path
from typing import Any, NoReturn, Self

import grpc

from kvstore_server.errors import SetupError
from kvstore_server.settings import Settings

log = logging.getLogger(__name__)


class Certificate:
    """With `client_ca`, each client must show a certificate too."""

    def __init__(self, chain: Path, key: Path, client_ca: Path | None) -> None:
        self._chain, self._key, self._client_ca = chain, key, client_ca
        self._load()

    @classmethod
    def of(cls, settings: Settings) -> Self | None:
        if settings.tls_cert and settings.tls_key:
            return cls(settings.tls_cert, settings.tls_key, settings.tls_client_ca)
        if settings.tls_cert or settings.tls_key or settings.tls_client_ca:
            raise SetupError("TLS needs both --tls-cert and --tls-key")
        return None

    def reread(self) -> None:
        self._load()
        log.info("new connections get the certificate in %r", str(self._chain))

    def for_grpc(self) -> grpc.ServerCredentials:
        given = self._for_grpc

        def changed() -> Any:
            nonlocal given
            before, given = given, self._for_grpc
            return None if given is before else given

        return grpc.dynamic_ssl_server_credentials(given, changed, self._client_ca is not None)

    def _load(self) -> None:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.num_tickets = 0
        chain, key = _read(self._chain, "--tls-cert"), _read(self._key, "--tls-key")
        client_ca = _read(self._client_ca, "--tls-client-ca") if self._client_ca else None
        try:
            context.load_cert_chain(self._chain, self._key, _no_passphrase)
        except OSError as error:
            mismatch = getattr(error, "reason", "") == "KEY_VALUES_MISMATCH"
            cause = "do not belong together" if mismatch else "are not a certificate and key in PEM"
            raise SetupError(f"--tls-cert and --tls-key {cause}") from None
        if not _suits_grpc(chain):
            raise SetupError("--tls-cert must have an RSA or ECDSA key, as gRPC takes no other")
        if self._client_ca:
            context.verify_mode = ssl.CERT_REQUIRED
            try:
                context.load_verify_locations(self._client_ca)
            except OSError:
                raise SetupError("--tls-client-ca is not a certificate in PEM") from None
        self.for_tcp = context
        self._for_grpc = grpc.ssl_server_certificate_configuration([(key, chain)], client_ca)


def _read(path: Path, flag: str) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise SetupError(f"cannot read {flag} {str(path)!r}: {error.strerror}") from None


def _suits_grpc(chain: bytes) -> bool:
    from cryptography import x509  # it takes 8 MiB, which a node without TLS is spared
    from cryptography.hazmat.primitives.asymmetric import ec, rsa

    key = x509.load_pem_x509_certificates(chain)[0].public_key()
    return isinstance(key, rsa.RSAPublicKey | ec.EllipticCurvePublicKey)


def _no_passphrase() -> NoReturn:
    raise SetupError("--tls-key has a passphrase; remove it with `openssl pkey`")
