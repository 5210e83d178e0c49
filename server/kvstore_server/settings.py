"""The daemon's settings: flags, then KVSTORE_* variables, then the --config file."""

import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    SecretStr,
    ValidationError,
    field_validator,
)
from pydantic_settings import BaseSettings, EnvSettingsSource, NoDecode, SettingsConfigDict

from kvstore.protocol import DEFAULT_ADDRESS, split_address
from kvstore.units import Duration, LinkRate, Rate, Size, parse_size
from kvstore_server.errors import SetupError
from kvstore_server.index import BYTES_PER_BLOCK

MIN_TIER_BYTES = 1 << 20
MAX_SHARDS = 64
NODE_ID = r"[A-Za-z0-9._-]{1,128}"


class DriveSpec(NamedTuple):
    folder: Path
    size: int


def _drive(text: Any) -> DriveSpec:
    folder, _, size = str(text).strip().rpartition(":")
    if not folder:
        raise ValueError(f"{text!r} is not FOLDER:SIZE, such as /mnt/nvme0:3TB")
    if not MIN_TIER_BYTES <= (size_bytes := parse_size(size)) < 1 << 48:
        raise ValueError(f"{size!r} is outside a drive's range, from 1MiB up to 256TiB")
    try:
        return DriveSpec(Path(folder).expanduser(), size_bytes)
    except RuntimeError:
        raise ValueError(f"{folder!r} is in an unknown home folder; give its full path") from None


def _address(text: str) -> str:
    split_address(text)
    return text.strip()


def _host_or_address(text: str) -> str:
    """Port 0 stands for the one that the node listens on."""
    text = text.strip()
    return _address(text if ":" in text and not text.endswith("]") else f"{text}:0")


def _flag(
    default: Any, value_name: str, description: str, *, doctor: bool = False, **limits: Any
) -> Any:
    """A setting that is a flag too. `--help` shows the name of its value, and the description.

    With `doctor`, `kvstore doctor` takes the flag as well.
    """
    extra: dict[str, Any] = {"doctor": True} if doctor else {}
    return Field(
        default, title=value_name, description=description, json_schema_extra=extra, **limits
    )


class Settings(BaseSettings):
    """Each setting is declared here alone. Its flag, variable and config key follow from it."""

    model_config = SettingsConfigDict(env_prefix="KVSTORE_", env_ignore_empty=True)

    listen: Annotated[str, AfterValidator(_address)] = _flag(
        DEFAULT_ADDRESS, "HOST:PORT", "gRPC address. Default 127.0.0.1:7400.", doctor=True
    )
    ram: Size = _flag(
        Size(1 << 30), "SIZE", "RAM for blocks, taken at start. Default 1GiB.", doctor=True
    )
    drive: Annotated[list[Annotated[DriveSpec, BeforeValidator(_drive)]], NoDecode] = _flag(
        [], "FOLDER:SIZE", "A drive to stripe over. Repeat it for each one.", doctor=True
    )
    shards: int | None = _flag(
        None,
        "N",
        "Processes that share the drives and RAM. Default: one for each 2 drives and 4 cores.",
        ge=1,
        le=MAX_SHARDS,
        doctor=True,
    )
    max_blocks: int | None = _flag(
        None,
        "N",
        "Cap on the index. Default: what fits in 256MiB or a quarter of --ram, if more.",
        ge=1,
        lt=2**31 - 1,
        doctor=True,
    )
    allow_shrink: bool = _flag(
        False, "", "Drop the stored blocks that a smaller size, --ram or --max-blocks leaves out."
    )
    max_age: Duration | None = _flag(
        None, "DURATION", "Expire each block this long after it was stored: 12h, 7d."
    )
    keep_quota: Size | None = _flag(
        None, "SIZE", "For `kvstore warm`. Default: a quarter of the drives, or else of the RAM."
    )
    eviction: Literal["adaptive", "lru"] = _flag(
        "adaptive", "POLICY", "adaptive, the default, or lru to compare it with."
    )
    drive_limit: Rate | None = _flag(
        None, "RATE", "Cap on each drive's bandwidth, such as 200MB/s.", doctor=True
    )
    drive_write_budget: Size | None = _flag(
        None, "SIZE", "The most to write to each drive in a day (UTC)."
    )
    encryption_key: Path | None = _flag(
        None, "FILE", "Encrypt the drives with this key: 64 hex digits."
    )
    headroom: float = _flag(
        2,
        "X",
        "Bandwidth kept for bursts, as a multiple of average demand. Default 2; 1 is off.",
        ge=1,
        le=100,
    )
    link_speed: LinkRate | None = _flag(
        None, "RATE", "Such as 25Gbit/s. Default: what the system reports.", doctor=True
    )
    tcp_port: int = _flag(
        0, "PORT", "Port of the tcp lane, for a firewall. Default: any free one.", ge=0, lt=65536
    )
    socket: Path | None = _flag(
        None, "PATH", "Unix socket of the shm lane, to share between containers."
    )
    node_id: str | None = _flag(
        None,
        "NAME",
        "Places blocks in a cluster. Default: the one on the drives.",
        pattern=f"^{NODE_ID}$",
    )
    host_id: str | None = _flag(
        None,
        "NAME",
        "Copies of a block go to nodes that differ in this. Default: the kernel's boot id.",
        pattern=f"^{NODE_ID}$",
    )
    advertise: Annotated[str, AfterValidator(_host_or_address)] | None = _flag(
        None, "HOST[:PORT]", "Where clients should reach this node, if not --listen."
    )
    etcd: str | None = _flag(None, "HOST:PORT,...", "Register in this etcd, for etcd:// clients.")
    cluster: str = _flag("default", "NAME", "The cluster in etcd. Default: default.")
    etcd_ca: Path | None = _flag(None, "FILE", "Use TLS to etcd, and trust this CA.")
    etcd_cert: Path | None = _flag(None, "FILE", "A client certificate for etcd.")
    etcd_key: Path | None = _flag(None, "FILE", "That certificate's key.")
    etcd_user: str | None = _flag(
        None, "NAME", "A user of etcd. Its password is KVSTORE_ETCD_PASSWORD."
    )
    etcd_password: SecretStr | None = None  # no flag, which every user of the host could read
    numa_node: int | None = _flag(
        None, "N", "Keep the threads and memory on this NUMA node.", ge=0, doctor=True
    )
    tenants: Path | None = _flag(
        None, "FILE", "Tokens and quotas, in TOML. `kvstore secrets` makes one."
    )
    tls_cert: Path | None = _flag(None, "FILE", "Use TLS, with this certificate chain.")
    tls_key: Path | None = _flag(None, "FILE", "That certificate's key.")
    tls_client_ca: Path | None = _flag(
        None, "FILE", "Admit only clients with a certificate from this CA."
    )
    allow_unauthenticated: bool = _flag(
        False, "", "Let anyone who reaches the node read, write and erase."
    )
    allow_unencrypted: bool = _flag(
        False, "", "Send blocks and tokens over the network in the clear."
    )
    metrics: Annotated[str, AfterValidator(_address)] | None = _flag(
        None, "HOST:PORT", "Serve /metrics, /healthz and /readyz here, over HTTP."
    )
    metrics_names: bool = _flag(False, "", "Name tenants and models to anyone who reads /metrics.")
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"], BeforeValidator(lambda v: str(v).lower())
    ] = _flag("info", "LEVEL", "debug, info, warning or error.")

    @property
    def block_limit(self) -> int:
        return self.max_blocks or min(max(256 << 20, self.ram // 4) // BYTES_PER_BLOCK, 2**31 - 2)

    @property
    def last_tier_bytes(self) -> int:
        """The room of the tier in which keeps hold their blocks."""
        return sum(drive.size for drive in self.drive) or self.ram

    @property
    def keep_limit(self) -> int:
        return self.last_tier_bytes // 4 if self.keep_quota is None else self.keep_quota

    @field_validator("drive", mode="before")
    @classmethod
    def _split_drives(cls, value: Any) -> Any:
        return value.strip().removesuffix(",").split(",") if isinstance(value, str) else value

    @field_validator("ram")
    @classmethod
    def _enough_ram(cls, value: int) -> int:
        if value < MIN_TIER_BYTES:
            raise ValueError(f"{value} bytes is under the least, 1MiB; is the unit missing?")
        return value

    @field_validator("drive_limit", "drive_write_budget", "link_speed")
    @classmethod
    def _positive(cls, value: int | None) -> int | None:
        if value is not None and value < 1000:
            raise ValueError(
                f"{value} bytes is too little; add a unit, or leave it out for no limit"
            )
        return value


NODE_FLAGS = [name for name, field in Settings.model_fields.items() if field.description]
DOCTOR_FLAGS = [name for name, field in Settings.model_fields.items() if field.json_schema_extra]


def flag_name(setting: str) -> str:
    return f"--{setting.replace('_', '-')}"


def load(flags: dict[str, Any], config: Path | None) -> Settings:
    from_file = _read_config(config) if config else {}
    from_environment = EnvSettingsSource(Settings)()
    try:
        return Settings(**(from_file | from_environment | flags))
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        source = (
            flag_name(name)
            if name in flags
            else f"KVSTORE_{name.upper()}"
            if name in from_environment
            else f"{name!r} in {str(config)!r}"
        )
        raise SetupError(f"bad {source}: {explain(problem)}") from None


def explain(problem: Any) -> str:
    """One of pydantic's errors, in words for an operator."""
    if problem["type"] == "extra_forbidden":
        return f"no such setting; there are {', '.join(Settings.model_fields)}"
    if problem["type"].startswith("byte_size"):
        return f"{problem['input']!r} is not a size, such as 512MiB or 3TB"
    if problem["type"] == "value_error":
        return str(problem["ctx"]["error"])
    return f"{problem['msg'].lower()}, not {problem['input']!r}"


def unreadable(path: Path, flag: str, error: OSError) -> SetupError:
    return SetupError(f"cannot read {flag} {str(path)!r}: {error.strerror}")


def parse_toml(path: Path, flag: str, raw: bytes) -> dict[str, Any]:
    try:
        return tomllib.loads(re.sub("\r\n?", "\n", raw.decode("utf-8-sig")))  # any line end
    except ValueError as error:
        raise SetupError(f"{flag} {str(path)!r} is not TOML in UTF-8: {error}") from None


def respelled(table: dict[str, Any]) -> dict[str, Any]:
    """Keys in lower case, with underscores for hyphens. Two spellings of one key merge."""
    return {key.lower().replace("-", "_"): value for key, value in table.items()}


def _read_config(path: Path) -> dict[str, Any]:
    try:
        table = parse_toml(path, "--config", path.read_bytes())
    except OSError as error:
        raise unreadable(path, "--config", error) from None
    settings = respelled(table)
    if len(settings) < len(table):
        raise SetupError(f"--config {str(path)!r} gives one setting under two spellings; keep one")
    return settings
