"""Where a prediction goes: two tables, and perhaps a folder of pages."""

from pathlib import Path
from typing import NamedTuple

import pandas as pd

from slicewise.runs.targets import Inputs, check_file_target, check_targets, remove_pooled_table
from slicewise_core.data.slices import SliceSet
from slicewise_core.errors import SlicewiseError
from slicewise_core.files import TABLE_SUFFIXES, write_table


class Prediction(NamedTuple):
    """A row per slice and per unreadable file, a row per subject, and whether that was written."""

    slices: pd.DataFrame
    subjects: pd.DataFrame
    is_pooled: bool


class Outputs:
    """The files of a prediction. The arguments are those of `predict`."""

    def __init__(self, out: str | Path | None, report: str | Path | None, overwrite: bool) -> None:
        self.report, self.overwrite = Path(report).expanduser() if report else None, overwrite
        if out is None and self.report:
            out = self.report / "predictions.csv"
        if out is None:
            raise SlicewiseError("Give --out for a table, --report for pages, or both.")
        self.slices = self.subjects = Path(out).expanduser()
        if self.slices.name:
            self.subjects = self.slices.with_suffix(f".subjects{self.slices.suffix}")

    def check(self, inputs: Inputs, slices: SliceSet | None = None) -> None:
        """Refuse to replace what must stay. The pages' names are known once there are slices."""
        files = [*inputs, *(slices.files_read() if slices else ())]
        if self.report:
            from slicewise.workflows.predict.pages import INDEX, Pages

            if self.report == self.slices:
                raise SlicewiseError("--report takes a folder, and --out a file: give two names.")
            names = Pages(slices).files if slices else [INDEX]
            check_targets(self.report, names, files, self.overwrite, "--report")
        for table in (self.slices, self.subjects):
            check_file_target(table, TABLE_SUFFIXES, files, self.overwrite)

    def write(self, prediction: Prediction) -> None:
        remove_pooled_table(self.subjects)
        write_table(self.slices, prediction.slices)
        if prediction.is_pooled:
            write_table(self.subjects, prediction.subjects)


def finish(slices: SliceSet, table: pd.DataFrame, subjects: pd.DataFrame) -> Prediction:
    """Drop the columns that say nothing of lone pictures, and add what could not be read."""
    if not (is_pooled := len(subjects) < len(table) or slices.options.volumes):
        table = table.drop(columns=["weight", "deciding"])
        if (slices.table["subject"] == "").all():
            table = table.drop(columns="subject")
    if slices.failures:
        bad = pd.DataFrame(slices.failures, columns=["path", "error"]).assign(slice=0)
        table = pd.concat([table, bad], ignore_index=True)
    named = dict.fromkeys(remark.subject for remark in slices.remarks)
    known = {"", *slices.table["subject"]}
    if unread := [subject for subject in named if subject not in known]:
        nothing = {"inferred": False, "slices": 0, "prediction": "", "unfamiliar_slices": 0}
        rows = pd.DataFrame({"subject": unread, "deciding_slices": "", **nothing})
        subjects = pd.concat([subjects, rows], ignore_index=True)
    return Prediction(table, subjects, is_pooled)
