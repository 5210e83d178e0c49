"""Times a vLLM worker's loads and saves in parts that all widths share, beside whole blocks.

A whole block is what the connector moves for an attention back end that it does not know.
Give `tcp` to time that lane. See docs/vllm.md.
"""

import sys
from statistics import median

import torch

from benchmarks import adapter_paths as paths
from benchmarks.adapter_paths import Shape
from benchmarks.adapters import LLAMA, SMOL, take_turns
from benchmarks.report import print_table
from kvstore_client import Client
from kvstore_client.local import LocalNode

ROUNDS = 15
PROMPTS = [
    (LLAMA, 512),
    (LLAMA._replace(name="one of its 2 ranks", heads=4), 1024),
    (Shape("Qwen2.5-0.5B", layers=24, heads=2, width=64), 512),
    (SMOL, 256),
]
# The back end, its block's tokens, and its layout.
CACHES = [("FLASH_ATTN", 16, "LBNHC"), ("FLASH_ATTN", 16, "LBHNC"), ("FLASH_ATTN", 16, "BLHNC")]
CACHES += [("FLASH_ATTN", 64, "LBHNC"), ("CPU_ATTN", 128, "LBHNC")]


def main(lane: str = "shm") -> None:
    torch.set_num_threads(1)  # its spinning threads would take the cores from the node
    rows = []
    with (
        LocalNode("--ram", "512MiB") as node,
        Client(node.address, timeout=60, lane=lane) as client,
    ):
        for backend, block_tokens, layout in CACHES:
            for shape, tokens in PROMPTS:
                caches = [
                    paths.Vllm(shape, tokens, client, layout, block_tokens, name)
                    for name in (backend, "UNKNOWN")
                ]
                taken = take_turns(caches, node.address, ROUNDS)
                cells = [f"{backend}, {layout}, {block_tokens}", shape.name]
                for call in "load", "save":
                    parts, whole = (median(each[call][1:]) for each in taken)
                    rate = tokens * shape.token_bytes / parts / 1e9
                    cells += f"{rate:.1f}", f"{whole / parts:.2f}"
                rows.append(cells)
    print_table(("cache", "model", "load, GB/s", "of whole", "save, GB/s", "of whole"), rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
