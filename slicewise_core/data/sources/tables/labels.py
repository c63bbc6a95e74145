"""A table's labels: from one column, or from a column of 0 and 1 for each class."""

import re
import unicodedata
from collections import Counter
from typing import NamedTuple

from slicewise_core.data.sources.listing import some_of
from slicewise_core.data.sources.tables.columns import Table, plain

_IS_SET = re.compile(r"1([.,]0+)?|true|yes", re.IGNORECASE)
_IS_CLEAR = re.compile(r"0([.,]0+)?|false|no|", re.IGNORECASE)


class Labels(NamedTuple):
    """Each row's label, and the columns that gave them."""

    values: list[str]
    columns: list[int]


def read_labels(table: Table, notes: list[str]) -> Labels | None:
    """The labels, if the table has any."""
    if "label" not in table.found:
        return _one_hot(table, notes)
    labels = same_numbers(table.values("label"), notes)
    keys = {label: unicodedata.normalize("NFKC", label).casefold().strip(".") for label in labels}
    spellings = Counter(keys.values())
    if alike := sorted(label for label, key in keys.items() if spellings[key] > 1):
        notes.append(f"These labels look alike, and are separate classes: {some_of(alike)}.")
    return Labels(labels, [table.found["label"]])


def same_numbers(cells: list[str], notes: list[str]) -> list[str]:
    """Where a number is written in two ways, such as `1` and `1.0`, take the shorter."""
    shortest: dict[str, str] = {}
    spelling = {}
    for cell in sorted({*cells}, key=lambda cell: (len(cell), cell)):
        is_decimal = re.fullmatch(r"-?\d+[.,]\d+", cell)
        number = cell.replace(",", ".").rstrip("0").rstrip(".") if is_decimal else cell
        spelling[cell] = shortest.setdefault(number, cell)
    if merged := [f"{cell} as {short}" for cell, short in spelling.items() if cell != short]:
        notes.append(f"Read {some_of(merged)}, since the table has both.")
    return [spelling[cell] for cell in cells]


def _one_hot(table: Table, notes: list[str]) -> Labels | None:
    columns = [column for column in table.free() if _is_flag(table.cells(column))]
    if "label" in table.named:
        wanted = {plain(name) for name in table.named["label"].split(",")}
        columns = [column for column in columns if plain(table.header[column]) in wanted]
        if len(columns) < len(wanted):
            return None
    if len(columns) < 2:
        return None
    names = [table.header[column] for column in columns]
    chosen = [
        [name for name, cell in zip(names, cells, strict=True) if _IS_SET.fullmatch(cell)]
        for cells in zip(*map(table.cells, columns), strict=True)
    ]
    several = [row for (row, _), classes in zip(table.rows, chosen, strict=True) if classes[1:]]
    if "label" in table.named:
        table.refuse(several, "more than one class")
    if several or 2 * sum(map(len, chosen)) <= len(chosen):
        return None
    notes.append(f"The labels are the one-hot columns {some_of(names)}.")
    # Roboflow exports give images with no class a column of their own.
    labels = ["".join(classes) for classes in chosen]
    return Labels([label if label != "Unlabeled" else "" for label in labels], columns)


def _is_flag(cells: list[str]) -> bool:
    return any(cells) and all(_IS_SET.fullmatch(c) or _IS_CLEAR.fullmatch(c) for c in {*cells})
