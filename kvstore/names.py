"""Blocks carry their model, salt and writer as 32-bit tags. This finds the names again.

A *label* is a name, or `#` and the tag's eight hex digits where the name is not known.
"""

import re
from collections import OrderedDict
from collections.abc import Iterator
from hashlib import sha256

UNKNOWN = 0xFFFFFFFF  # a tag that may stand for any name
OTHER = "#other"  # in counters, for all the models that have none of their own
MAX_NAME = 256  # characters

_MAX_NAMES = 4096
_TAG_PREFIX = b"\3"  # differs from the prefixes of the messages that namespace.py hashes
_TAG_LABEL = re.compile("#[0-9a-f]{8}")


def tag(text: str | bytes) -> int:
    raw = text.encode() if isinstance(text, str) else text
    return int.from_bytes(sha256(_TAG_PREFIX + raw).digest()[:4], "little")


def tag_of(label: str) -> int:
    return int(label[1:], 16) if _TAG_LABEL.fullmatch(label) else tag(label)


def is_name(text: object) -> bool:
    """Whether the text can serve as a name. One that starts with `#` could pass for a tag."""
    return isinstance(text, str) and 0 < len(text) <= MAX_NAME and text[0] != "#"


class Names:
    """The names learned most recently. Threads may share it."""

    def __init__(self) -> None:
        self.changes = 0
        self._tags: OrderedDict[str, int] = OrderedDict()
        self._names: dict[int, str] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._tags))

    def learn(self, label: str) -> int:
        """Remembers the name, if the label is one, and returns its tag."""
        if (found := self._tags.get(label)) is not None:
            return found
        found = tag_of(label)
        if is_name(label):
            self._tags[label], self._names[found] = found, label
            self.changes += 1
            if len(self._tags) > _MAX_NAMES:
                self._names.pop(self._tags.popitem(last=False)[1], None)
        return found

    def label(self, tag: int) -> str:
        return self._names.get(tag) or f"#{tag:08x}"


# The models and writers that this process has made keys for. Salts stay out: they may be secret.
SEEN = Names()
