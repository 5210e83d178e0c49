"""`kvstore drain`: gets a node ready to leave its cluster."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from time import monotonic
from typing import Annotated

from rich.console import Console, RenderableType
from typer import Argument, BadParameter, Option

from kvstore.units import show_size
from kvstore_cli import options, output, store
from kvstore_cli.errors import CommandError
from kvstore_cli.output import Report, printable, show_time
from kvstore_client.node.remote import RemoteNode
from kvstore_client.routing import draining
from kvstore_client.routing.broadcast import open_membership
from kvstore_client.routing.sweep import Progress, ShortOfCopiesError
from kvstore_client.routing.targets import node_address


def drain(
    node: Annotated[str, Argument(metavar="HOST:PORT", help="The node that is to leave.")],
    target: Annotated[str | None, options.target_option("Its cluster.")] = None,
    replicas: Annotated[
        int | None,
        Option(min=1, help="The copies to keep elsewhere. Default: the cluster's recorded number."),
    ] = None,
    patience: options.Patience = 300,
    undo: Annotated[bool, Option("--undo", help="Have the node take new blocks again.")] = False,
    as_json: options.Json = False,
) -> None:
    """Hand a node's blocks to its cluster, so that it can stop.

    Meanwhile clients go on reading from the node, but put new blocks elsewhere. In the end it
    leaves the cluster, and so starts empty after a restart or --undo.
    """
    if not (undo or target):
        raise BadParameter("name the node's cluster with --target")
    try:
        with contextlib.ExitStack() as stack:
            address = node_address(node)
            sources = [
                stack.enter_context(contextlib.closing(RemoteNode(address, dialer)))
                for _, dialer in store.each_tenant(address, admin=True)
            ]
            if undo or not target:
                report = {"emptied": any([*map(draining.undo, sources)])}
            else:
                report = _hand_over(sources, target, replicas, patience)
    except ValueError as error:
        raise BadParameter(str(error)) from None
    except ConnectionError as error:
        raise CommandError(str(error)) from None
    except ShortOfCopiesError as error:
        raise CommandError(f"{error}; drain again to go on, or use --undo") from None
    output.emit({"node": node, "draining": not undo, **report}, _render, as_json)


def _hand_over(
    sources: list[RemoteNode], target: str, replicas: int | None, patience_s: float
) -> Report:
    """`sources` has the node once for each tenant. It leaves only when all have their copies."""

    def show(progress: Progress) -> None:
        status.update(f"Draining: {done['blocks'] + progress.blocks:,} blocks")

    began, done, drains = monotonic(), Counter[str](), []
    with contextlib.ExitStack() as stack, Console(stderr=True).status("Draining") as status:
        for source in sources:
            opening = open_membership(target, source.dialer, always_probe=True)
            work = draining.Drain(stack.enter_context(opening), source, replicas, patience_s)
            done.update(asdict(work.copy(show)))
            drains.append(work)
        for work in drains:
            work.leave()
    return {**done, "elapsed_s": monotonic() - began}


def _render(r: Report) -> Iterator[RenderableType]:
    if r["draining"]:
        yield (
            f"{printable(r['node'])} can be stopped. Of its {r['blocks']:,} blocks, "
            f"{r['copied_blocks']:,} ({show_size(r['copied_bytes'])}) had to be copied, "
            f"which took {show_time(r['elapsed_s'])}."
        )
    else:
        emptied = " It had left its cluster, so it starts again empty." * r["emptied"]
        yield f"{printable(r['node'])} takes new blocks again.{emptied}"
