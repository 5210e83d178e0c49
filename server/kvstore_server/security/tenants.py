"""The --tenants file, and each tenant's share of the node."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from kvstore.tokens import TENANT_NAME, checked_token
from kvstore.units import Rate, Size, show_size
from kvstore_server.errors import SetupError
from kvstore_server.flash.format.layout import DATA, FILES
from kvstore_server.settings import (
    MIN_TIER_BYTES,
    DriveSpec,
    Settings,
    explain,
    parse_toml,
    respelled,
)
from kvstore_server.siblings import NO_SIBLINGS, Siblings

DEFAULT = "default"  # has the blocks that were stored before the node had tenants
_FOLDER = "tenants"
_QUOTAS = ".ram", ".flash", ".pins", ".keep_quota", ".bandwidth"

Tokens = Annotated[
    list[Annotated[str, AfterValidator(checked_token)]],
    BeforeValidator(lambda value: value if isinstance(value, list) else [value]),
]


class _Table(BaseModel):
    """A TOML table, whose keys may have any case, and hyphens for underscores."""

    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _any_spelling(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            raise ValueError('it must be a table, such as [tenants.NAME] with token = "..."')
        spelled = respelled(table)
        if len(spelled) < len(table):
            raise ValueError("it gives one key under two spellings; keep one")
        # The message does not quote the key, which could be a token in the wrong place.
        if spelled.keys() - cls.model_fields.keys():
            raise ValueError(f"it has a key that is none of {', '.join(cls.model_fields)}")
        return spelled


class TenantEntry(_Table):
    token: Tokens = Field(repr=False)
    ram: Size | None = None
    flash: Size | None = None
    pins: Size | None = None
    keep_quota: Size | None = None
    bandwidth: Annotated[Rate, Field(ge=1000)] | None = None


class TenantsFile(_Table):
    admin_token: Tokens = Field([], repr=False)
    tenants: dict[str, TenantEntry] = Field(min_length=1, max_length=64)

    @model_validator(mode="after")
    def _distinct(self) -> "TenantsFile":
        owners = dict.fromkeys(self.admin_token, "admin_token")
        for name, entry in self.tenants.items():
            if not re.fullmatch(TENANT_NAME, name):
                raise ValueError(f"{name!r} is not up to 64 letters, digits, '.', '_' and '-'")
            for token in entry.token:
                if (owner := owners.setdefault(token, f"tenant {name}")) != f"tenant {name}":
                    raise ValueError(f"{owner} and tenant {name} have the same token")
        return self


def parse(path: Path, raw: bytes) -> TenantsFile:
    try:
        return TenantsFile.model_validate(parse_toml(path, "--tenants", raw))
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(part for part in problem["loc"] if isinstance(part, str))
        # Only a quota's value is shown: any other may be, or hold, a token.
        quota = place.endswith(_QUOTAS) and place.count(".") > 1
        shown = quota or problem["type"] == "value_error"
        cause = explain(problem) if shown else problem["msg"].lower()
        where = f"{place!r} in " if place else ""
        raise SetupError(f"bad {where}--tenants {str(path)!r}: {cause}") from None


@dataclass(frozen=True)
class Share:
    """The settings that a tenant would have as a node of its own, and its other quotas."""

    settings: Settings
    pin_bytes: int | None = None
    bytes_per_s: float = math.inf
    siblings: Siblings = NO_SIBLINGS


def divide(node: Settings, file: TenantsFile | None) -> dict[str, Share]:
    """Each tenant's share, by name. With no tenants file, the one tenant "" has the whole node."""
    _check_keep_quota(node, "--keep-quota")
    if file is None:
        return {"": Share(node)}
    entries = file.tenants
    flash_bytes = sum(drive.size for drive in node.drive)
    rams = _split("ram", node.ram, {name: entry.ram for name, entry in entries.items()})
    flashes = _split("flash", flash_bytes, {name: entry.flash for name, entry in entries.items()})
    all_bytes = sum(rams.values()) + sum(flashes.values())
    shares = {}
    for name, entry in entries.items():
        ram, flash = rams[name], flashes[name]
        drives = [
            DriveSpec(folder_of(name, folder), size * flash // flash_bytes)
            for folder, size in node.drive
            if flash
        ]
        if min([ram, *(drive.size for drive in drives)]) < MIN_TIER_BYTES:
            raise SetupError(
                f"tenant {name} would get {show_size(ram)} of RAM and {show_size(flash)} of flash, "
                "but needs 1MiB of RAM and of each drive; change the quotas in --tenants"
            )
        limits = {
            limit: max(whole * flash // flash_bytes, 1)
            for limit in ("drive_limit", "drive_write_budget")
            if flash and (whole := getattr(node, limit))
        }
        blocks = max(node.block_limit * (ram + flash) // all_bytes, 1)
        own = node.model_copy(update={"ram": ram, "drive": drives, "max_blocks": blocks} | limits)
        own.keep_quota = entry.keep_quota
        if entry.keep_quota is None and node.keep_quota is not None:
            own.keep_quota = Size(node.keep_quota * own.last_tier_bytes // node.last_tier_bytes)
        _check_keep_quota(own, f"tenant {name}'s keep_quota")
        shares[name] = Share(own, entry.pins, entry.bandwidth or math.inf)
    return shares


def folder_of(tenant: str, drive: Path) -> Path:
    return drive if tenant == DEFAULT else drive / _FOLDER / tenant


def found_on(drive: Path) -> dict[Path, str]:
    """The folders on a drive that hold blocks, and whose they are."""
    found = {data.parent: data.parent.name for data in sorted(drive.glob(f"{_FOLDER}/*/{DATA}"))}
    return dict.fromkeys((data.parent for data in drive.glob(DATA)), DEFAULT) | found


def leftovers(node: Settings, shares: Mapping[str, Share]) -> dict[Path, str]:
    """Folders that hold blocks and that no tenant will open, with whose they were.

    They are not removed, since a slip in the file must not cost a tenant its blocks.
    """
    in_use = {drive.folder for share in shares.values() for drive in share.settings.drive}
    found = (entry for drive, _ in node.drive for entry in found_on(drive).items())
    return {folder: name for folder, name in found if folder not in in_use}


def growth(share: Share) -> int:
    """About how much more of the drives a tenant will take than it has."""
    drives = share.settings.drive
    files = (file for folder, _ in drives for name in FILES for file in folder.glob(name))
    return sum(drive.size for drive in drives) - sum(file.stat().st_size for file in files)


def _check_keep_quota(settings: Settings, source: str) -> None:
    if settings.keep_limit > settings.last_tier_bytes // 2:
        raise SetupError(
            f"{source} is {show_size(settings.keep_limit)}, but keeps may take only half of the "
            f"{show_size(settings.last_tier_bytes)} of {'flash' if settings.drive else 'RAM'}"
        )


def _split(key: str, whole: int, asked: Mapping[str, int | None]) -> dict[str, int]:
    """Divides `whole` by the tenants' quotas. Those without one get equal shares of the rest."""
    given = [size for size in asked.values() if size is not None]
    if sum(given) > whole:
        raise SetupError(
            f"the {key} quotas in --tenants add up to {show_size(sum(given))}, "
            f"but the node has {show_size(whole)}"
        )
    rest = (whole - sum(given)) // max(len(asked) - len(given), 1)
    return {name: rest if size is None else size for name, size in asked.items()}
