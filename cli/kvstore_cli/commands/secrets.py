"""`kvstore secrets`: tokens and certificates for a node or a cluster."""

import json
import os
import re
import shlex
from functools import partial
from pathlib import Path
from secrets import token_hex
from typing import Annotated

from typer import Argument, BadParameter, Option

from kvstore.commands import printable
from kvstore.tokens import TENANT_NAME
from kvstore_cli import certificates, options
from kvstore_cli.errors import CommandError

_ALWAYS = "kvstore", "localhost", "127.0.0.1", "::1"
_HOST = r"(\*\.)?[A-Za-z0-9_.-]+|[0-9A-Fa-f.]*:[0-9A-Fa-f.]*:[0-9A-Fa-f:.]*"


def secrets(
    folder: Annotated[Path, Argument(help="Where to put them. No file there is replaced.")],
    host: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A name or address by which clients reach a node. Repeatable."),
    ] = None,
    tenant: Annotated[
        list[str] | None, Option(metavar="NAME", help="Repeatable. Default: one, named default.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Make tokens, certificates and a key for the drives. One set serves a whole cluster."""
    hosts = list(dict.fromkeys([*_ALWAYS, *(name.strip().strip("[]") for name in host or ())]))
    tenants = list(dict.fromkeys(tenant or ["default"]))
    for name in hosts:
        if not re.fullmatch(_HOST, name):
            raise BadParameter(f"--host {name!r} is not a name or an address; leave out any port")
    for name in tenants:
        if not re.fullmatch(TENANT_NAME, name) or name == "admin":
            raise BadParameter(
                f"--tenant {name!r} is `admin`, or not up to 64 letters, digits, '.', '_' and '-'"
            )
    _write(folder, files := _make(hosts, tenants))
    report = {"folder": str(folder), "files": list(files), "hosts": hosts, "tenants": tenants}
    print(json.dumps(report, indent=2) if as_json else _instructions(folder, tenants[0]))


def _make(hosts: list[str], tenants: list[str]) -> dict[str, str]:
    """The authority's key is not kept, so it cannot be stolen."""
    issuer = certificates.authority()
    node, client = certificates.for_node(issuer, hosts), certificates.for_client(issuer)
    tokens = {name: token_hex(32) for name in ("admin", *tenants)}
    tables = (f'[tenants."{name}"]\ntoken = "{tokens[name]}"\n' for name in tenants)
    return {
        "ca.pem": issuer.certificate_pem,
        "node.pem": node.certificate_pem,
        "node.key": node.key_pem,
        "client.pem": client.certificate_pem,
        "client.key": client.key_pem,
        "at-rest.key": token_hex(32) + "\n",
        **{f"{name}.token": f"{token}\n" for name, token in tokens.items()},
        "tenants.toml": "\n".join([f'admin_token = "{tokens["admin"]}"\n', *tables]),
    }


def _write(folder: Path, files: dict[str, str]) -> None:
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if taken := [name for name in files if os.path.lexists(folder / name)]:
            raise CommandError(f"{str(folder / taken[0])!r} exists; choose another folder")
        for name, text in files.items():
            mode = 0o644 if name.endswith(".pem") else 0o600
            with open(folder / name, "x", opener=partial(os.open, mode=mode)) as file:
                file.write(text)
    except OSError as error:
        raise CommandError(f"cannot write to {str(folder)!r}: {error.strerror}") from None


def _instructions(folder: Path, tenant: str) -> str:
    def path(name: str) -> str:
        return printable(shlex.quote(str(folder / name)))

    return f"""\
Made the secrets in {path("")}. On each node:

  kvstore-server --listen 0.0.0.0:7400 --tenants {path("tenants.toml")} \\
      --tls-cert {path("node.pem")} --tls-key {path("node.key")}

For engines and commands (clear, mode and drain need admin.token instead):

  export KVSTORE_CA={path("ca.pem")} KVSTORE_TOKEN_FILE={path(f"{tenant}.token")}"""
