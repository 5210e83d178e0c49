"""A model answers questions about a document whose keys and values stay on a node.

Run it with `make demo-attention`. It downloads a model of 270 MB, and starts a throwaway node.
`--target` uses a store of yours instead.
"""

import argparse
import contextlib
import random
import time

import torch
import transformers

from kvstore.units import show_size
from kvstore_client import Client
from kvstore_client.engines.transformers import AttendingModel
from kvstore_client.local import LocalNode

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GOODS = ("lanterns", "apples", "blankets", "clocks", "violins", "maps", "kettles", "ropes")


def ask(store: Client, name: str, crates: int) -> None:
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    plain = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = AttendingModel(plain, store, kv="store")

    choose = random.Random(0)
    lines = [
        f"Crate {number} holds {choose.randint(2, 90)} {choose.choice(GOODS)}."
        for number in range(1, crates + 1)
    ]
    # The first question stores the document, a chunk at a time. The others find it there.
    for crate in crates, 1, 2:
        text = "\n".join([*lines, f"\nWhat does crate {crate} hold?"])
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], add_generation_prompt=True, return_tensors="pt"
        )
        began, length = time.perf_counter(), inputs["input_ids"].shape[1]
        output = model.generate(**inputs, max_new_tokens=16, do_sample=False)
        print(
            f"Of {length} tokens, {model.last.remote_tokens} stayed in the store"
            f" ({model.last.saved_tokens} of them new); {time.perf_counter() - began:.1f} s\n"
            f"  the document: {lines[crate - 1]!r}\n"
            f"  the answer:   {tokenizer.decode(output[0, length:], skip_special_tokens=True)!r}"
        )
    stored = sum(node.get("stored_bytes", 0) for node in store.stats().values())
    print(f"The store has taken {show_size(stored)}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a chat model's name or folder")
    parser.add_argument("--crates", type=int, default=150, help="lines in the document")
    parser.add_argument("--ram", default="512MiB", help="the throwaway node's RAM")
    parser.add_argument("--target", help="a store to use in place of the throwaway node")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        target = options.target or stack.enter_context(LocalNode(f"--ram={options.ram}")).address
        ask(stack.enter_context(Client(target, timeout=10)), options.model, options.crates)


if __name__ == "__main__":
    main()
