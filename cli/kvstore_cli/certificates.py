"""A private certificate authority, and the certificates that it signs."""

import ipaddress
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

VALID_FOR = timedelta(days=3650)
_CLOCK_SKEW = timedelta(days=1)
_SIGNING_ONLY = x509.KeyUsage(
    key_cert_sign=True,
    crl_sign=True,
    digital_signature=False,
    content_commitment=False,
    key_encipherment=False,
    data_encipherment=False,
    key_agreement=False,
    encipher_only=False,
    decipher_only=False,
)


@dataclass(frozen=True)
class Identity:
    certificate: x509.Certificate
    key: ec.EllipticCurvePrivateKey

    @property
    def certificate_pem(self) -> str:
        return self.certificate.public_bytes(serialization.Encoding.PEM).decode()

    @property
    def key_pem(self) -> str:
        form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
        return self.key.private_bytes(*form, serialization.NoEncryption()).decode()


def authority() -> Identity:
    return _issue(
        "kvstore CA", None, [x509.BasicConstraints(ca=True, path_length=0), _SIGNING_ONLY]
    )


def for_node(issuer: Identity, hosts: Iterable[str]) -> Identity:
    names = x509.SubjectAlternativeName(map(_name_of, hosts))
    use = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
    return _issue("kvstore node", issuer, [names, use])


def for_client(issuer: Identity) -> Identity:
    """It is not valid for a server, so that no client can pose as a node."""
    use = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])
    return _issue("kvstore client", issuer, [use])


def _issue(name: str, issuer: Identity | None, extensions: list[x509.ExtensionType]) -> Identity:
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
    signer = issuer.key if issuer else key
    draft = x509.CertificateBuilder(
        issuer_name=issuer.certificate.subject if issuer else subject,
        subject_name=subject,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - _CLOCK_SKEW,
        not_valid_after=now + VALID_FOR,
    )
    # Python 3.13 verifies strictly, and wants these two.
    own_id = x509.SubjectKeyIdentifier.from_public_key(key.public_key())
    signer_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key())
    for extension in *extensions, own_id, signer_id:
        critical = isinstance(extension, x509.BasicConstraints | x509.KeyUsage)
        draft = draft.add_extension(extension, critical)
    return Identity(draft.sign(signer, hashes.SHA256()), key)


def _name_of(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
