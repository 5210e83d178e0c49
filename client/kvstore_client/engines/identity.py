"""Names for the weights and settings that a block's bytes depend on.

Each name changes when the thing that it names does, and is the same on every host.
"""

import enum
import hashlib
import json
import os
import re
import sys
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

# Entries of a Transformers config that say where it came from, not what the model computes.
_PROVENANCE = frozenset({"_name_or_path", "_commit_hash", "name_or_path", "transformers_version"})
# With HF_HUB_OFFLINE, vLLM knows a model from the hub only by its folder in the cache.
_SNAPSHOT = re.compile(r".*/models--(?P<name>[^/]+)/snapshots/(?P<commit>[0-9a-f]{40})/?")


def model_name(model: str) -> str:
    """What its user calls a model, and so gives to `kvstore mode` and `kvstore clear`."""
    snapshot = _SNAPSHOT.fullmatch(model)
    return snapshot["name"].replace("--", "/") if snapshot else model


def weights(model: str, revision: str | None = None, cache_dir: str | None = None) -> str:
    """The fingerprint of a local model, or the commit that the hub's cache holds for `revision`."""
    if snapshot := _SNAPSHOT.fullmatch(model):
        return snapshot["commit"]
    if os.path.exists(model):
        return fingerprint(model)

    from huggingface_hub import try_to_load_from_cache  # every engine brings it

    for name in ("config.json", "adapter_config.json", "params.json"):
        cached = try_to_load_from_cache(model, name, cache_dir=cache_dir, revision=revision)
        if isinstance(cached, str):
            return Path(cached).parent.name
    raise ValueError(f"{model!r} is neither a local path nor in the Hugging Face cache")


def fingerprint(path: str | os.PathLike[str]) -> str:
    """A hash of one file, or of the names and contents of all but the hidden files in a folder.

    It reads every byte, since a fine-tune may change one small tensor and nothing else.
    """
    root = Path(path)
    files = sorted(_visible_files(root)) if root.is_dir() else [root]
    if not files:
        raise ValueError(f"there are no files in {root}")
    with ThreadPoolExecutor() as pool:
        hashes = pool.map(_file_hash, files, map(_version, files))
        return digest(dict(zip((str(f.relative_to(root)) for f in files), hashes, strict=True)))


def source(module: str) -> str:
    """A hash of a Python module's file. One with no file, as in a notebook, gets a random name."""
    if module in sys.modules:
        file = getattr(sys.modules[module], "__file__", None)
    else:
        file = getattr(find_spec(module), "origin", None)
    return fingerprint(file) if file and os.path.isfile(file) else uuid.uuid4().hex


def config_digest(config: Any) -> str:
    """A hash of a Transformers config, RoPE settings and quantisation included."""
    return digest(_without_provenance(config.to_dict()))


def pick(config: Any, names: tuple[str, ...]) -> dict[str, Any]:
    """These settings of an engine's config, if it has that config."""
    return {name: getattr(config, name) for name in names} if config is not None else {}


def digest(value: Any) -> str:
    """A hash of nested dicts, lists, sets and scalars, whatever the order of the dicts' keys."""
    return hashlib.sha256(json.dumps(_plain(value), sort_keys=True).encode()).hexdigest()


def _visible_files(root: Path) -> Iterator[Path]:
    for entry in root.iterdir():
        if not entry.name.startswith("."):
            yield from _visible_files(entry) if entry.is_dir() else [entry]


def _version(file: Path) -> tuple[int, ...]:
    """A value that any write changes. It has ctime, which unlike mtime cannot be set back."""
    stat = file.stat()
    return stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


@lru_cache(maxsize=4096)
def _file_hash(file: Path, _version: tuple[int, ...]) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _without_provenance(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_provenance(v) for key, v in value.items() if key not in _PROVENANCE}


def _plain(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(digest, value))
    # Such as a torch.dtype. A repr that holds an address only causes misses, never a false hit.
    return repr(value)
