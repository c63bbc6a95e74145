"""Models on the Hugging Face hub, or in a folder laid out as there. Only data is read from them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from slicewise_core.errors import SlicewiseError
from slicewise_core.features.pretrained.conversion import timm_architecture

_PREFIXES = ("hf-hub:", "local-dir:")
_WEIGHTS_FILES = ("model.safetensors", "pytorch_model.bin")

_refused = ContextVar("refused", default=False)


@contextmanager
def without_hub() -> Iterator[None]:
    """Refuse to look a model up, so that a checkpoint cannot start a download."""
    token = _refused.set(True)
    try:
        yield
    finally:
        _refused.reset(token)


def is_repository(name: str) -> bool:
    """Tell a repository or a folder from a name in timm's or torchvision's own list."""
    return name.startswith(_PREFIXES) or "/" in name or "\\" in name


def read_architecture(name: str) -> dict[str, Any]:
    """Describe a repository's model as plain data, from which timm can build it anywhere.

    Args:
        name: The repository or folder, as timm or transformers saved it.

    Returns:
        timm's `name` and `arguments`, and where given the `mean` and `std` of the inputs.
    """
    if _refused.get():
        raise SlicewiseError(f"The checkpoint names {name}, but lacks its architecture.")
    config = _json(_find(name, "config.json"))
    if "architecture" in config:
        scaling = config.get("pretrained_cfg", config)
        found = {"name": config["architecture"], "arguments": config.get("model_args") or {}}
        return found | {key: scaling[key] for key in ("mean", "std") if key in scaling}
    found = timm_architecture(config)
    scaling = _json(_find(name, "preprocessor_config.json"))
    if scaling.get("do_normalize") is False:
        return found | {"mean": [0.0], "std": [1.0]}
    keys = [key for key in ("mean", "std") if f"image_{key}" in scaling]
    return found | {key: scaling[f"image_{key}"] for key in keys}


def weights_file(name: str) -> Path:
    """Return the file of a repository's weights, downloaded once."""
    return _find(name, *_WEIGHTS_FILES)


def _find(name: str, *files: str) -> Path:
    """The first of these files that a repository has."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import RemoteEntryNotFoundError

    place = name.partition(":")[2] if name.startswith(_PREFIXES) else name
    folder = Path(place).expanduser()
    if folder.is_file():
        raise SlicewiseError(
            f"{place} is a file. Give it as the backbone's `weights`, with its model as `name`."
        )
    looks_local = name.startswith(("local-dir:", ".", "~")) or folder.is_absolute()
    if not name.startswith("hf-hub:") and (looks_local or folder.is_dir()):
        if not folder.is_dir():
            raise SlicewiseError(f"The model's folder {place} does not exist.")
        for file in files:
            if (folder / file).is_file():
                return folder / file
    else:
        repository, _, revision = place.partition("@")
        try:
            for file in files:
                with suppress(RemoteEntryNotFoundError):
                    return Path(hf_hub_download(repository, file, revision=revision or None))
        except Exception as error:  # The hub and its HTTP client each raise their own.
            reason = str(error).strip().partition("\n")[0]
            raise SlicewiseError(
                f"{place} is not a folder, and the Hugging Face hub did not give it: {reason}\n"
                f"Check the name. With no network here, run `hf download {repository} --local-dir "
                "FOLDER` elsewhere, and give that folder as the backbone's `name`."
            ) from error
    raise SlicewiseError(f"{place} has no {' or '.join(files)}.")


def _json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise SlicewiseError(f"Cannot read {file}: {error}") from error
