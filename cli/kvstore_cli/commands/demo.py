"""`kvstore demo`: chats that move between two workers, and find their KV cache in the store."""

from collections import Counter
from collections.abc import Iterator
from typing import Annotated, NamedTuple

import numpy as np
from rich.console import RenderableType
from typer import Option

from kvstore import Keys
from kvstore.units import show_size
from kvstore_cli import options, output, store
from kvstore_cli.output import Report, show_rate, show_time
from kvstore_cli.traffic.content import require_right_bytes
from kvstore_cli.traffic.engine import PromptOutcome, StandInEngine, summarize, tier_hits
from kvstore_cli.traffic.workers import Worker, call_all, start_workers

_CHATS, _TURNS = 64, 8
_SYSTEM_TOKENS, _TURN_TOKENS, _VOCABULARY = 512, (200, 1000), 50_000
_BLOCK_TOKENS, _BLOCK_BYTES = 256, 256 << 10
_RAM_BYTES, _DRIVE_BYTES = 128 << 20, 256 << 20  # the chats outgrow the RAM, but not the drives


def demo(
    nodes: Annotated[int, Option(min=1, max=8, help="Run a cluster of this many nodes.")] = 1,
    scratch: options.Scratch = options.DEFAULT_SCRATCH,
    as_json: options.Json = False,
) -> None:
    """Watch two workers share chats through a throwaway node.

    A node has RAM and two drives. Each turn of a generated chat goes to the worker that did not
    serve the turn before. No model runs: the blocks are stand-in bytes, and every one is checked.
    """
    node = store.Throwaway(_RAM_BYTES // nodes, 2, _DRIVE_BYTES, scratch, nodes)
    with (
        store.open_store(None, node) as address,
        store.connect(address) as client,
        start_workers(2, StandInEngine, address, _BLOCK_BYTES) as workers,
    ):
        before = store.live_stats(client)
        outcomes, handed_over = _converse(workers)
        client.flush()
        after = store.live_stats(client)
        problems = sum(call_all(workers, StandInEngine.problems), Counter[str]())
    report = summarize(outcomes, _BLOCK_BYTES)
    report |= {
        "chats": _CHATS,
        "workers": len(workers),
        "blocks_from_other_worker": handed_over,
        "lane": store.lanes_in_use(after),
        "ram_bytes": store.summed(after, "ram_bytes"),
        "tiers": tier_hits(before, after, report["blocks"]),
        "drives": [
            {name: drive[name] for name in ("size_bytes", "written_bytes", "read_bytes")}
            for node in after.values()
            for drive in node.get("drives", ())
        ],
        "nodes": [
            {name: node.get(name, 0) for name in ("blocks", "read_bytes")}
            for node in after.values()
        ],
        "problems": problems,
    }
    output.emit(report, _render, as_json)
    require_right_bytes(report["wrong_blocks"])


class _Turn(NamedTuple):
    worker: int
    prompt: Keys


def _generate_steps() -> Iterator[list[_Turn]]:
    """Each step has a turn for each worker, from different chats."""
    random = np.random.default_rng(0)
    space = store.fresh_namespace("demo", _BLOCK_TOKENS)
    histories = [random.integers(_VOCABULARY, size=_SYSTEM_TOKENS)] * _CHATS

    def next_turn(chat: int, turn: int) -> _Turn:
        new_tokens = random.integers(_VOCABULARY, size=random.integers(*_TURN_TOKENS))
        histories[chat] = np.concatenate([histories[chat], new_tokens])
        return _Turn((chat + turn) % 2, space.keys(histories[chat]))

    for turn in range(_TURNS):
        for even in 2 * random.permutation(_CHATS // 2):
            yield [next_turn(even, turn), next_turn(even + 1, turn)]


def _converse(workers: list[Worker]) -> tuple[list[PromptOutcome], int]:
    """Also counts the blocks that a worker read, and that only the other one had computed."""
    outcomes, handed_over = [], 0
    computed: list[set[bytes]] = [set() for _ in workers]
    for step in output.track(list(_generate_steps()), "Chatting"):
        for worker, prompt in step:
            workers[worker].send(StandInEngine.serve, prompt)
        for worker, prompt in step:
            outcomes.append(outcome := workers[worker].receive())
            handed_over += len(set(prompt[: outcome.hits]) - computed[worker])
            computed[worker].update(prompt[outcome.hits :])
    return outcomes, handed_over


def _render(r: Report) -> Iterator[RenderableType]:
    get, put, tiers = r["operations"]["get"], r["operations"]["put"], r["tiers"]
    nodes = r["nodes"] if len(r["nodes"]) > 1 else []
    shared = f"{len(nodes)} throwaway nodes" if nodes else "a throwaway node"
    yield (
        f"{r['workers']} worker processes served {r['requests']} turns of {r['chats']} generated "
        f"chats, which changed worker at every turn. They shared {shared} with "
        f"{show_size(r['ram_bytes'])} of RAM and {len(r['drives'])} drives, over {r['lane']}. "
        f"No model ran: each block is {show_size(r['block_bytes'])} of stand-in bytes."
    )
    yield output.facts(
        {
            "Reused": f"{r['prefix_hit_rate']:.1%} of the prompts' blocks "
            f"({r['hit_blocks']:,} of {r['blocks']:,})\n"
            f"{r['blocks_from_other_worker']:,} of those were the other worker's work",
            "Served": f"{tiers['ram']['hit_blocks']:,} blocks from RAM, "
            f"{tiers['flash']['hit_blocks']:,} from flash",
            "Read": f"{show_size(get['bytes'])} at {show_rate(get['bytes_per_s'])} a worker\n"
            f"a turn's history took {show_time(get['p50_s'])} at the median, "
            f"{show_time(get['p99_s'])} at p99",
            "Stored": f"{show_size(put['bytes'])} at {show_rate(put['bytes_per_s'])} a worker",
            **{
                f"Node {number}": f"{node['blocks']:,} blocks held, "
                f"{show_size(node['read_bytes'])} served"
                for number, node in enumerate(nodes, 1)
            },
            **{
                f"Drive {number}": f"{show_size(drive['written_bytes'])} written, "
                f"{show_size(drive['read_bytes'])} read"
                for number, drive in enumerate(r["drives"], 1)
            },
            "Verified": f"every byte read, with {r['wrong_blocks']:,} blocks wrong",
        }
        | output.troubles(r)
    )
    yield "Next: start a node with `kvstore-server`, and look at it with `kvstore status`."
