"""Which files of a model can change its KV cache, by the rules of vLLM's and SGLang's loaders.

An engine downloads only the files that it reads. So to count any other file would give a model from
the hub and a full copy of it different names. Where it is unclear whether a file is read, it
counts, since that can only cause a miss. Tokenizers are left out: a key has the tokens themselves.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

Files = dict[str, Path]  # by their paths within the model

_SAFETENSORS, _MISTRAL = "*.safetensors", "consolidated*.safetensors"
_TENSORS = (_SAFETENSORS, "*.bin", "*.pt", "*.pth", "*.gguf", "*.tensors")
# A loader reads the first of its patterns that the folder has. For others, all of _TENSORS count.
_PATTERNS_BY_LOAD_FORMAT = {
    "auto": (_MISTRAL, _SAFETENSORS, "*.bin", "*.pt"),
    "hf": (_SAFETENSORS, "*.bin", "*.pt"),
    "safetensors": (_SAFETENSORS,),
    "fastsafetensors": (_SAFETENSORS,),
    "instanttensor": (_SAFETENSORS,),
    "mistral": (_MISTRAL,),
    "npcache": ("*.bin",),
    "pt": ("*.pt",),
}
_INDEX, _MISTRAL_INDEX = "model.safetensors.index.json", "consolidated.safetensors.index.json"
_ADAPTER = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")
_TRAINING_STATE = ("training_args.bin", "optimizer.*", "scheduler.pt", "scaler.pt", "rng_state*")
_SECOND_FORMATS = ("pytorch_model*", "consolidated*", "*.gguf")
_NEVER_LOADED_FOLDERS = ("original", "checkpoint*", "global_step*", "onnx", "openvino", "coreml")
_READ_BESIDE_WEIGHTS = (
    "config.json",
    "params.json",
    "adapter_config.json",
    "*processor_config.json",
    "image_detail.json",
    "*hf_quant_config.json",
    "quant_model_description.json",
    "mask_embedding.pt",
)
# These are read only if config.json does not describe the quantisation.
_QUANTIZATION = ("*quant_config.json", "*quantize_config.json", "*quantization_config.json")
# Entries of a config that give the folder or repository of a part, as Ultravox's and LLaVA's do.
_PARTS_ELSEWHERE = ("text_model_id", "audio_model_id", "mm_vision_tower")
_PREFERS_GGUF = "FlintForCausalLM"  # it loads a GGUF file in its folder, whatever the load format
_GGUF_PART = re.compile(r"-\d{5}(?=-of-\d{5}\.gguf$)")
_RELATIVE_IMPORT = re.compile(r"^\s*from\s+(\.+)([\w.]*)\s+import\s+(\([^)]*|.*)", re.MULTILINE)


def listing(folder: Path) -> Files:
    """All files but the hidden ones, and those in folders that no engine loads."""
    return {path.relative_to(folder).as_posix(): path for path in _walk(folder)}


def of_folder(files: Files, load_format: str | None, remote_code: bool) -> Files:
    """Those of a folder's `files` that count. Empty if its weights are not all there."""
    top = [name for name in files if "/" not in name]
    weights = _weights(files, top, load_format)
    parts = _parts(files, has_own_weights=bool(weights))
    if not (weights or parts) or not files.keys() >= weights:
        return {}
    names = weights | parts | _matching(top, _READ_BESIDE_WEIGHTS)
    if "quantization_config" not in read_json(files.get("config.json")):
        names |= _matching(top, _QUANTIZATION)
    if "adapter_config.json" in files:
        names |= _matching(top, ["added_tokens.json"])
    if load_format == "auto" and "params.json" in names and _matching(weights, [_MISTRAL]):
        names.discard("config.json")  # vLLM takes params.json in its place
    if remote_code and (code := _remote_code(files, names)):
        # Such code may load tensors of its own, as a projector's.
        names |= code | _tensors(top) - _matching(top, _SECOND_FORMATS)
    return {name: files[name] for name in names}


def of_file(file: Path) -> Files:
    """A model that is given as one file: that file, its other parts, and what is read beside it."""
    beside = {path.name: path for path in file.parent.iterdir() if path.is_file()}
    whole = _GGUF_PART.sub("", file.name)
    parts = sorted(name for name in beside if _GGUF_PART.sub("", name) == whole)
    others = _matching(beside, [*_READ_BESIDE_WEIGHTS, "*mmproj*.gguf"])
    # The parts go by number, so that the model may be renamed.
    return {str(n): beside[name] for n, name in enumerate(parts)} | {n: beside[n] for n in others}


def code_in_other_repos(files: Files) -> set[str]:
    """The hub's repositories from which these files' configs take remote code."""
    return {name.partition("--")[0] for name in _remote_classes(files, files) if "--" in name}


def parts_elsewhere(files: Files) -> dict[str, str]:
    """The other models that are loaded as parts of this one, by their entries in its config."""
    config = read_json(files.get("config.json"))
    return {entry: str(config[entry]) for entry in _PARTS_ELSEWHERE if config.get(entry)}


def read_json(file: Path | None) -> dict[str, Any]:
    """Empty unless the file holds a JSON object. If that matters, the engine reports it."""
    try:
        value = json.loads(file.read_bytes()) if file else None
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def _weights(files: Files, top: list[str], load_format: str | None) -> set[str]:
    """The files that the loader takes from the top of the folder, and their index."""
    tensors = _tensors(top)
    # vLLM takes the first of an adapter's own files that it finds, and SGLang goes by the suffix.
    if "adapter_config.json" in files and "config.json" not in files:
        unread = _ADAPTER[1:] if _ADAPTER[0] in files else ()
        return tensors.difference(unread)
    patterns = _PATTERNS_BY_LOAD_FORMAT.get(load_format or "", ())
    pattern = next((each for each in patterns if _matching(tensors, [each])), None)
    names = _matching(tensors, [pattern]) if pattern else tensors
    if pattern == _SAFETENSORS and _INDEX in files:
        # Other files that the index omits still count. Some models read them, as mtp.safetensors.
        names -= _matching(names, [_MISTRAL])
    if _PREFERS_GGUF in (read_json(files.get("config.json")).get("architectures") or ()):
        names |= _matching(tensors, ["*.gguf"])
    for index in _indexes(names) & files.keys():
        names |= {index, *map(str, read_json(files[index]).get("weight_map", {}).values())}
    return names


def _indexes(weights: set[str]) -> set[str]:
    """The index of each kind of safetensors file among these. No loader reads that of a .bin."""
    safetensors = _matching(weights, [_SAFETENSORS])
    return {_MISTRAL_INDEX if fnmatchcase(name, _MISTRAL) else _INDEX for name in safetensors}


def _parts(files: Files, has_own_weights: bool) -> set[str]:
    """The tensors and configs of sub-folders that may be part of the model, as an encoder is."""
    # An encoder may have its model's type. So only beside other weights does that mark a copy.
    kind = has_own_weights and read_json(files.get("config.json")).get("model_type")
    tensors: dict[str, set[str]] = {}
    for name in _tensors(files) - _matching(files, ["*.gguf"]):
        tensors.setdefault(os.path.dirname(name), set()).add(name)
    tensors.pop("", None)
    parts = set()
    for folder, names in tensors.items():
        config = f"{folder}/config.json"
        is_whole_model = kind and read_json(files.get(config)).get("model_type") == kind
        if not (is_whole_model or f"{folder}/adapter_config.json" in files):
            parts |= names | {config, f"{folder}/preprocessor_config.json"} & files.keys()
    return parts


def _remote_code(files: Files, configs: Iterable[str]) -> set[str]:
    """The modules that the configs name, and those that they import from the folder."""
    found: set[str] = set()
    waiting = [name.rpartition(".")[0] + ".py" for name in _remote_classes(files, configs)]
    while waiting:
        if (name := waiting.pop()) in files and name not in found:
            found.add(name)
            waiting += _imports(name, files[name].read_text(errors="replace"))
    return found


def _remote_classes(files: Files, names: Iterable[str]) -> Iterator[str]:
    for config in _matching(names, ["*config.json"]):
        for auto_class, target in (read_json(files[config]).get("auto_map") or {}).items():
            if auto_class != "AutoTokenizer" and isinstance(target, str):
                yield target


def _imports(module: str, code: str) -> Iterator[str]:
    """Each path that a relative import in this code may stand for."""
    for dots, source, names in _RELATIVE_IMPORT.findall(code):
        package = Path(module, *[".."] * len(dots), *source.split("."))
        for path in package, *(package / name for name in re.findall(r"\w+", names)):
            yield from map(os.path.normpath, (f"{path}.py", f"{path}/__init__.py"))


def _tensors(names: Iterable[str]) -> set[str]:
    tensors = _matching(names, _TENSORS)
    return tensors - _matching(tensors, _TRAINING_STATE)


def _matching(names: Iterable[str], patterns: Iterable[str]) -> set[str]:
    return {
        name
        for pattern in patterns
        for name in names
        if fnmatchcase(os.path.basename(name), pattern)
    }


def _walk(folder: Path) -> Iterator[Path]:
    for entry in folder.iterdir():
        if entry.name.startswith("."):
            continue
        if entry.is_file():
            yield entry
        elif _may_hold_parts(entry):
            yield from _walk(entry)


def _may_hold_parts(folder: Path) -> bool:
    """The engine cannot read lost+found any more than we can, and a link may lead back up."""
    return (
        folder.is_dir()
        and os.access(folder, os.R_OK | os.X_OK)
        and not _matching([folder.name], _NEVER_LOADED_FOLDERS)
        and folder.resolve() not in map(Path.resolve, folder.parents)
    )
