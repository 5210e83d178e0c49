"""`kvstore repair`: restores the copies that a cluster's blocks are short of."""

from collections.abc import Iterator
from dataclasses import asdict
from time import monotonic
from typing import Annotated

from rich.console import Console, RenderableType
from typer import Option

from kvstore.cluster import MAX_MEMBERS
from kvstore.units import show_size
from kvstore_cli import fleet, options, output
from kvstore_cli.errors import CommandError
from kvstore_cli.output import Report, printable, show_time
from kvstore_cli.store import each_tenant
from kvstore_client.routing.broadcast import open_membership
from kvstore_client.routing.repairing import Repair
from kvstore_client.routing.sweep import Progress

_SUMMED = "blocks", "short_blocks", "short_bytes", "copied_blocks", "copied_bytes", "retries"


def repair(
    target: Annotated[str, options.target_option("The cluster.")],
    replicas: Annotated[
        int | None,
        Option(
            min=1,
            max=MAX_MEMBERS,
            help="Record this as the copies to keep. Default: the recorded number.",
        ),
    ] = None,
    check: Annotated[bool, Option("--check", help="Only count. Change nothing.")] = False,
    tenant: fleet.Tenant = None,
    patience: options.Patience = 300,
    as_json: options.Json = False,
) -> None:
    """Restore the copies that a cluster's blocks are short of.

    The bytes pass through this command, as fast as the nodes admit them. The status is 0 only if
    every member answers, no block is left short, and every copy of a keep is kept.
    """
    began, tenants = monotonic(), []
    try:
        for name, dialer in each_tenant(target, tenant, admin=True):
            with open_membership(target, dialer, always_probe=True) as membership:
                work = Repair(membership, replicas, patience)
                if replicas and not check:
                    work.record_replicas()
                tenants.append({"tenant": name, "replicas": work.replicas, **_run(work, check)})
    except ConnectionError as error:
        raise CommandError(f"{error}; run this again") from None
    report: Report = {name: sum(each[name] for each in tenants) for name in _SUMMED}
    report["unreachable"] = {a: why for t in tenants for a, why in t.pop("unreachable").items()}
    report |= {"check": check, "tenants": tenants, "elapsed_s": monotonic() - began}
    output.emit(report, _render, as_json)
    if problems := list(_problems(report)):
        raise CommandError("; ".join(problems))


def _run(work: Repair, check: bool) -> Report:
    def show(done: Progress) -> None:
        status.update(f"{done.blocks:,} blocks counted, {done.copied_blocks:,} copied")

    with Console(stderr=True).status("Counting") as status:
        findings = work.check(show) if check else work.run(show)
    return asdict(work.progress) | asdict(findings)


def _problems(r: Report) -> Iterator[str]:
    if r["short_blocks"]:
        yield f"{fleet.counted(r['short_blocks'], 'block')} short of copies"
    yield from sorted({each[why] for each in r["tenants"] for why in ("obstacle", "unkept")} - {""})
    for address, cause in r["unreachable"].items():
        yield f"could not count the blocks of {address} ({cause})"


def _render(r: Report) -> Iterator[RenderableType]:
    rows = (
        [
            printable(each["tenant"] or "-"),
            *(f"{each[n]:,}" for n in ("replicas", "blocks", "copied_blocks", "short_blocks")),
        ]
        for each in r["tenants"]
    )
    yield output.table(["tenant", "replicas", "blocks", "copied", "still short"], rows)
    if not r["check"]:
        yield f"Copied {show_size(r['copied_bytes'])} in {show_time(r['elapsed_s'])}."
    if not any(_problems(r)):
        yield "Every block has its copies."
