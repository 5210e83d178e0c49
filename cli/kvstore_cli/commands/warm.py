"""`kvstore warm`: stores a prompt before traffic comes, and keeps it."""

import contextlib
import json
import sys
from collections.abc import Iterator
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

from rich.console import RenderableType
from typer import Argument, BadParameter, Option

from kvstore import protocol
from kvstore.units import show_size
from kvstore_cli import endpoints, fleet, options, output, warming
from kvstore_cli.errors import CommandError
from kvstore_cli.output import Report, printable
from kvstore_cli.store import connect, each_tenant, live_stats, recorded_replicas
from kvstore_cli.warming import Engine, Role
from kvstore_client import Client, Keep, KeepError
from kvstore_client.engines.warming import keep_once_saved
from kvstore_client.node.dialer import Dialer
from kvstore_client.routing.keeping import NotStoredError

_ATTEMPTS = 3  # a busy store may refuse the engine's save, or evict it before it is kept


def _name(text: str) -> str:
    try:
        protocol.check_keep(text)
    except ValueError as error:
        raise BadParameter(str(error)) from None
    return text


def warm(
    file: Annotated[
        Path | None, Argument(metavar="FILE", help="The text, in UTF-8. - is standard input.")
    ] = None,
    endpoint: Annotated[
        str | None,
        Option(
            metavar="URL", help=f"The engine. Its API key is read from {endpoints.KEY_VARIABLE}."
        ),
    ] = None,
    seconds: Annotated[
        float | None,
        Option(
            "--for",
            metavar="DURATION",
            parser=options.duration_s,
            help="How long to keep it: 12h, 7d.",
        ),
    ] = None,
    name: Annotated[
        str | None,
        Option(
            "--name",
            metavar="NAME",
            parser=_name,
            help="Replaces any keep so named. Default: the file's.",
        ),
    ] = None,
    role: Annotated[
        Role, Option(help="The chat message that begins with the text; none for completions.")
    ] = Role.SYSTEM,
    model: Annotated[
        str | None, Option(metavar="NAME", help="The model or LoRA. Default: the engine's first.")
    ] = None,
    fields: Annotated[
        str,
        Option(metavar="JSON", help="What else real requests have, such as tools or cache_salt."),
    ] = "{}",
    listing: Annotated[bool, Option("--list", help="List the keeps.")] = False,
    release: Annotated[
        str | None, Option(metavar="NAME", parser=_name, help="End this keep.")
    ] = None,
    target: fleet.Target = protocol.DEFAULT_ADDRESS,
    tenant: fleet.Tenant = None,
    patience: options.Patience = 10,
    as_json: options.Json = False,
) -> None:
    """Store a prompt through an engine, and keep it from eviction.

    The status is 0 only once the store holds all its blocks, and keeps them for the whole time.
    """
    if [file is not None, listing, release is not None].count(True) != 1:
        raise BadParameter("give one of FILE, --list and --release")
    if file is None and (endpoint or seconds or name or model):
        raise BadParameter("--endpoint, --for, --name and --model go with a FILE")
    try:
        if listing:
            _list(target, tenant, as_json)
        elif release:
            _release(target, tenant, release, as_json)
        elif not (file and endpoint and seconds):
            raise BadParameter("name the engine with --endpoint, and the time with --for")
        else:
            name, text, extra = name or _name_of(file), _read(file), _parse_fields(fields)
            url = endpoints.api_root(endpoint)
            owner, dialer = _one_tenant(target, tenant)
            with _open(target, dialer) as (client, nodes):
                engine = Engine(url, model or warming.choose_model(url), extra)
                keep = _keep(client, engine, engine.tokens_of(text, role), seconds, name, patience)
            ram_only = [at for at, node in nodes.items() if node["up"] and not node["flash_bytes"]]
            output.emit(report := _row(owner, keep) | {"ram_only": ram_only}, _render_keep, as_json)
            if keep.cut_short:
                raise CommandError(f"the store's --max-age ends it early, at {report['until']}")
    except KeepError as error:
        raise CommandError(str(error)) from None


def _keep(
    client: Client, engine: Engine, tokens: list[int], seconds: float, name: str, patience_s: float
) -> Keep:
    for _ in range(_ATTEMPTS):
        try:
            return keep_once_saved(client, engine.prefill(tokens), seconds, name, patience_s)
        except NotStoredError as error:
            problem = str(error)
    raise CommandError(
        f"{problem}. Check that the engine uses this store and tenant, and in `kvstore status` "
        "that the model is on and that puts are admitted"
    )


def _list(target: str, tenant: str | None, as_json: bool) -> None:
    rows, unreachable = [], dict[str, str]()
    for owner, dialer in each_tenant(target, tenant):
        with _open(target, dialer) as (client, nodes):
            rows += [_row(owner, keep) for keep in client.keeps()]
            unreachable |= {at: node["error"] for at, node in nodes.items() if not node["up"]}
    output.emit(report := {"keeps": rows, "unreachable": unreachable}, _render_list, as_json)
    if missed := fleet.missed_nodes(report):
        raise CommandError("; ".join(missed))


def _release(target: str, tenant: str | None, name: str, as_json: bool) -> None:
    owner, dialer = _one_tenant(target, tenant)
    with _open(target, dialer) as (client, _):
        report = {"tenant": owner, "name": name, "released": client.release(name)}
    output.emit(report, _render_release, as_json)


@contextlib.contextmanager
def _open(target: str, dialer: Dialer) -> Iterator[tuple[Client, dict[str, Report]]]:
    """A client that wants as many copies as the cluster keeps, and the nodes' figures."""
    with connect(target, token=dialer.token) as client:
        nodes = live_stats(client)
    members = next(node["cluster"]["members"] for node in nodes.values() if node["up"])
    if len(nodes) < sum(not member["near"] for member in members):
        raise CommandError("that is only part of a cluster; give all of it as --target")
    with connect(target, token=dialer.token, replicas=recorded_replicas(nodes)) as client:
        yield client, nodes


def _one_tenant(target: str, tenant: str | None) -> tuple[str, Dialer]:
    if len(tenants := each_tenant(target, tenant)) > 1:
        raise CommandError(f"choose with --tenant among {', '.join(name for name, _ in tenants)}")
    return tenants[0]


def _name_of(file: Path) -> str:
    if str(file) == "-":
        raise BadParameter("a text from standard input needs a --name")
    return _name(file.name)


def _read(file: Path) -> str:
    try:
        raw = sys.stdin.buffer.read() if str(file) == "-" else file.read_bytes()
        text = raw.decode("utf-8-sig")
    except OSError as error:
        raise CommandError(f"cannot read {str(file)!r}: {error.strerror}") from None
    except UnicodeError:
        raise CommandError(f"{str(file)!r} is not text in UTF-8") from None
    if not text.strip():
        raise CommandError(f"{str(file)!r} is empty")
    return text


def _parse_fields(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(fields := json.loads(text), dict):
            return fields
    raise BadParameter('--fields takes a JSON object, such as {"cache_salt": "team-a"}')


def _row(tenant: str, keep: Keep) -> Report:
    until = datetime.fromtimestamp(keep.until, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    return {"tenant": tenant, **asdict(keep), "until": until}


def _render_keep(r: Report) -> Iterator[RenderableType]:
    copies = f" in {r['copies']} copies" * (r["copies"] > 1)
    yield (
        f"{printable(r['name'])} is kept until {r['until']}: {r['tokens']:,} tokens, "
        f"{show_size(r['bytes'])}{copies}."
    )
    if r["ram_only"]:
        yield printable(f"With no drive, {', '.join(r['ram_only'])} will lose it at a restart.")


def _render_list(r: Report) -> Iterator[RenderableType]:
    if not r["keeps"]:
        yield "Nothing is kept."
        return
    names = ["tenant"] * any(row["tenant"] for row in r["keeps"]) + ["name", "model", "until"]
    rows = (
        [
            *(printable(row[name]) for name in names),
            f"{row['tokens']:,}",
            show_size(row["bytes"]),
            str(row["copies"]),
        ]
        for row in r["keeps"]
    )
    yield output.table([*names, "tokens", "size", "copies"], rows, labels=len(names))
    for row in r["keeps"]:
        if (lost := row["blocks"] - row["kept_blocks"]) > 0:
            yield (
                f"{printable(row['name'])} misses {lost:,} of its {row['blocks']:,} blocks: they "
                "were erased, or their model is off, or their node or drive is away."
            )


def _render_release(r: Report) -> Iterator[RenderableType]:
    name = printable(r["name"])
    yield f"{name} is released." if r["released"] else f"No keep is named {name}."
