"""How our connector in vLLM tells our plugin in LMCache's server what a chunk was computed with.

Only two texts travel from one to the other: the model's name and the request's salt. LMCache's name
for the model is its path. That gets the served name and a suffix, which no request can forge. The
salt is replaced with a *label*.
"""

import re
from importlib.metadata import version
from typing import Any
from urllib.parse import quote, unquote

from kvstore import Namespace
from kvstore.caches import ID_DIGITS
from kvstore_client.engines.identity import digest

MODEL_SUFFIX = "+kvstore"


def model_text(path: str, served_name: str) -> str:
    """The path stays, since LMCache's server keeps one layout for each such text."""
    return f"{path}+{quote(served_name)}{MODEL_SUFFIX}"


def served_name(model_text: str) -> str:
    return unquote(model_text.removesuffix(MODEL_SUFFIX).rpartition("+")[2])


def label(space: Namespace) -> str:
    """The namespace's hash, its summary, and the tag by which `kvstore clear --salt` finds it."""
    keys = space.named(["label"])
    return f"{keys[0].hex()}.{summary(space)}.{keys.lineage['salt'][0]:x}"


def summary(space: Namespace) -> str:
    """As much of an engine's identity as fits in a salt, which may have 128 characters."""
    weights = str(space.revision)
    if re.fullmatch("[0-9a-f]{32,}", weights):
        weights = weights[:ID_DIGITS]
    else:
        weights = f"given-{digest(weights)[:ID_DIGITS]}"
    return f"{weights}:{settings_hash(space)}:{space.dtype}:{space.block_tokens}:{space.tp_size}"


def settings_hash(space: Namespace) -> str:
    return digest((space.layout, space.part))[:ID_DIGITS]


def summary_in(label: str) -> str:
    return label.partition(".")[2].rpartition(".")[0]


def described(model: str, summary: str, codec: str | None) -> tuple[Namespace, dict[str, Any]]:
    """What to give `describe_cache`."""
    weights, settings, dtype, block_tokens, width = summary.split(":")
    engine = f"lmcache {version('lmcache')}"
    space = Namespace(
        served_name(model),
        dtype,
        int(block_tokens),
        revision=weights,
        layout=digest((engine, settings)),
        tp_size=int(width),
        codec=codec,
    )
    sizes = {"block_size": block_tokens, "tensor_parallel_size": width}
    return space, {"engine": engine, "vllm settings": settings, **sizes}


def salt_tag(label: str) -> int:
    return int(label.rpartition(".")[2], 16)
