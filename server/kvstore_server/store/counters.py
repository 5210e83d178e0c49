"""Counts hits, misses and stored blocks, for each model."""

from dataclasses import astuple, dataclass

MAX_MODELS = 255


@dataclass(slots=True)
class Traffic:
    ram_hits: int = 0
    flash_hits: int = 0
    misses: int = 0
    read_bytes: int = 0
    stored_blocks: int = 0
    stored_bytes: int = 0
    matched_blocks: int = 0
    unmatched_blocks: int = 0


class Counters:
    def __init__(self) -> None:
        self.by_model: dict[int, Traffic] = {}
        self.other = Traffic()  # for calls that name no model, and for models past the limit

    def of(self, model: int) -> Traffic:
        if traffic := self.by_model.get(model):
            return traffic
        if not model or len(self.by_model) >= MAX_MODELS:
            return self.other
        return self.by_model.setdefault(model, Traffic())

    def total(self) -> Traffic:
        rows = map(astuple, (self.other, *self.by_model.values()))
        return Traffic(*map(sum, zip(*rows, strict=True)))
