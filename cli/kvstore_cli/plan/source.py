"""Finds a model's config.json."""

import json
import os
from pathlib import Path
from typing import Any

from kvstore_cli.errors import PlanError

_MAX_CONFIG_BYTES = 16 << 20  # anything larger is weights
_OTHERWISE = "or give the path of its config.json"


def read_config(model: str) -> dict[str, Any]:
    """`model` is a folder, a file, or a name on the Hugging Face hub."""
    path = Path(os.path.expanduser(model))
    if os.path.isdir(path):
        path /= "config.json"
    elif not (os.path.lexists(path) or model.startswith(("/", ".", "~")) or path.suffix == ".json"):
        path = _download(model)
    try:
        with path.open("rb") as file:
            config = json.loads(file.read(_MAX_CONFIG_BYTES))
    except OSError as error:
        raise PlanError(f"cannot read {str(path)!r}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise PlanError(f"{str(path)!r} is not JSON: {error}") from None
    if not isinstance(config, dict):
        raise PlanError(f"{str(path)!r} is not a model's config.json")
    return config


def _download(name: str) -> Path:
    from huggingface_hub import errors, hf_hub_download  # slow to import
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

    disable_progress_bars()
    try:
        return Path(hf_hub_download(name, "config.json"))
    except errors.HFValidationError:
        problem = "is neither a path that exists nor a name such as Qwen/Qwen3-8B"
    except errors.GatedRepoError:
        problem = f"is gated; accept its licence on Hugging Face and set HF_TOKEN, {_OTHERWISE}"
    except errors.RepositoryNotFoundError:
        problem = f"is not a path, nor a model that the hub shows; set HF_TOKEN, {_OTHERWISE}"
    except errors.LocalEntryNotFoundError:
        problem = f"cannot be fetched: the hub is out of reach, or refuses; try again, {_OTHERWISE}"
    except errors.EntryNotFoundError:
        problem = "has no config.json on the hub; name the model that it was made from"
    except OSError as error:
        problem = f"cannot be fetched ({str(error).splitlines()[0]}); try again, {_OTHERWISE}"
    raise PlanError(f"{name!r} {problem}")
