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
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from kvstore_client.engines import file_hashes, model_files
from kvstore_client.engines.model_files import Files

# Entries of a Transformers config that say where it came from, not what the model computes.
_PROVENANCE = frozenset({"_name_or_path", "_commit_hash", "name_or_path", "transformers_version"})
# With HF_HUB_OFFLINE, vLLM knows a model from the hub only by its folder in the cache.
_SNAPSHOT = re.compile(r".*/models--(?P<name>[^/]+)/snapshots/[0-9a-f]{40}/?")
# A snapshot in the hub's cache is found by any one of these files.
_SIGNS_OF_A_MODEL = (
    "config.json",
    "adapter_config.json",
    "params.json",
    "model.safetensors",
    "model.safetensors.index.json",
    "consolidated.safetensors",
    "pytorch_model.bin",
)


def model_name(model: str) -> str:
    """What its user calls a model, and so gives to `kvstore mode` and `kvstore clear`."""
    snapshot = _SNAPSHOT.fullmatch(model)
    return snapshot["name"].replace("--", "/") if snapshot else model


def weights(
    model: str,
    revision: str | None = None,
    cache_dir: str | None = None,
    *,
    load_format: str | None = None,
    remote_code: bool = True,
) -> str:
    """A hash of the files that make a model or an adapter, be it local or in the hub's cache.

    `load_format` is the engine's, as vLLM calls it, and `remote_code` is whether the engine may run
    the model's own code. With the defaults, the files of every format count, and so does the code.
    """
    if os.path.isfile(model):
        return _content(model_files.of_file(Path(model)), _model_file_hash)
    is_local = os.path.isdir(model) or _SNAPSHOT.fullmatch(model)
    folders = [Path(model)] if is_local else _snapshots(model, revision, cache_dir)
    if not folders:
        raise ValueError(f"{model!r} is neither a local path nor in the Hugging Face cache")
    files = model_files.of_folder(_listing(folders), load_format, remote_code)
    if not files:
        # The weights are elsewhere, or in an unknown form. A config alone must not name them.
        return (
            folders[-1].name if _SNAPSHOT.fullmatch(model) or not is_local else fingerprint(model)
        )
    for entry, part in model_files.parts_elsewhere(files).items():
        its_files = model_files.of_folder(_part_listing(part, cache_dir), load_format, False)
        files |= {f"{entry}--{name}": file for name, file in its_files.items()}
    for repo in model_files.code_in_other_repos(files) if remote_code else ():
        code = _listing(_snapshots(repo, None, None))
        files |= {f"{repo}--{name}": code[name] for name in code if name.endswith(".py")}
    return _content(files, _model_file_hash)


def fingerprint(path: str | os.PathLike[str]) -> str:
    """A hash of one file, or of the names and contents of all but the hidden files in a folder.

    It covers every byte, since a fine-tune may change one small tensor and nothing else.
    """
    root = Path(path)
    files = list(_visible_files(root)) if root.is_dir() else [root]
    if not files:
        raise ValueError(f"there are no files in {root}")
    return _content({str(file.relative_to(root)): file for file in files}, file_hashes.sha256)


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


def _snapshots(repo: str, revision: str | None, cache_dir: str | None) -> list[Path]:
    """An engine with a `cache_dir` puts the weights there, but the config in the usual cache."""
    from huggingface_hub import try_to_load_from_cache  # it is slow to import

    # vLLM loads the commit that it resolved as it started, though the branch may have moved since.
    revision = getattr(revision, "resolved", revision)
    found = (
        try_to_load_from_cache(repo, name, cache_dir=cache, revision=revision)
        for cache in dict.fromkeys([None, cache_dir])
        for name in _SIGNS_OF_A_MODEL
    )
    return list(dict.fromkeys(Path(file).parent for file in found if isinstance(file, str)))


def _part_listing(part: str, cache_dir: str | None) -> Files:
    """Empty unless `part` is a folder or is in the hub's cache."""
    try:
        return _listing([Path(part)] if os.path.isdir(part) else _snapshots(part, None, cache_dir))
    except ValueError:  # no repository could have this name
        return {}


def _listing(folders: list[Path]) -> Files:
    listings = (model_files.listing(folder) for folder in folders if folder.is_dir())
    return {name: file for listing in listings for name, file in listing.items()}


def _content(files: Files, file_hash: Callable[[Path], str]) -> str:
    with ThreadPoolExecutor() as pool:
        return digest(dict(zip(files, pool.map(file_hash, files.values()), strict=True)))


def _model_file_hash(file: Path) -> str:
    """A config that was only saved again, by another version of Transformers, keeps its hash."""
    config = file.name == "config.json" and model_files.read_json(file)
    return digest(_without_provenance(config)) if config else file_hashes.sha256(file)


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
