"""The settings that open a source, as a config's `data` section has them."""

from dataclasses import dataclass, fields
from typing import Any, Self

from slicewise_core.data.indexing import Listener
from slicewise_core.data.options import Columns, ReadOptions
from slicewise_core.data.slices import SliceSet
from slicewise_core.errors import SlicewiseError
from slicewise_core.specs import construct


@dataclass(frozen=True)
class SourceOptions:
    """Where the scans are, and how to read them.

    Attributes:
        source: A folder, a manifest (CSV or xlsx) or one file.
        columns: The manifest's own column names.
        read: How files become grey slices.
        subject_pattern: A regular expression that finds the subject in a path.
        skip_bad: Leave unreadable files out instead of stopping.
        sequences: The sequences that become channels, in order. `None` takes those that most
            studies have, and `["any"]` takes each scan alone. `[]` stands for a model that names
            none, and refuses a study of several.
    """

    source: str | None = None
    columns: Columns = Columns()
    read: ReadOptions = ReadOptions()
    subject_pattern: str | None = None
    skip_bad: bool = False
    sequences: list[str] | None = None

    @classmethod
    def from_section(cls, data: dict[str, Any]) -> Self:
        """Take what concerns reading, and leave the settings of the split."""
        return construct(cls, {key.name: data[key.name] for key in fields(cls) if key.name in data})

    def open(self, labelled: bool, listener: Listener | None = None) -> SliceSet:
        if not self.source:
            raise SlicewiseError("Name the scans: --data.source FOLDER_OR_MANIFEST.")
        return SliceSet.open(
            self.source,
            options=self.read,
            columns=self.columns,
            subject_pattern=self.subject_pattern,
            sequences=self.sequences,
            labelled=labelled,
            on_bad="skip" if self.skip_bad else "raise",
            listener=listener,
        )


def sequences_to_read(own: list[str], given: list[str] | None) -> list[str]:
    """Return the sequences to take from new scans: a model's own, unless others are given."""
    if given is None:
        return own
    if max(len(given), 1) != max(len(own), 1):
        raise SlicewiseError(f"The model takes {own or 'one sequence'}, and was given {given}.")
    # Its own names are matched by name, whatever their order.
    return own if set(given) == set(own) else given
