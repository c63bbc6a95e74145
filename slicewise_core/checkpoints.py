"""The checkpoint file: tensors and plain data only, and no class that the file alone chooses."""

import io
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from slicewise_core.errors import SlicewiseError
from slicewise_core.files import atomic_path
from slicewise_core.specs import Configurable, import_class

FORMAT_VERSION = 1
_KNOWN_PACKAGES = ("lightning_modules.", "slicewise_core.", "sklearn.")


def save_tensors(path: Path, content: Any) -> None:
    buffer = io.BytesIO()  # Writing a file itself, torch turns a full disk into a RuntimeError.
    torch.save(content, buffer)
    with atomic_path(path) as partial:
        partial.write_bytes(buffer.getbuffer())


def load_tensors(path: Path) -> Any:
    if not path.is_file():
        raise SlicewiseError(f"The checkpoint {path} does not exist.")
    try:
        with zipfile.ZipFile(path) as archive:  # torch does not look at the checksums.
            if archive.testzip():
                raise zipfile.BadZipFile("a checksum is wrong")
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged file can raise nearly anything.
        raise SlicewiseError(
            f"{path} is damaged, or is not a Slicewise checkpoint ({type(error).__name__})."
        ) from error


def read_checkpoint(path: Path) -> dict[str, Any]:
    content = load_tensors(path)
    version = content.get("format_version") if isinstance(content, dict) else None
    if not isinstance(version, int) or not {"model", "read", "state_dict", "seen"} <= set(content):
        raise SlicewiseError(f"{path} is not the model.ckpt of a finished Slicewise run.")
    if version > FORMAT_VERSION:
        raise SlicewiseError(
            f"{path} has checkpoint format {version}, and this Slicewise reads up to "
            f"{FORMAT_VERSION}. Upgrade Slicewise."
        )
    return content


def cautious_resolver(trusted: Sequence[str]) -> Callable[[str], type]:
    """For `specs.build`: our own recipes and extractors, estimators, and what the user trusts."""

    def resolve(class_path: str) -> type:
        if class_path in trusted:
            return import_class(class_path)
        if class_path.startswith(_KNOWN_PACKAGES):  # Checked first, since importing runs code.
            cls = import_class(class_path)
            is_known = isinstance(cls, type) and cls.__module__.startswith(_KNOWN_PACKAGES)
            if is_known and (issubclass(cls, Configurable) or hasattr(cls, "__sklearn_tags__")):
                return cls
        raise SlicewiseError(
            f"The checkpoint needs the class {class_path}, which is not part of Slicewise. "
            f"If you trust that code, add --trust {class_path}."
        )

    return resolve
