"""The few calls to etcd that membership needs, over its JSON gateway.

A cluster is the keys /kvstore/CLUSTER/nodes/ADDRESS, each under its node's lease.

No library serves: aetcd has no TLS, and etcd3gw takes no password and only one endpoint.
"""

import base64
import contextlib
import http.client
import json
import re
import ssl
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kvstore.protocol import address_list, join_address, split_address

_TIMEOUT_S = 2.0


@dataclass(frozen=True)
class EtcdAccess:
    """How to get into etcd. Giving `ca` or `cert` turns TLS on."""

    ca: Path | str | None = None
    cert: Path | str | None = None
    key: Path | str | None = None
    user: str | None = None
    password: str | None = field(default=None, repr=False)

    def tls(self) -> ssl.SSLContext | None:
        if self.key and not self.cert:
            raise ValueError("etcd's client key needs its certificate too")
        if not (self.ca or self.cert):
            return None
        try:
            context = ssl.create_default_context(cafile=self.ca)
            if self.cert:
                context.load_cert_chain(self.cert, self.key, password="")
        except OSError as error:
            files = ", ".join(repr(str(path)) for path in (self.ca, self.cert, self.key) if path)
            raise ValueError(f"cannot load etcd's TLS files {files}: {error.strerror}") from None
        return context


class Etcd:
    """For one thread. Any failure is a ConnectionError, and moves on to the next endpoint."""

    def __init__(self, endpoints: str, cluster: str, access: EtcdAccess) -> None:
        if not re.fullmatch(r"\w[\w.-]*", cluster, re.ASCII):
            raise ValueError(f"a cluster's name takes letters, digits and ._-, not {cluster!r}")
        if bool(access.user) != bool(access.password):
            raise ValueError("etcd needs both a user and a password, or neither")
        self._endpoints = [split_address(endpoint) for endpoint in address_list(endpoints)]
        self._prefix = f"/kvstore/{cluster}/nodes/"
        self._range = {"key": _encode(self._prefix), "range_end": _encode(self._prefix[:-1] + "0")}
        self._access, self._tls = access, access.tls()
        self._token = ""

    def register(self, address: str, node_id: str, ttl_s: int) -> str:
        """Adds a node under a new lease, and returns the lease's id."""
        lease: str = self._call("lease/grant", TTL=ttl_s)["ID"]
        key = _encode(self._prefix + address)
        self._call("kv/put", key=key, value=_encode(node_id), lease=lease)
        return lease

    def renew(self, lease: str) -> bool:
        """False if the lease has run out, or etcd has forgotten it."""
        return int(self._call("lease/keepalive", ID=lease).get("TTL", 0)) > 0

    def revoke(self, lease: str) -> None:
        self._call("lease/revoke", ID=lease)

    def members(self) -> tuple[set[str], int]:
        """The nodes' addresses, and etcd's revision at that moment, for `wait_for_change`."""
        reply = self._call("kv/range", **self._range, keys_only=True)
        keys = (base64.b64decode(entry["key"]) for entry in reply.get("kvs", ()))
        addresses = {key.decode(errors="replace").removeprefix(self._prefix) for key in keys}
        return addresses, int(reply["header"]["revision"])

    def wait_for_change(self, revision: int, timeout_s: float) -> None:
        request = {"create_request": {**self._range, "start_revision": revision + 1}}
        with self._post("watch", request, timeout_s) as replies, contextlib.suppress(TimeoutError):
            if (opened := next(replies)).get("canceled"):
                raise ConnectionError(opened.get("cancel_reason", "the watch was refused"))
            next(replies)

    def _call(self, method: str, **request: Any) -> Any:
        """Tries each endpoint once, and once more for a token that has expired."""
        for _ in range(len(self._endpoints) - 1 + bool(self._token)):
            with contextlib.suppress(ConnectionError):
                return self._call_once(method, request)
        return self._call_once(method, request)

    def _call_once(self, method: str, request: dict[str, Any]) -> Any:
        if self._access.user and not self._token:
            login = {"name": self._access.user, "password": self._access.password}
            with self._post("auth/authenticate", login, _TIMEOUT_S) as replies:
                self._token = next(replies)["token"]
        with self._post(method, request, _TIMEOUT_S) as replies:
            return next(replies)

    @contextlib.contextmanager
    def _post(self, method: str, request: Any, timeout: float) -> Iterator[Iterator[Any]]:
        host, port = self._endpoints[0]
        connection = (
            http.client.HTTPSConnection(host, port, timeout=timeout, context=self._tls)
            if self._tls
            else http.client.HTTPConnection(host, port, timeout=timeout)
        )
        headers = {"Authorization": self._token} if self._token else {}
        try:
            connection.request("POST", f"/v3/{method}", json.dumps(request), headers)
            with connection.getresponse() as response:
                yield _replies(response)
        except (OSError, ValueError, http.client.HTTPException) as error:
            self._token = ""
            self._endpoints.append(self._endpoints.pop(0))
            raise ConnectionError(f"etcd at {join_address(host, port)}: {error}") from None
        finally:
            connection.close()


def _replies(response: http.client.HTTPResponse) -> Iterator[Any]:
    """The gateway sends one JSON reply on each line. In a stream it wraps each in "result"."""
    for line in response:
        match json.loads(line) if line.startswith(b"{") else None:
            case {"result": {"header": _} as reply} | ({"header": _} as reply):
                yield reply
            case {"message": message} | {"error": {"message": message}}:
                raise ConnectionError(message)
            case _:
                raise ConnectionError(f"HTTP {response.status}, {line[:160].strip()!r}")
    raise ConnectionError("the connection was closed")


def _encode(text: str) -> str:
    return base64.b64encode(text.encode()).decode()
