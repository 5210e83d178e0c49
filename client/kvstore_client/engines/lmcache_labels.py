"""How our connector in vLLM tells our plugin in LMCache's server what a chunk was computed with.

Only two texts travel from one to the other: the model's name and the request's salt. The name gets
a suffix, which no request can forge. The salt is replaced with a *label*.
"""

from kvstore import Namespace

MODEL_SUFFIX = "+kvstore"


def label(space: Namespace) -> str:
    """A hash of the namespace, and the tag by which `kvstore clear --salt` finds its blocks."""
    keys = space.named(["label"])
    return f"{keys[0].hex()}.{keys.lineage['salt'][0]:x}"


def salt_tag(label: str) -> int:
    return int(label.rpartition(".")[2], 16)
