"""How a client connects to a node: its lane, its token and its TLS."""

import os
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import grpc

from kvstore.protocol import split_address
from kvstore.system import LINUX
from kvstore.tokens import checked_token
from kvstore.wire.tls import SEALED_PROTOCOL
from kvstore_client.node.writer import chosen_writer

LANES = ("shm", "tcp", "grpc")  # fastest first
TLS_VARIABLES = "KVSTORE_CA", "KVSTORE_CLIENT_CERT", "KVSTORE_CLIENT_KEY", "KVSTORE_TLS_NAME"

File = str | os.PathLike[str]


@dataclass(frozen=True)
class Tls:
    """Without `ca`, the system's authorities are trusted. `cert` and `key` are for mutual TLS.

    `name` is what a node's certificate must say, if not the host in the target.
    """

    ca: File | None = None
    cert: File | None = None
    key: File | None = None
    name: str | None = None

    def for_tcp(self) -> ssl.SSLContext:
        context = ssl.create_default_context(cafile=self.ca)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.set_alpn_protocols([SEALED_PROTOCOL])
        if self.cert:
            context.load_cert_chain(self.cert, self.key, password="")  # never ask the terminal
        return context

    def for_grpc(self) -> grpc.ChannelCredentials:
        files = self.ca or ssl.get_default_verify_paths().cafile, self.key or self.cert, self.cert
        return grpc.ssl_channel_credentials(*(Path(f).read_bytes() if f else None for f in files))


@dataclass(frozen=True)
class Dialer:
    """Files are read anew for each session, so that tokens and certificates can rotate."""

    lane: str = "auto"
    token: str | Path = field(default="", repr=False)
    tls: Tls | None = None
    writer: str | None = None

    @classmethod
    def of(
        cls,
        lane: str = "auto",
        token: File | None = None,
        tls: Any = None,
        writer: str | None = None,
    ) -> Self:
        """Checks the options of `Client`, and fills those that are None from the environment."""
        if lane not in ("auto", *LANES):
            raise ValueError(f"lane must be auto, shm, tcp or grpc, not {lane!r}")
        if not LINUX:
            if lane not in ("auto", "grpc"):
                raise ValueError(f"the {lane} lane needs Linux; this system has only the grpc lane")
            lane = "grpc"
        if token is None:
            file = os.environ.get("KVSTORE_TOKEN_FILE")
            token = os.environ.get("KVSTORE_TOKEN") or (Path(file) if file else "")
        dialer = cls(
            lane, token if isinstance(token, str) else Path(token), _tls(tls), chosen_writer(writer)
        )
        try:
            dialer.read_token()
        except OSError as error:
            raise ValueError(f"cannot use the token: {error}") from None
        try:
            if dialer.tls:
                dialer.tls.for_tcp()
        except OSError as error:
            raise ValueError(f"cannot use the files of {dialer.tls}: {error.strerror}") from None
        return dialer

    def read_token(self) -> str:
        if isinstance(self.token, str):
            return self.token and checked_token(self.token)
        try:
            return checked_token(self.token.read_text("utf-8-sig", "replace"))
        except ValueError as error:
            raise OSError(f"{str(self.token)!r} holds no token: {error}") from None

    def endpoint(self, address: str) -> "Endpoint":
        name = (self.tls and self.tls.name) or split_address(address)[0]
        return Endpoint(address, self.read_token(), self.tls, name)


@dataclass(frozen=True)
class Endpoint:
    """A node's address, the token to show there, and the name that its certificate must have."""

    address: str
    token: str = field(repr=False)
    tls: Tls | None
    node_name: str
    shard: int | None = None  # that the node is to hand the connection to


def _tls(option: Any) -> Tls | None:
    match option:
        case None:
            given = [os.environ.get(name) or None for name in TLS_VARIABLES]
            return Tls(*given) if any(given) else None
        case bool():
            return Tls() if option else None
        case str() | os.PathLike():
            return Tls(option)
        case dict():
            return Tls(**option)
        case Tls():
            return option
    raise TypeError(f"tls must be a bool, a CA's file or a Tls, not {type(option).__name__}")
