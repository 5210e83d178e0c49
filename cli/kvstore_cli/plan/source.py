"""Finds a model's config.json, and what vLLM reads beside it."""

import json
import os
from pathlib import Path
from typing import Any

from kvstore_cli.errors import PlanError

_CONFIG, _QUANTIZATION = "config.json", "hf_quant_config.json"
_MAX_CONFIG_BYTES = 16 << 20  # anything larger is weights
_OTHERWISE = "or give the path of its config.json"


def read_config(model: str) -> dict[str, Any]:
    """`model` is a folder, a file, or a name on the Hugging Face hub.

    As in vLLM, a config that says nothing of quantisation takes it from the file beside it.
    """
    path = Path(os.path.expanduser(model))
    if os.path.isdir(path):
        path /= _CONFIG
    is_path = os.path.lexists(path) or model.startswith(("/", ".", "~")) or path.suffix == ".json"
    if not (found := path if is_path else _download(model, _CONFIG)):
        raise PlanError(f"{model!r} has no {_CONFIG} on the hub; name the model it was made from")
    config = _read(found)
    if config.get("quantization_config") is None:
        prefix = found.name.removesuffix(_CONFIG) if found.name.endswith(_CONFIG) else ""
        local = found.with_name(prefix + _QUANTIZATION)
        beside = local if is_path else _download(model, _QUANTIZATION)
        if beside and os.path.lexists(beside):
            config["quantization_config"] = _read(beside)
    return config


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            config = json.loads(file.read(_MAX_CONFIG_BYTES))
    except OSError as error:
        raise PlanError(f"cannot read {str(path)!r}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise PlanError(f"{str(path)!r} is not JSON: {error}") from None
    if not isinstance(config, dict):
        raise PlanError(f"{str(path)!r} is not a model's config")
    return config


def _download(name: str, file: str) -> Path | None:
    """None if the model has no such file."""
    from huggingface_hub import errors, hf_hub_download  # slow to import
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

    disable_progress_bars()
    try:
        return Path(hf_hub_download(name, file))
    except errors.HFValidationError:
        problem = "is neither a path that exists nor a name such as Qwen/Qwen3-8B"
    except errors.GatedRepoError:
        problem = f"is gated; accept its licence on Hugging Face and set HF_TOKEN, {_OTHERWISE}"
    except errors.RepositoryNotFoundError:
        problem = f"is not a path, nor a model that the hub shows; set HF_TOKEN, {_OTHERWISE}"
    except errors.LocalEntryNotFoundError:
        if file != _CONFIG:  # the config came from the local cache, which has all that vLLM fetched
            return None
        problem = f"cannot be fetched: the hub is out of reach, or refuses; try again, {_OTHERWISE}"
    except errors.EntryNotFoundError:
        return None
    except OSError as error:
        problem = f"cannot be fetched ({str(error).splitlines()[0]}); try again, {_OTHERWISE}"
    raise PlanError(f"{name!r} {problem}")
