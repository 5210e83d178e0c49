"""Each model's caches, and the fields in which they differ. See docs/sharing.md."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from google.protobuf.json_format import ParseDict
from rich.console import Group, RenderableType
from rich.text import Text

from kvstore.caches import ID_PATTERN, merged
from kvstore.units import show_size
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_cli import output
from kvstore_cli.fleet import counted
from kvstore_cli.output import Report, printable
from kvstore_cli.status_views import cells

Caches = list[pb.CacheStats]
ByModel = dict[tuple[str, str], Caches]  # by tenant and model


def add_differences(nodes: Report) -> None:
    """Gives each description `differs_in`, by what all the nodes know of its model's caches."""
    up = [node for node in nodes.values() if node["up"]]
    differing = {
        (tenant, model, cache_id): names
        for (tenant, model), caches in _by_model(up).items()
        for cache_id, names in _differences(_descriptions(caches)).items()
    }
    for node in up:
        for cache in node["caches"]:
            for each in cache["descriptions"]:
                each["differs_in"] = differing.get((node["tenant"], each["model"], each["id"]), [])


def render(nodes: Report) -> Iterator[RenderableType]:
    """A table for each model that an engine has described, summed over the nodes."""
    serving = cells.distinct(nodes)
    models, several = _by_model(serving), len({node["tenant"] for node in serving}) > 1
    for (tenant, model), caches in models.items():
        title = Text(printable(f"{tenant}: {model}" if several else model), "bold")
        if (count := len(_descriptions(caches))) > 1:
            title = Text.assemble(title, f" has {counted(count, 'cache')}, which share no blocks")
        table = output.table(("cache", "state", "held", "hits", "differs in"), _rows(caches), 2)
        for column in table.columns[:-1]:
            column.no_wrap = True
        table.columns[-1].justify = "left"
        yield Group(title, table)
    for names in _same_weights(models):
        yield f"These have the same weights, but share no blocks, as their names differ: {names}"


def _by_model(nodes: Iterable[Report]) -> ByModel:
    """The models that have a description. Each one's largest cache comes first."""
    parts, models = defaultdict(list), defaultdict(list)
    for node in nodes:
        for cache in node["caches"]:
            part = ParseDict(cache, pb.CacheStats(), ignore_unknown_fields=True)
            parts[node["tenant"]].append(part)
    for tenant, its_parts in parts.items():
        for cache in sorted(merged(its_parts), key=lambda cache: (-cache.held_bytes, cache.tag)):
            models[tenant, cache.model].append(cache)
    return {key: models[key] for key in sorted(models) if _descriptions(models[key])}


def _descriptions(caches: Caches) -> list[pb.CacheDescription]:
    return [description for cache in caches for description in cache.descriptions]


def _differences(descriptions: list[pb.CacheDescription]) -> dict[str, list[str]]:
    """By id. Two kinds of engine differ in nearly every field, so only `engine` tells of that."""
    kinds = defaultdict(list)
    for each in descriptions:
        kinds[each.fields.get("engine", "").partition(" ")[0]].append(each)
    differences: dict[str, list[str]] = {}
    for alike in kinds.values():
        names = _varying([each.fields for each in alike])
        if len(kinds) > 1:
            names.add("engine")
        differences |= {each.id: sorted(names) for each in alike}
    return differences


def _varying(fields: list[Mapping[str, str]]) -> set[str]:
    return {name for name in set().union(*fields) if len({each.get(name) for each in fields}) > 1}


def _rows(caches: Caches) -> Iterator[list[str | Text]]:
    descriptions = _descriptions(caches)
    differences = _differences(descriptions)
    for cache in caches:
        figures = _figures([cache])
        for each in cache.descriptions:
            lines = [f"{name}: {each.fields.get(name, '-')}" for name in differences[each.id]]
            if sum(other.fields == each.fields for other in descriptions) > 1:
                lines.append("settings that it does not list")
            state = "in use" if each.in_use else "idle"
            yield [printable(each.id), state, *figures, "\n".join(map(printable, lines))]
            figures = ["above", "above"]  # two ids have one tag, so the nodes count them together
    if others := [cache for cache in caches if not cache.descriptions]:
        yield ["undescribed", "", *_figures(others), ""]


def _figures(caches: Caches) -> list[str]:
    held_bytes, hits = sum(c.held_bytes for c in caches), sum(c.hits for c in caches)
    return [show_size(held_bytes), f"{hits:,}"]


def _same_weights(models: ByModel) -> Iterator[str]:
    """Only a hash says so. Two models may well have a `revision` such as "v1" in common."""
    names = defaultdict(set)
    for (tenant, model), caches in models.items():
        for each in _descriptions(caches):
            if re.fullmatch(ID_PATTERN, weights := each.fields.get("weights", "")):
                names[tenant, weights].add(printable(model))
    yield from dict.fromkeys(", ".join(sorted(same)) for same in names.values() if len(same) > 1)
