"""`kvstore forget`: takes a node that has gone out of its cluster, or a drive out of its node."""

from collections.abc import Iterator
from typing import Annotated

from rich.console import RenderableType
from typer import Argument, BadParameter, Option

from kvstore import cluster, protocol
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_cli import fleet, options, output
from kvstore_cli.errors import CommandError
from kvstore_cli.output import Report, printable
from kvstore_cli.store import each_tenant
from kvstore_client.deadline import Deadline
from kvstore_client.node import queries
from kvstore_client.routing.broadcast import open_membership
from kvstore_client.routing.jobs import ask_all
from kvstore_client.routing.membership import Membership


def forget(
    node: Annotated[
        str, Argument(metavar="NODE", parser=fleet.name, help="Its id or address, as in `status`.")
    ],
    target: Annotated[str | None, options.target_option("Its cluster.")] = None,
    drive: Annotated[
        str | None,
        Option(
            metavar="FOLDER",
            parser=fleet.name,
            help="Only this drive, as `clear` names it. NODE is then a running node's address.",
        ),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Say that a node, or one of its drives, is gone for good.

    Nothing waits for it any more, and its drives keep their bytes. If it is ever started again, it
    erases them and joins as a new node. To remove a node that is up, use `drain`.
    """
    if drive:
        output.emit(_forget_drive(node, drive), _render_drives, as_json)
        return
    if not target:
        raise BadParameter("give the node's cluster", param_hint="--target")
    forgotten: dict[str, str] = {}
    try:
        for _, dialer in each_tenant(target, admin=True):
            with open_membership(target, dialer, always_probe=True) as membership:
                forgotten |= _forget(membership, node)
    except ConnectionError as error:
        raise CommandError(str(error)) from None
    if not forgotten:
        raise CommandError(f"{node} is no member of that cluster; `kvstore status` lists them")
    nodes = [{"node_id": node_id, "address": address} for node_id, address in forgotten.items()]
    output.emit({"forgotten": nodes}, _render, as_json)


def _forget(membership: Membership, name: str) -> dict[str, str]:
    """Returns the address of each member that has this name, by its id."""
    up = {node.id for node in membership.up}
    named = [entry for entry in membership.record.members if name in (entry.node_id, entry.address)]
    named = [entry for entry in named if not entry.left] or named  # not the address's former users
    gone = [entry for entry in named if entry.node_id not in up]
    if named and not gone:
        raise CommandError(
            f"{name} is up; stop it first, or use `kvstore drain` to keep its blocks"
        )
    if leaving := [cluster.amended(entry, left=True) for entry in gone if not entry.left]:
        amendment = pb.ClusterRecord(members=leaving)
        if not membership.amend(amendment, Deadline(fleet.PATIENCE_S)):
            raise CommandError("no node has taken the change; run this again")
    if gone:
        deadline = Deadline(fleet.PATIENCE_S)
        replies = ask_all(dict.fromkeys(membership.up, queries.flush(deadline)), deadline)
        if not any(reply.synced for reply in replies.values()):
            raise CommandError("no node has saved the change on its drives; run this again")
    return {entry.node_id: entry.address for entry in gone}


def _forget_drive(address: str, drive: str) -> Report:
    try:
        protocol.split_address(address)
    except ValueError as error:
        raise BadParameter(
            f"with --drive it must be an address: {error}", param_hint="NODE"
        ) from None
    tenants, request = dict(each_tenant(address, admin=True)), pb.ForgetDriveRequest(drive=drive)
    answers = fleet.ask(address, tenants, protocol.FORGET_DRIVE, request)
    if missed := fleet.missed_nodes(fleet.reach(answers)):
        raise CommandError("; ".join(missed))
    replies = answers.replies.values()
    if not (forgotten := sorted({path for reply in replies for path in reply.forgotten})):
        absent = ", ".join(sorted({path for reply in replies for path in reply.absent_drives}))
        raise CommandError(
            f"{address} lacks no drive {drive}; it lacks {printable(absent) or 'none'}. "
            "To be rid of a drive that it has, first restart it without that one"
        )
    if not all(reply.saved for reply in replies if reply.forgotten):
        raise CommandError(f"{address} has no working drive to save the change on; run this again")
    return {"forgotten_drives": [{"node": address, "path": path} for path in forgotten]}


def _render_drives(r: Report) -> Iterator[RenderableType]:
    for drive in r["forgotten_drives"]:
        yield f"{drive['node']} has forgotten the drive that was at {printable(drive['path'])}."
    yield "That drive keeps its bytes, so erase or destroy it."


def _render(r: Report) -> Iterator[RenderableType]:
    for node in r["forgotten"]:
        yield f"{printable(node['address'])} ({printable(node['node_id'])}) is no longer a member."
    yield "`kvstore repair` makes up the copies that it had."
