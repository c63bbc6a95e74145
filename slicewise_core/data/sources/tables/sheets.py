"""CSV and xlsx files as rows of text, found by their header."""

import csv
import re
import zipfile
from collections.abc import Callable, Iterator
from io import BytesIO, StringIO
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from slicewise_core.data.readers.limits import MAX_MANIFEST_BYTES, check_bytes
from slicewise_core.errors import SlicewiseError
from slicewise_core.files import unescape_formula

SHEET_SUFFIXES = (".csv", ".tsv", ".xlsx", ".xlsm")
UNREAD_SHEET_SUFFIXES = (".xls", ".ods")

_MOST_TITLE_ROWS = 50
_INVISIBLE = "\ufeff\u200b"

Row = tuple[int, list[str]]


class Sheet(NamedTuple):
    """A header, and the rows below it that are not empty, each with its number in the file."""

    header: list[str]
    rows: list[Row]


def read_sheet(file: Path, header_score: Callable[[list[str]], int]) -> Sheet:
    """Read below the row that scores best as a header, over all separators or worksheets."""
    if file.suffix.lower() in UNREAD_SHEET_SUFFIXES:
        raise SlicewiseError(f"Cannot read {file}. Save it as xlsx or CSV.")
    try:
        check_bytes(file.stat().st_size, MAX_MANIFEST_BYTES)
        is_excel = file.suffix.lower().startswith(".xls")
        best: tuple[tuple[int, int], list[Row], Iterator[Row]] | None = None
        for reading in _worksheets(file) if is_excel else _separations(file):
            top = list(islice(reading, _MOST_TITLE_ROWS))
            for index, (_, cells) in enumerate(top):
                score = header_score(cells)
                # Where no row is a header, the widest is the one to show in the message.
                rank = (score, min(len(cells), 2) if score else len(cells))
                if best is None or rank > best[0]:
                    best = (rank, top[index:], reading)
        if best is None:
            raise SlicewiseError("it is empty")
        _, ((_, header), *rows), rest = best
        return Sheet(header, [row for row in (*rows, *rest) if row[1] != header])
    except UnicodeDecodeError as error:
        raise SlicewiseError(f"{file} is not UTF-8 text. Save it as CSV UTF-8 or xlsx.") from error
    except (SlicewiseError, OSError, csv.Error, zipfile.BadZipFile, KeyError, SyntaxError) as error:
        reason = getattr(error, "strerror", None) or error
        raise SlicewiseError(f"Cannot read the table {file}: {reason}.") from error


def _separations(file: Path) -> Iterator[Iterator[Row]]:
    text = file.read_text(encoding="utf-8-sig")
    for separator in ",;\t|":
        if separator == "," or separator in text:
            yield _tidy(csv.reader(StringIO(text), delimiter=separator, skipinitialspace=True))


def _worksheets(file: Path) -> Iterator[Iterator[Row]]:
    import openpyxl

    with zipfile.ZipFile(file) as archive:
        check_bytes(sum(member.file_size for member in archive.infolist()), MAX_MANIFEST_BYTES)
    book = openpyxl.load_workbook(BytesIO(file.read_bytes()), read_only=True, data_only=True)
    for sheet in sorted(book.worksheets, key=lambda sheet: sheet.sheet_state != "visible"):
        sheet.reset_dimensions()  # Some writers state too few rows.
        yield _tidy([_shown(cell) for cell in row] for row in sheet.iter_rows())


def _shown(cell: Any) -> str:
    """A cell as its author saw it: 7 is not 7.0, and is 007 under the format 000."""
    value = cell.value
    if type(value) in (int, float) and value == int(value):
        zeros = re.fullmatch("0+", cell.number_format or "")
        return str(int(value)).zfill(len(zeros[0]) if zeros else 0)
    return "" if value is None else str(value)


def _tidy(rows: Iterator[list[str]]) -> Iterator[Row]:
    for number, row in enumerate(rows, start=1):
        cells = [unescape_formula(cell.strip().strip(_INVISIBLE)) for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield number, cells
