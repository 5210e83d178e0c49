"""How our connector in vLLM tells our plugin in LMCache's server what a chunk was computed with.

Only two texts travel from one to the other: the model's name and the request's salt. LMCache's name
for the model is its path. That gets the served name and a suffix, which no request can forge. The
salt is replaced with a *label*.
"""

from urllib.parse import quote, unquote

from kvstore import Namespace

MODEL_SUFFIX = "+kvstore"


def model_text(path: str, served_name: str) -> str:
    """The path stays, since LMCache's server keeps one layout for each such text."""
    return f"{path}+{quote(served_name)}{MODEL_SUFFIX}"


def served_name(model_text: str) -> str:
    return unquote(model_text.removesuffix(MODEL_SUFFIX).rpartition("+")[2])


def label(space: Namespace) -> str:
    """A hash of the namespace, and the tag by which `kvstore clear --salt` finds its blocks."""
    keys = space.named(["label"])
    return f"{keys[0].hex()}.{keys.lineage['salt'][0]:x}"


def salt_tag(label: str) -> int:
    return int(label.rpartition(".")[2], 16)
