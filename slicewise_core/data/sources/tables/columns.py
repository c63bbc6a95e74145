"""A table, and the role of each of its columns."""

import dataclasses
import re
from dataclasses import dataclass
from pathlib import Path

from slicewise_core.data.options import Columns
from slicewise_core.data.sources.listing import some_of
from slicewise_core.data.sources.tables.sheets import Row, read_sheet
from slicewise_core.errors import SlicewiseError

# Patterns, best first. Case, spaces and punctuation do not count.
_USUAL_NAMES = {
    "path": "path filepath imagepath imgpath file filename imagefile imagename image imageid",
    "label": "label class classname diagnosis category target labels dx classlabel",
    "subject": "subject subjectid patient patientid participant participantid ptid mrn pid "
    "(subject|subj|sub|patient|pat|pt|participant|case|person)(id|no|nr|num|number|code|name) "
    "subj rid eid",
    "mask": "maskpath maskfile mask",
    "split": "split",
    "fold": "fold",
    "slice": "slice",
    "sequence": "sequence sequencename seq",
    "study": "study session sessionid visit visitid timepoint studyid",
}
_ID_NAME = re.compile(r"(?!class|label|categ|site|scanner|cent).*id|case")


@dataclass
class Table:
    """A sheet with its columns' roles.

    Attributes:
        named: The roles that the user named a column for, with those names.
        found: The position of the column of each role that has one.
    """

    file: Path
    header: list[str]
    rows: list[Row]
    named: dict[str, str]
    found: dict[str, int]

    def cells(self, column: int) -> list[str]:
        return [cells[column] if column < len(cells) else "" for _, cells in self.rows]

    def values(self, role: str) -> list[str]:
        """The cells of a role's column, or blanks if it has none."""
        return self.cells(self.found[role]) if role in self.found else [""] * len(self.rows)

    def free(self, pattern: str | re.Pattern[str] = ".+") -> list[int]:
        """The columns without a role whose names, made plain, fit the pattern."""
        taken = self.found.values()
        names = enumerate(map(plain, self.header))
        return [
            index for index, name in names if index not in taken and re.fullmatch(pattern, name)
        ]

    def id_columns(self) -> list[int]:
        """The columns without a role that are named as IDs are."""
        return self.free(_ID_NAME)

    def has_ids(self) -> bool:
        """Whether it could be joined to scans by ID, and the user named no column of paths."""
        return "path" not in self.named and bool("subject" in self.found or self.id_columns())

    def other_cells(self, besides: list[int]) -> list[dict[str, str]]:
        """For each row, the cells of the columns without a role, by the columns' names."""
        columns = {self.header[c]: self.cells(c) for c in self.free() if c not in besides}
        return [{n: cells[row] for n, cells in columns.items()} for row in range(len(self.rows))]

    def missing(self, role: str) -> SlicewiseError:
        return SlicewiseError(
            f"{self.file} has no column {self.named.get(role, role)!r}; it has "
            f"{some_of(self.header, 20)}. Name the right one with --data.columns.{role} NAME."
        )

    def check_shape(self) -> None:
        for name in (self.header[index] for index in self.found.values()):
            if self.header.count(name) > 1:
                raise SlicewiseError(f"{self.file} has two columns named {name!r}. Rename one.")
        wide = [number for number, cells in self.rows if len(cells) > len(self.header)]
        self.refuse(wide, "more cells than columns")

    def refuse(self, numbers: list[int], fault: str) -> None:
        """Stop if any rows have this fault."""
        if numbers:
            rows = f"row {numbers[0]}" if len(numbers) == 1 else f"rows {some_of(numbers)}"
            raise SlicewiseError(f"{self.file} has {fault} in {rows}. Correct or remove the row.")


def read_table(file: Path, columns: Columns) -> Table:
    named = {role: str(name) for role, name in dataclasses.asdict(columns).items() if name}

    def header_score(cells: list[str]) -> int:
        found = _find_columns(cells, named)
        has_id = any(_ID_NAME.fullmatch(plain(cell)) for cell in cells)
        return len(found) + has_id + len(_USUAL_NAMES) * ("path" in found)

    header, rows = read_sheet(file, header_score)
    if file.name == "participants.tsv" or file.name.endswith("_sessions.tsv"):
        rows = [(n, ["" if cell == "n/a" else cell for cell in cells]) for n, cells in rows]
    return Table(file, header, rows, named, _find_columns(header, named))


def plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name).casefold()


def _find_columns(header: list[str], named: dict[str, str]) -> dict[str, int]:
    """Each role's column. One that the user named for a role is not guessed for another."""
    names = [plain(name) for name in header]
    found = {}
    for role, name in named.items():
        if name in header or plain(name) in names:
            found[role] = header.index(name) if name in header else names.index(plain(name))
    for role, usual in _USUAL_NAMES.items():
        fits = (i for form in usual.split() for i, n in enumerate(names) if re.fullmatch(form, n))
        free = [index for index in fits if index not in found.values()]
        if role not in named and free:
            found[role] = free[0]
    return found
