"""Checking, before any work is done, that a command may write its files."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from slicewise_core.errors import SlicewiseError

Inputs = Iterable[str | Path | None]

# Those of a classifier's table of subjects, and those of a segmenter's.
_POOLED_COLUMNS = (
    {"subject", "inferred", "slices", "prediction"},
    {"subject", "lesion_free", "dice"},
)


def check_targets(
    out: Path, names: Iterable[str], inputs: Inputs, overwrite: bool, option: str = "--out"
) -> None:
    """Refuse files that would land outside their folder, on an input or, unless asked, on any file.

    Args:
        out: The folder.
        names: The files to write, relative to it.
        inputs: The files that the command reads.
        overwrite: Whether other files may be replaced.
        option: The one that names the folder.
    """
    targets = [out / name for name in names]
    try:
        if out.is_file():
            raise SlicewiseError(f"{out} is a file; {option} takes a folder.")
        for folder in {target.parent for target in targets}:
            if folder.is_file():
                raise SlicewiseError(
                    f"{folder} is in the way. Move it, or choose another {option}."
                )
            if not folder.resolve().is_relative_to(out.resolve()):
                raise SlicewiseError(f"{folder} is a link out of {out}. Choose another {option}.")
        if not (existing := [target for target in targets if target.exists()]):
            return
        files = (Path(each).expanduser() for each in inputs if each)
        read = {_identity(file) for file in files if file.exists()}
        for target in existing:
            if _identity(target) in read:
                raise SlicewiseError(
                    f"{target} is one of the inputs, and no command may replace its input. "
                    f"Choose another {option}."
                )
    except OSError as error:
        raise SlicewiseError(f"Cannot write to {out}: {error.strerror or error}") from error
    if not overwrite:
        raise SlicewiseError(f"{existing[0]} exists. Choose another {option}, or add --overwrite.")


def _identity(file: Path) -> tuple[int, int]:
    """The same for every name of one file, whatever the links and the letter case."""
    status = file.stat()
    return status.st_dev, status.st_ino


def check_file_target(
    target: Path, suffixes: tuple[str, ...], inputs: Inputs, overwrite: bool
) -> None:
    """Do as `check_targets` for a command's one file, which must have one of some suffixes."""
    if target.suffix.lower() not in suffixes or target.is_dir():
        raise SlicewiseError(f"--out must name a {' or '.join(suffixes)} file, not {target}.")
    check_targets(target.parent, [target.name], inputs, overwrite)


def remove_pooled_table(path: Path) -> None:
    """Remove a table of subjects that belongs to replaced predictions, but no other file."""
    import pandas as pd

    with suppress(OSError, ValueError):
        table = pd.read_parquet(path) if path.suffix == ".parquet" else pd.read_csv(path, nrows=0)
        if any(set(table.columns) >= columns for columns in _POOLED_COLUMNS):
            path.unlink()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other commands out of a folder. A process that dies lets go of it."""
    created = [each for each in (folder, *folder.parents) if not each.exists()]
    lock = FileLock(folder / ".slicewise.lock", timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise SlicewiseError(
            f"Another command is at work in {folder}. Wait for it, or choose another --out."
        ) from None
    except OSError as error:
        raise SlicewiseError(f"Cannot write to {folder}: {error.strerror}") from error
    try:
        yield
    finally:
        with suppress(OSError):  # Windows removes it on release instead.
            Path(lock.lock_file).unlink()
        lock.release()
        with suppress(OSError):  # A refused command leaves no empty folder behind.
            for each in created:
                each.rmdir()
