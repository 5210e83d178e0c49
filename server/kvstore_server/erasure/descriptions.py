"""The descriptions that engines have given of their caches. See `kvstore/caches.py`.

A running engine's client repeats its description. One that has lapsed stays while its cache has
blocks, and for an hour in any case, unless a new one needs its place.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated, NamedTuple, Self

from pydantic import Field

from kvstore.caches import ID_PATTERN, MAX_DESCRIPTION_BYTES, MAX_DESCRIPTIONS, RENEW_S, cache_tag
from kvstore.names import MAX_NAME, tag_of
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_server.index import Index
from kvstore_server.waiting import Clock

_IN_USE_S = 3 * RENEW_S
_KEPT_S = 3600.0
_FULL = f"it has {MAX_DESCRIPTIONS} descriptions of caches in use, which is its limit"


class Description(NamedTuple):
    model: Annotated[str, Field(min_length=1, max_length=MAX_NAME)]  # a label
    id: Annotated[str, Field(pattern=ID_PATTERN)]
    fields: dict[str, str]

    @classmethod
    def of(cls, message: pb.CacheDescription) -> Self:
        return cls(message.model, message.id, dict(message.fields))


@dataclass(slots=True)
class _Entry:
    description: Description
    message: pb.CacheDescription  # the same, ready for the stats
    cache: tuple[int, int]  # the tags of its model and its cache
    heard_at: float


class Descriptions:
    def __init__(self, index: Index, clock: Clock) -> None:
        self.changes = 0
        self._index, self._clock = index, clock
        self._entries: dict[tuple[str, str], _Entry] = {}  # by model and id
        self._next_sweep = clock() + _KEPT_S  # not sooner, since a drive may still be recovering

    def __iter__(self) -> Iterator[Description]:
        return (entry.description for entry in self._entries.values())

    def learn(self, descriptions: Iterable[Description]) -> str:
        """Those of a running engine. Returns why some were refused, or else nothing."""
        now, refusal, lapsed = self._clock(), "", None
        for description in descriptions:
            if description[:2] not in self._entries and len(self._entries) >= MAX_DESCRIPTIONS:
                lapsed = self._least_needed() if lapsed is None else lapsed
                while lapsed and self._is_in_use(lapsed[0]):  # this request has renewed it
                    del lapsed[0]
                if not lapsed:
                    refusal = _FULL
                    continue
                self._drop(lapsed.pop(0))
            self._set(description, now)
        return refusal

    def restore(self, descriptions: Iterable[Description]) -> None:
        """Those that a drive had saved. Their engines may be gone."""
        for description in descriptions:
            new = description[:2] not in self._entries and len(self._entries) < MAX_DESCRIPTIONS
            if new and _message(description).ByteSize() <= MAX_DESCRIPTION_BYTES:
                self._set(description, self._clock() - _IN_USE_S)

    def by_cache(self) -> dict[tuple[int, int], list[pb.CacheDescription]]:
        """By the tags of the model and the cache. Two ids may have one tag, though rarely."""
        caches: dict[tuple[int, int], list[pb.CacheDescription]] = {}
        for entry in self._entries.values():
            entry.message.in_use = self._is_in_use(entry)
            caches.setdefault(entry.cache, []).append(entry.message)
        return caches

    def tick(self) -> None:
        if (now := self._clock()) < self._next_sweep:
            return
        self._next_sweep = now + _IN_USE_S
        if old := [entry for entry in self._entries.values() if entry.heard_at + _KEPT_S <= now]:
            totals = self._index.sources.by_cache()
            for entry in old:
                if not totals.blocks[totals.place_of(*entry.cache)].any():
                    self._drop(entry)

    def _least_needed(self) -> list[_Entry]:
        """The lapsed entries: those without blocks first, and then the oldest."""
        totals = self._index.sources.by_cache()
        return sorted(
            (entry for entry in self._entries.values() if not self._is_in_use(entry)),
            key=lambda e: (bool(totals.blocks[totals.place_of(*e.cache)].any()), e.heard_at),
        )

    def _is_in_use(self, entry: _Entry) -> bool:
        return self._clock() < entry.heard_at + _IN_USE_S

    def _set(self, description: Description, heard_at: float) -> None:
        if (entry := self._entries.get(description[:2])) and entry.description == description:
            entry.heard_at = heard_at
            return
        if entry:  # it is changed in place, since `learn` may have it in its list
            entry.description, entry.message = description, _message(description)
            entry.heard_at = heard_at
        else:
            cache = tag_of(description.model), cache_tag(description.id)
            entry = _Entry(description, _message(description), cache, heard_at)
            self._entries[description[:2]] = entry
        self.changes += 1

    def _drop(self, entry: _Entry) -> None:
        del self._entries[entry.description[:2]]
        self.changes += 1


def _message(description: Description) -> pb.CacheDescription:
    return pb.CacheDescription(**description._asdict())
