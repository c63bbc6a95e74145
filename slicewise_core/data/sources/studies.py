"""Which entries are the sequences of one study."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from slicewise_core.data.sources.listing import Entry, left_out
from slicewise_core.data.sources.names import (
    DOUBTFUL_SEQUENCES,
    kind_of,
    parts_of,
    sequence_of_file,
    visit_in,
    without_sequence,
)
from slicewise_core.data.sources.sequences import in_usual_order, sequence_named, sequence_word


def form_studies(entries: list[Entry], is_listed: bool, notes: list[str]) -> list[Entry]:
    """Fill `sequence` and `study` from names, unless the source states its sequences.

    Args:
        entries: The scans, with their subjects or hints.
        is_listed: Whether the user listed each one, so that none may be left out.
        notes: Takes a sentence on what is left out.

    Returns:
        The entries to use, with the sequences of a study together and in the usual order.
    """
    is_stated = any(entry.sequence or entry.channels for entry in entries)
    if not is_stated:
        _name_sequences(entries)
    if not any(entry.sequence for entry in entries):
        return entries
    if not is_stated:
        _drop_doubtful_sequences(entries)
        entries = entries if is_listed else _without_unnamed(entries, notes)
    studies = _by_study(entries)
    if all(len({entry.sequence for entry in study}) == 1 for study in studies):
        return entries
    order = in_usual_order({entry.sequence for entry in entries})
    return [e for study in studies for e in sorted(study, key=lambda e: order.index(e.sequence))]


def _name_sequences(entries: list[Entry]) -> None:
    """Take sequences from the names of volumes, and from folders that are not classes."""
    images = []
    for entry in entries:
        kind = kind_of(entry.file)
        if kind == "image" and entry.subject:
            images.append(entry)
        elif kind == "dicom" and (entry.subject or entry.hint):
            # Other folders, such as DWI, may hold several sequences, which tags tell apart.
            folder = sequence_word(entry.path.rpartition("/")[0].rpartition("/")[2])
            entry.sequence = folder if folder in ("t1", "t1ce", "t2", "flair") else ""
        elif kind == "volume":
            entry.sequence = _sequence_in_path(entry)
            entry.study = entry.study or _visit_in_path(entry)
    # Slices of a subject are channels only if every one has its counterparts.
    if images and all(map(_sequence_in_path, images)):
        slices = Counter((entry.subject, _other_words(entry)) for entry in images)
        if min(slices.values()) > 1:
            for entry in images:
                entry.sequence = _sequence_in_path(entry)


def _sequence_in_path(entry: Entry) -> str:
    *folders, name = parts_of(entry.path)
    if entry.subject in folders:
        folders = folders[folders.index(entry.subject) + 1 :] or folders[:-1]
    named = (sequence_named(folder) for folder in reversed(folders) if folder != entry.label)
    return sequence_of_file(name) or next(filter(None, named), "")


def _visit_in_path(entry: Entry) -> str:
    return visit_in([name.removeprefix(entry.subject) for name in parts_of(entry.path)[::-1]])


def _other_words(entry: Entry) -> str:
    return "_".join(without_sequence(parts_of(entry.path)))


def _by_study(entries: Iterable[Entry]) -> list[list[Entry]]:
    studies = defaultdict(list)
    for entry in entries:
        studies[entry.subject or entry.hint or entry.file, entry.study].append(entry)
    return list(studies.values())


def _drop_doubtful_sequences(entries: list[Entry]) -> None:
    """`PD` names a sequence only where some study has another sequence beside it."""
    studies = [{entry.sequence for entry in study} - {""} for study in _by_study(entries)]
    doubtful = {*DOUBTFUL_SEQUENCES}.difference(*(names for names in studies if len(names) > 1))
    for entry in entries:
        if entry.sequence in doubtful:
            entry.sequence = ""


def _without_unnamed(entries: list[Entry], notes: list[str]) -> list[Entry]:
    """Leave out volumes of no known sequence beside a study's sequences: they may be masks."""
    unnamed = {
        entry.path
        for study in _by_study(entries)
        if any(entry.sequence for entry in study)
        for entry in study
        if not entry.sequence and kind_of(entry.file) == "volume"
    }
    if unnamed:
        notes.append(
            left_out(sorted(unnamed), "of no known sequence")
            + " To use such files, list them in a manifest with the column sequence."
        )
    return [entry for entry in entries if entry.path not in unnamed]
