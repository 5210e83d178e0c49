"""What the commands that go to every node share."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any

from typer import BadParameter, Option

from kvstore.names import is_name, tag_of
from kvstore.protocol import Method
from kvstore_cli import options
from kvstore_cli.errors import CommandError
from kvstore_cli.output import Report, printable
from kvstore_client.node.dialer import Dialer
from kvstore_client.routing.broadcast import Answers, broadcast

PATIENCE_S = 10.0


def name(text: str) -> str:
    """An unset shell variable must not select all that has no name."""
    if not text:
        raise BadParameter("it is empty")
    try:
        text.encode()
    except UnicodeError:
        raise BadParameter("it is not UTF-8") from None
    return text


Target = Annotated[str, options.target_option("The store: one node, or its cluster.")]
Tenant = Annotated[
    str | None,
    Option(
        metavar="NAME", parser=name, help="Only this tenant. Default: all that the token covers."
    ),
]


def ask(
    target: str,
    tenants: Mapping[str, Dialer],
    method: Method,
    request: Any,
    timeout_s: float = PATIENCE_S,
) -> Answers:
    try:
        return broadcast(target, tenants, method, request, timeout_s)
    except ConnectionError as error:
        raise CommandError(str(error)) from None


def best_names(labels: Iterable[str]) -> dict[int, str]:
    """By tag. One node may know a name that another does not."""
    return {tag_of(label): label for label in sorted(labels, key=is_name)}


def reach(answers: Answers) -> Report:
    """The part of a report that says whom the command got to."""
    return {
        "reached": sorted({address for address, _ in answers.replies} - set(answers.unreachable)),
        "unreachable": answers.unreachable,
        "absent_nodes_are_named": answers.absent_are_named,
    }


def count_nodes(report: Report) -> str:
    return counted(len(report["reached"]), "node")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def reach_notes(report: Report) -> Iterator[str]:
    if not report["absent_nodes_are_named"]:
        yield (
            f"The target lists {printable(', '.join(report['reached']))}. It leaves out a node "
            "that is down, and no client has yet told the nodes who the members are."
        )


def missed_nodes(report: Report) -> list[str]:
    return [f"could not reach {node} ({cause})" for node, cause in report["unreachable"].items()]
