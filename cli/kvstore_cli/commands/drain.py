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
from kvstore_client.routing.draining import Drain, Progress, set_draining
from kvstore_client.routing.router import Router
from kvstore_client.routing.targets import node_address


def drain(
    node: Annotated[str, Argument(metavar="HOST:PORT", help="The node that is to leave.")],
    target: Annotated[str | None, options.target_option("Its cluster.")] = None,
    replicas: Annotated[int, Option(min=1, help="The copies that the cluster's clients keep.")] = 1,
    patience: Annotated[
        float, Option(min=0, metavar="SECONDS", help="Give up if no block is taken for this long.")
    ] = 300,
    undo: Annotated[bool, Option("--undo", help="Have the node take new blocks again.")] = False,
    as_json: options.Json = False,
) -> None:
    """Hand a node's blocks to its cluster, so that it can stop.

    Clients go on reading from the node, but put new blocks elsewhere, until it restarts.
    """
    if not (undo or target):
        raise BadParameter("name the node's cluster with --target")
    began, done = monotonic(), Counter[str]()
    try:
        for _, dialer in store.each_tenant(address := node_address(node), admin=True):
            with contextlib.closing(RemoteNode(address, dialer)) as source:
                if undo or not target:
                    set_draining(source, False)
                    continue
                with contextlib.closing(Router(target, dialer, replicas)) as router:
                    done.update(asdict(_hand_over(Drain(router, source, patience))))
    except ValueError as error:
        raise BadParameter(str(error)) from None
    except ConnectionError as error:
        raise CommandError(str(error)) from None
    except TimeoutError as error:
        raise CommandError(f"{error}; drain again to go on, or use --undo") from None
    report = {} if undo else {**done, "elapsed_s": monotonic() - began}
    output.emit({"node": node, "draining": not undo, **report}, _render, as_json)


def _hand_over(work: Drain) -> Progress:
    with Console(stderr=True).status("Draining") as status:
        return work.run(lambda done: status.update(f"Draining: {done.blocks:,} blocks"))


def _render(r: Report) -> Iterator[RenderableType]:
    if r["draining"]:
        yield (
            f"{printable(r['node'])} can be stopped. Of its {r['blocks']:,} blocks, "
            f"{r['copied_blocks']:,} ({show_size(r['copied_bytes'])}) had to be copied, "
            f"which took {show_time(r['elapsed_s'])}."
        )
    else:
        yield f"{printable(r['node'])} takes new blocks again."
