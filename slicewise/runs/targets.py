"""Checking, before any work is done, that a workflow may write its files."""

from collections.abc import Iterable
from pathlib import Path

from slicewise_core.data.slices import SliceSet
from slicewise_core.errors import SlicewiseError


def check_targets(slices: SliceSet, out: Path, names: Iterable[str], overwrite: bool) -> None:
    """Refuse files that would land outside `out`, on an input or, unless asked, on any file."""
    targets = [out / name for name in names]
    try:
        root = out.resolve()
        for folder in {target.parent for target in targets}:
            if not folder.resolve().is_relative_to(root):
                raise SlicewiseError(f"{folder} is a link out of {out}. Choose another --out.")
        existing = [target for target in targets if target.exists()]
        if not existing:
            return
        files = map(Path, {*slices.table["file"], *slices.table["mask"]} - {""})
        inputs = {_identity(file) for file in files}
        for target in existing:
            if _identity(target) in inputs:
                raise SlicewiseError(f"{target} is one of the inputs. Choose another --out.")
    except OSError as error:
        raise SlicewiseError(f"Cannot write to {out}: {error.strerror or error}") from error
    if not overwrite:
        raise SlicewiseError(f"{existing[0]} exists. Choose another --out, or add --overwrite.")


def _identity(file: Path) -> tuple[int, int]:
    """The same for every name of one file, whatever the links and the letter case."""
    status = file.stat()
    return status.st_dev, status.st_ino


def check_table_target(target: Path, source: str | None, overwrite: bool) -> None:
    """Refuse a table of no known format, or one that replaces the source or, unasked, a file."""
    if target.suffix.lower() not in (".csv", ".parquet") or target.is_dir():
        raise SlicewiseError(f"--out must name a .csv or .parquet file, not {target}.")
    check_replaceable(target, source, "source", overwrite)


def check_replaceable(target: Path, given: str | Path | None, called: str, overwrite: bool) -> None:
    """Refuse to replace the input `given` or, unless asked, any file."""
    if not target.exists():
        return
    if given and Path(given).expanduser().exists() and target.samefile(Path(given).expanduser()):
        raise SlicewiseError(f"{target} is the {called}. Choose another --out.")
    if not overwrite:
        raise SlicewiseError(f"{target} exists. Choose another --out, or add --overwrite.")
