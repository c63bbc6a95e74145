"""The checkpoint file: tensors and plain data only, and no class that the file alone chooses."""

import io
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any

import torch

from slicewise_core.errors import SlicewiseError
from slicewise_core.files import atomic_path
from slicewise_core.specs import Configurable, import_class

FORMAT_VERSION = 3
_KNOWN_PACKAGES = ("lightning_modules.", "slicewise_core.", "sklearn.")
_LOSS_PACKAGES = ("torch.nn.", "kornia.losses.")


def save_tensors(path: Path, content: Any) -> None:
    """Write tensors and plain data, atomically."""
    buffer = io.BytesIO()  # Writing a file itself, torch turns a full disk into a RuntimeError.
    torch.save(content, buffer)
    with atomic_path(path) as partial:
        partial.write_bytes(buffer.getbuffer())


def load_tensors(path: Path | IO[bytes]) -> Any:
    """Read tensors and plain data onto the CPU, and refuse a file that holds anything else."""
    if isinstance(path, Path) and not path.is_file():
        raise SlicewiseError(f"The checkpoint {path} does not exist.")
    try:
        stream = io.BytesIO(path.read_bytes() if isinstance(path, Path) else path.read())
        with zipfile.ZipFile(stream) as archive:  # torch does not look at the checksums.
            if archive.testzip():
                raise zipfile.BadZipFile("a checksum is wrong")
        stream.seek(0)
        return torch.load(stream, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged file can raise nearly anything.
        raise SlicewiseError(
            f"{path} is damaged, or is not a Slicewise checkpoint ({type(error).__name__})."
        ) from error


def read_checkpoint(path: Path | IO[bytes]) -> dict[str, Any]:
    """Read a checkpoint of any released format, and return it in the present one."""
    content = load_tensors(path)
    check_format(content, str(path))
    for migrate in (_from_format_1, _from_format_2)[content["format_version"] - 1 :]:
        content = migrate(content)
    return content


def check_format(content: Any, name: str = "The checkpoint") -> None:
    """Refuse content that Slicewise did not write, or that a later release did."""
    version = content.get("format_version") if isinstance(content, dict) else None
    if not isinstance(version, int) or not {"model", "read", "state_dict"} <= set(content):
        raise SlicewiseError(f"{name} is not a Slicewise checkpoint.")
    if version > FORMAT_VERSION:
        raise SlicewiseError(
            f"{name} has checkpoint format {version}, and this Slicewise reads up to "
            f"{FORMAT_VERSION}. Upgrade Slicewise."
        )


def _from_format_1(content: dict[str, Any]) -> dict[str, Any]:
    """Format 1 held a finished model and what it had seen, but nothing to go on training from."""
    finished: dict[str, Any] = {
        "fitted": True,
        "warm_started": False,
        "refitted": False,
        "held_out": None,
    }
    finished |= {"sequences": [], "operating_point": None}
    state = _with_recipe_state(content, finished)
    added: dict[str, Any] = {
        "format_version": 2,
        "extractor_versions": {},
        "progress": None,
        "data_digest": "",
    }
    added["sequences"] = []
    return content | added | {"state_dict": state, "pytorch-lightning_version": "2.6.0"}


def _from_format_2(content: dict[str, Any]) -> dict[str, Any]:
    """Format 2 had no covariates, and took a subject's mean, which is the default pooling."""
    state = _with_recipe_state(content, {"pooling": {}, "fusion": None, "focal": []})
    return content | {"format_version": 3, "state_dict": state}


def _with_recipe_state(content: dict[str, Any], added: dict[str, Any]) -> dict[str, Any]:
    """Return the weights, with more in the extra state of the recipe and of each member."""
    return {
        key: value | added if isinstance(value, dict) and "temperature" in value else value
        for key, value in content["state_dict"].items()
    }


def check_version(content: dict[str, Any], extractor: Any) -> None:
    """Refuse an extractor that gives other values than those the checkpoint learned from."""
    name = type(extractor).__name__
    # Format 1 did not record versions, but all of Slicewise's own were 1.
    unrecorded = 1 if type(extractor).__module__.startswith(_KNOWN_PACKAGES) else extractor.version
    if (saved := content["extractor_versions"].get(name, unrecorded)) != extractor.version:
        raise SlicewiseError(
            f"The checkpoint learned from version {saved} of {name}, which is now version "
            f"{extractor.version} and gives other features. Fit again, or use that version."
        )


def cautious_resolver(trusted: Sequence[str]) -> Callable[[str], type]:
    """Make a resolver for `specs.build` that finds only classes that are safe to construct.

    Args:
        trusted: Class paths to allow beside Slicewise's own, scikit-learn's and torch's losses.
    """

    def resolve(class_path: str) -> type:
        if class_path in trusted:
            return import_class(class_path)
        # The path is checked first, since importing runs code.
        known = class_path.startswith(_KNOWN_PACKAGES + _LOSS_PACKAGES)
        if known and _is_safe(cls := import_class(class_path)):
            return cls
        raise SlicewiseError(
            f"The checkpoint needs the class {class_path}, which is not part of Slicewise. "
            f"If you trust that code, add --trust {class_path}."
        )

    return resolve


def _is_safe(cls: Any) -> bool:
    if not isinstance(cls, type):
        return False
    if cls.__module__.startswith(_LOSS_PACKAGES):
        return issubclass(cls, torch.nn.Module) and cls.__name__.endswith("Loss")
    is_part = issubclass(cls, Configurable) or hasattr(cls, "__sklearn_tags__")
    return is_part and cls.__module__.startswith(_KNOWN_PACKAGES)
