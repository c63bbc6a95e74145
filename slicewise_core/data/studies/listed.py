"""Scans together with what their source says of them."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from slicewise_core.data.readers.dicom.series import Header, Pair, group_by
from slicewise_core.data.readers.formats import CONTAINER_SUFFIXES, suffix_of
from slicewise_core.data.sources.listing import Entry, some_of
from slicewise_core.data.sources.sequences import sequence_named, sequence_word
from slicewise_core.data.sources.subjects import assign_subjects
from slicewise_core.data.studies.found import Found, Result

# Every file of a series asks the same.
_named = lru_cache(1024)(sequence_named)


class BadFile(NamedTuple):
    path: str
    reason: str


class Remark(NamedTuple):
    """What there is to say of one file, whose it is if that is known, and whether it failed."""

    path: str
    subject: str
    text: str
    failed: bool


@dataclass
class Remarks:
    """What became of the files that give no row, and what else the user should know.

    Attributes:
        failures: The files that cannot be used.
        named: The paths that each remark is about.
    """

    failures: list[BadFile] = field(default_factory=list)
    named: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def fail(self, path: str, reason: str) -> None:
        self.failures.append(BadFile(path, reason))

    def note(self, remark: str, path: str) -> None:
        self.named[remark].append(path)

    def lines(self) -> list[str]:
        paths = {remark: list(dict.fromkeys(names)) for remark, names in self.named.items()}
        return [f"{text} ({len(names):,}): {some_of(names, 3)}." for text, names in paths.items()]

    def by_file(self, subjects: Mapping[str, str]) -> tuple[Remark, ...]:
        said = [(path, reason, True) for path, reason in self.failures]
        said += [(path, text, False) for text, paths in self.named.items() for path in paths]
        return tuple(
            Remark(path, subjects.get(path, ""), text, failed)
            for path, text, failed in dict.fromkeys(said)
        )


class Use(NamedTuple):
    """An entry, its position in the listing, its subject, and a scan that its file holds."""

    entry: Entry
    position: int
    subject: str
    found: Found

    def where(self, whole: bool) -> tuple[str, str]:
        """Its `path` and `file`. What crosses the `whole` of a DICOM series is the folder's."""
        path, file = self.entry.path, self.entry.file
        if whole and "/" in path:
            return path.rpartition("/")[0], str(Path(file).parent)
        return path, file


@dataclass(eq=False, slots=True)
class Listed:
    """A scan, with the entries that list it. It has several where it is in several files.

    Attributes:
        name: Its first path, and its number if that file holds several.
        sequence: Its sequence's name, or "".
        study: Its visit's name or DICOM UID, or "".
        hint: Equal for scans with no subject that their files show to be one person's.
    """

    uses: list[Use]
    name: str
    sequence: str
    study: str
    hint: str = ""

    @property
    def entry(self) -> Entry:
        return self.uses[0].entry

    @property
    def found(self) -> Found:
        return self.uses[0].found

    @property
    def subject(self) -> str:
        return self.uses[0].subject

    @property
    def is_volume(self) -> bool:
        return self.found.summary.grid.shape[0] > 1


def canonical(name: str) -> str:
    """The name under which a sequence is matched, however the user spelt it."""
    name = str(name).strip()
    return sequence_word(re.sub(r"[\W_]", "", name)) or name.lower()


def list_scans(
    entries: Sequence[Entry],
    results: Mapping[Pair, Result],
    pattern: re.Pattern[str] | None,
    labelled: bool,
    remarks: Remarks,
) -> list[Listed]:
    """The readable scans of these entries, in their order."""
    readable = _readable(entries, results, remarks)
    subjects = _subjects(readable, pattern) if readable else []
    scans: dict[object, Listed] = {}
    for position, ((entry, founds), subject) in enumerate(zip(readable, subjects, strict=True)):
        for number, found in enumerate(founds, 1):
            sequence = _sequence(entry, found)
            if labelled and sequence and _named(entry.label) == sequence:
                sequence = ""  # The task is to tell sequences apart.
            key: object = found.scan
            if found.frames is None:
                is_volume = found.summary.grid.shape[0] > 1
                key = (key, subject, entry.study, sequence) if is_volume else (position, number)
            if key not in scans:
                is_one = len(founds) == 1 or found.sequence
                name = entry.path if is_one else f"{entry.path} #{number}"
                scans[key] = Listed([], name, sequence, entry.study or found.header.study)
            scans[key].uses.append(Use(entry, position, subject, found))
    _give_hints([scan for scan in scans.values() if not scan.subject])
    return list(scans.values())


def _give_hints(scans: list[Listed]) -> None:
    """Link the volumes of a file, a series or a DICOM study. A UID in two classes is nobody's."""
    families = group_by(scans, lambda scan: scan.found.family)
    studies = group_by((s for s in scans if s.found.header.study), lambda s: s.found.header.study)
    studies = [same for same in studies if len({scan.entry.label for scan in same}) == 1]
    for same in (*families, *studies):
        if same[0].name != same[-1].name:
            for scan in same:
                scan.hint = same[0].name


def _readable(
    entries: Sequence[Entry], results: Mapping[Pair, Result], remarks: Remarks
) -> list[tuple[Entry, list[Found]]]:
    readable, others = [], []
    for entry in entries:
        if entry.problem:
            remarks.fail(entry.path, entry.problem)
            continue
        result = results[entry.file, entry.mask]
        if isinstance(result, list):
            readable.append((entry, result))
        elif isinstance(result, str):
            others.append((entry, result))
        elif suffix_of(entry.file) in CONTAINER_SUFFIXES and Path(entry.file).is_file():
            others.append((entry, "files of a format that is not read"))
        else:
            of_mask = f"its mask {result.file}: " if result.file != entry.file else ""
            remarks.fail(entry.path, of_mask + result.reason)
    labels = {entry.label for entry, _ in readable}
    for entry, kind in others:
        # A class of nothing but unread files must not vanish.
        if not labels or (entry.label not in labels | {""} and kind.startswith("files")):
            remarks.fail(entry.path, f"it counts among {kind}, which are left out")
        else:
            remarks.note(f"Left out, as {kind}", entry.path)
    return readable


def _subjects(
    readable: list[tuple[Entry, list[Found]]], pattern: re.Pattern[str] | None
) -> list[str]:
    first_path: dict[str, str] = {}
    rows = []
    for entry, (found, *others) in readable:
        is_volume = found.summary.grid.shape[0] > 1 or others
        scan = first_path.setdefault(found.family, entry.path) if is_volume else ""
        patient, study = found.header.patient, entry.study or found.header.study
        rows.append((entry.path, entry.label, entry.subject, entry.hint, patient, study, scan))
    columns = ["path", "label", "subject", "hint", "patient", "study", "scan"]
    table = pd.DataFrame(rows, columns=columns)
    return assign_subjects(table.assign(volume=table["scan"]), pattern).tolist()


def _sequence(entry: Entry, found: Found) -> str:
    """The one that the user gave; else, for DICOM, the one in its tags or its folder's name."""
    if found.sequence:
        return canonical(found.sequence)
    if entry.sequence or found.file.format != "dicom":
        return entry.sequence
    in_folder = _named(entry.path.rpartition("/")[0].rpartition("/")[2])
    # A folder named PD more often holds Parkinson's disease.
    return sequence_in_tags(found.header) or ("" if in_folder in ("pd", "fa") else in_folder)


def sequence_in_tags(header: Header) -> str:
    agent = " contrast" if header.contrast_agent else ""
    return next(filter(None, (_named(text + agent) for text in header.descriptions)), "")
