"""Writing outputs: atomically, and so that a spreadsheet reads text as text."""

import json
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow.csv

from slicewise_core.errors import SlicewiseError

TABLE_SUFFIXES = (".csv", ".parquet")

# A plain number such as the label -1 is no formula. Leading apostrophes count, so that
# escaping can be undone.
_FORMULA = re.compile(r"(?![+-]\d+(\.\d+)?$)'*[=+\-@\t\r]")
# From this many columns on, a table is features, which Arrow writes far faster than pandas.
_WIDE = 100


@contextmanager
def atomic_path(target: Path, suffix: str = "") -> Iterator[Path]:
    """Yield a path to write to; it replaces `target` only once the block has succeeded.

    Args:
        target: The file.
        suffix: How the yielded path ends, if the last suffix of `target` is not enough.
    """
    partial = target.with_name(f".partial-{uuid.uuid4().hex[:12]}{suffix or target.suffix}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise SlicewiseError(f"Cannot write {target}: {error.strerror or error}") from error


def write_text(target: Path, text: str) -> None:
    with atomic_path(target) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(target: Path, content: Any) -> None:
    write_text(target, json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def escape_formula(cell: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def unescape_formula(cell: str) -> str:
    """Undo `escape_formula`."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def write_csv(target: Path, table: pd.DataFrame) -> None:
    text_columns = table.select_dtypes(exclude=["number", "bool"]).columns
    escaped = table.assign(**{name: table[name].map(escape_formula) for name in text_columns})
    escaped = escaped.rename(columns=escape_formula)
    with atomic_path(target) as partial:
        if len(table.columns) < _WIDE:
            escaped.to_csv(partial, index=False, errors="backslashreplace")
            return
        escaped.head(0).to_csv(partial, index=False, lineterminator="\n")
        with partial.open("ab") as file:
            rows = pyarrow.Table.from_pandas(escaped, preserve_index=False)
            pyarrow.csv.write_csv(rows, file, pyarrow.csv.WriteOptions(include_header=False))


def write_table(target: Path, table: pd.DataFrame) -> None:
    """Write Parquet or CSV, as the file's name says."""
    if target.suffix.lower() != ".parquet":
        return write_csv(target, table)
    with atomic_path(target) as partial:
        # Measured values seldom repeat, and looking for repeats takes most of the time.
        table.to_parquet(partial, index=False, use_dictionary=len(table.columns) < _WIDE)
