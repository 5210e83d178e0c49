"""Clears blocks on every node, and reports what went."""

from collections import Counter
from collections.abc import Sequence
from time import monotonic

from kvstore import protocol
from kvstore.names import tag, tag_of
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_cli import fleet
from kvstore_cli.output import Report
from kvstore_cli.store import each_tenant

WAIT_S = 600.0
_REMOVAL_S = 60.0  # a node answers only when the blocks are out of its index


def erase(
    target: str,
    *,
    tenant: str | None = None,
    models: Sequence[str] = (),
    salts: Sequence[str] = (),
    writers: Sequence[str] = (),
    everything: bool = False,
    wait_s: float = WAIT_S,
    dry_run: bool = False,
) -> Report:
    """Waits up to `wait_s` for the bytes to be erased, which the nodes finish in any case."""
    request = pb.ClearRequest(
        models=_tags(models),
        salts=map(tag, salts),
        writers=_tags(writers),
        everything=everything,
        dry_run=dry_run,
        timeout_ms=int(wait_s * 1000),
    )
    began, tenants = monotonic(), dict(each_tenant(target, tenant, admin=True))
    answers = fleet.ask(target, tenants, protocol.CLEAR, request, wait_s + _REMOVAL_S)
    replies = answers.replies
    failed = {(node, path) for (node, _), reply in replies.items() for path in reply.failed_drives}
    absent = {(node, path) for (node, _), r in replies.items() for path in r.absent_drives}
    unused = {(node, path) for (node, _), r in replies.items() for path in r.unused_folders}
    pending = {n for (n, _), r in replies.items() if not (r.erased or r.failed_drives or dry_run)}
    held = sum(reply.held_blocks for reply in replies.values())
    opaque = {model for reply in replies.values() for model in reply.opaque_models}
    remains = pending or failed or absent or unused or held or opaque or answers.unreachable
    return {
        "dry_run": dry_run,
        "blocks": sum(reply.blocks for reply in replies.values()),
        "bytes": sum(reply.bytes for reply in replies.values()),
        "sources": _sources(replies),
        "erased": not (dry_run or remains),
        "erasing": sorted(pending),
        "failed_drives": [{"node": node, "path": path} for node, path in sorted(failed)],
        "absent_drives": [{"node": node, "path": path} for node, path in sorted(absent)],
        "unused_folders": [{"node": node, "path": path} for node, path in sorted(unused)],
        "held_blocks": held,
        "opaque_models": sorted(opaque),
        "elapsed_s": monotonic() - began,
        **fleet.reach(answers),
        "kept_for_absent_nodes": answers.hints_kept and answers.absent_are_named,
    }


def _tags(labels: Sequence[str]) -> set[int]:
    return {*map(tag_of, labels), *map(tag, labels)}  # a model might be called `#0badf00d`


def _sources(replies: dict[tuple[str, str], pb.ClearReply]) -> list[Report]:
    rows = [(tenant, row) for (_, tenant), reply in replies.items() for row in reply.sources]
    names = fleet.best_names({label for _, row in rows for label in (row.model, row.writer)})
    blocks: Counter[tuple[str, str, str]] = Counter()
    sizes = blocks.copy()
    for tenant, row in rows:
        source = tenant, names[tag_of(row.model)], names[tag_of(row.writer)]
        blocks[source] += row.blocks
        sizes[source] += row.bytes
    return [
        {
            "tenant": tenant,
            "model": model,
            "writer": writer,
            "blocks": blocks[tenant, model, writer],
            "bytes": sizes[tenant, model, writer],
        }
        for tenant, model, writer in sorted(blocks)
    ]
