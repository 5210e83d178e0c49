"""Results as Markdown, ready for the docs."""

from collections.abc import Sequence


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    for row in header, ["---"] * len(header), *rows:
        print(f"| {' | '.join(row)} |")
    print(flush=True)


def verdict(met: bool) -> str:
    return "yes" if met else "**no**"
