"""Checks each token, which chooses the tenant whose blocks its bearer sees."""

import logging
from dataclasses import dataclass, field
from hashlib import sha256

from kvstore import AccessError, ProtocolError, protocol
from kvstore.protocol import Method
from kvstore.tokens import acting_on
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_server.admission.control import Caller
from kvstore_server.host.peers import Peer
from kvstore_server.monitoring.lane_stats import Reason
from kvstore_server.security import tenants as tenants_file
from kvstore_server.store import ArenaFile
from kvstore_server.transport.limits import Watchdog
from kvstore_server.transport.service import Blocks, Calls
from kvstore_server.waiting import Signal

log = logging.getLogger(__name__)

WITHDRAWN = "this token has been withdrawn"


class TurnedAwayError(ProtocolError):
    """A client is refused for something other than breaking the contract."""

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.reason = reason


@dataclass(eq=False)
class Tenant:
    """What the lanes keep apart for each tenant, so that none can use up another's."""

    store: Blocks
    api: Calls
    watchdog: Watchdog = field(default_factory=Watchdog)
    new_run: Signal = field(default_factory=Signal)  # notified when a shard goes or returns
    connections: int = 0
    grpc_calls: int = 0
    awaited_bytes: int = 0  # of messages that have been announced, but have not yet arrived


@dataclass(eq=False)
class Grant:
    """What one token allows."""

    tenant: Tenant
    admin: bool
    tenants: tuple[str, ...] = ()  # that it may know of
    revoked: bool = False
    arena_file: ArenaFile | None = None  # the last that one of its bearers was given

    def __post_init__(self) -> None:
        # The tenant's methods, but that Stats also lists the tenants that this token may know of.
        self.instant = self.tenant.api.instant
        self.awaited = self.tenant.api.awaited | {protocol.STATS: self._stats}

    def revoke(self) -> None:
        self.revoked = True
        if self.arena_file:
            self.tenant.store.retire(self.arena_file)

    def allow(self, method: Method) -> None:
        if self.revoked:
            raise AccessError(WITHDRAWN)
        if method.admin and not self.admin:
            raise TurnedAwayError("token", f"{method.name} needs the admin token")

    async def _stats(self, request: object, caller: Caller) -> pb.StatsReply:
        reply: pb.StatsReply = await self.tenant.api.awaited[protocol.STATS](request, caller)
        reply.tenants.extend(self.tenants)
        return reply


class Authenticator:
    """Without a tenants file there is one tenant, with no name, and each client is its admin."""

    def __init__(self, file: tenants_file.TenantsFile | None, *, owner_only: bool) -> None:
        """With `owner_only`, a client must run as the node's own user, or as root."""
        self.owner_only = owner_only
        self.tenants: dict[str, Tenant] = {}
        self.needs_token = file is not None
        self._at_start = self.file = file
        # By a token's SHA-256, so that the time of a lookup says nothing about the token.
        self._grants: dict[bytes, Grant] = {}

    def open(self, tenants: dict[str, Tenant]) -> None:
        """Lets clients in, once the Stores are ready."""
        self.tenants = tenants
        if self._at_start:
            self.adopt(self._at_start)
        else:
            self._anyone = Grant(self.tenants[""], admin=True)

    def share_of(self, limit: int) -> int:
        """Each tenant's part of one of the node's limits.

        It is a quarter at least. With many tenants that adds up to more, but few are busy at once.
        """
        return limit // min(len(self.tenants), 4)

    def mode_keys(self, tenant: str) -> list[bytes]:
        """What signs a tenant's modes: the tokens that may set them."""
        tokens = self.file.admin_token if self.file else [""]
        return [acting_on(tenant, token).encode() for token in tokens]

    def check_user(self, peer: Peer) -> None:
        if self.owner_only and not peer.is_owner:
            who = "a user that it cannot identify" if peer.user is None else f"user {peer.user}"
            raise AccessError(
                f"the node serves only its own user and root, not {who}. For others, start it "
                "with --tenants and give them a token, or with --allow-unauthenticated"
            )

    def enter(self, token: str) -> Grant:
        if not self.needs_token:
            return self._anyone
        if grant := self._grants.get(_digest(token)):
            return grant
        raise AccessError(
            "the node does not know this token" if token else "the node needs a token"
        )

    def update(self, file: tenants_file.TenantsFile) -> None:
        """Follows a change of the tenants file. Only its tokens take effect."""
        self.adopt(file)
        if self._at_start and _quotas(file) != _quotas(self._at_start):
            log.warning("new tenants and changed quotas in --tenants wait for a restart")

    def adopt(self, file: tenants_file.TenantsFile) -> None:
        """Takes its tokens."""
        self.file, wanted, names = file, {}, tuple(self.tenants)
        for name, tenant in self.tenants.items():
            for token in file.tenants[name].token if name in file.tenants else ():
                wanted[_digest(token)] = Grant(tenant, admin=False)
        for token in file.admin_token:
            for name, tenant in self.tenants.items():
                wanted[_digest(acting_on(name, token))] = Grant(tenant, admin=True, tenants=(name,))
            wanted[_digest(token)] = Grant(self.tenants[names[0]], admin=True, tenants=names)
        # Open connections keep their Grant, so keep those that still stand and revoke the rest.
        for digest, old in self._grants.items():
            if (new := wanted.get(digest)) and (new.tenant, new.admin) == (old.tenant, old.admin):
                wanted[digest] = old
            else:
                old.revoke()
        self._grants = wanted


def _digest(token: str) -> bytes:
    return sha256(token.encode(errors="replace")).digest()


def _quotas(file: tenants_file.TenantsFile) -> dict[str, object]:
    return {name: entry.model_dump(exclude={"token"}) for name, entry in file.tenants.items()}


def reason_for(error: ProtocolError | AccessError) -> Reason:
    if isinstance(error, TurnedAwayError):
        return error.reason
    return "token" if isinstance(error, AccessError) else "malformed"
