"""The manual's pages, and the blocks of code in them."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}

_FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)


class Block(NamedTuple):
    language: str
    code: str


def blocks(page):
    """Lines that end in a backslash are joined, so that a command is one line."""
    found = _FENCED.findall(PAGES[page].read_text())
    return [Block(language, code.replace("\\\n", "")) for language, code in found]


def prose(path):
    return _FENCED.sub("", path.read_text())
