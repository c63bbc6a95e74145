"""Which entries are the sequences of one study."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from slicewise_core.data.sources.listing import Entry, left_out, some_of
from slicewise_core.data.sources.names import (
    DOUBTFUL_SEQUENCES,
    kind_of,
    parts_of,
    sequence_of_file,
    visit_in,
    without_sequence,
)
from slicewise_core.data.sources.sequences import in_usual_order, sequence_named


def form_studies(
    entries: list[Entry], labelled: bool, is_manifest: bool, notes: list[str]
) -> list[Entry]:
    """Fill `sequence` and `study`, so that no study has a sequence twice.

    Args:
        entries: The scans, with their subjects or hints.
        labelled: Whether they are for training.
        is_manifest: Whether the user listed each one, so that none may be left out.
        notes: Takes sentences on what was understood.

    Returns:
        The entries to use, with the sequences of a study together and in the usual order.
    """
    guessed = not any(entry.sequence or entry.channels for entry in entries)
    if guessed:
        _name_sequences(entries)
    if not any(entry.sequence for entry in entries):
        return entries
    before = [entry.study for entry in entries]
    _separate_repeats([entry for entry in entries if kind_of(entry.file) != "dicom"], guessed)
    if guessed and not _are_channels(entries, labelled, notes):
        for entry, study in zip(entries, before, strict=True):
            entry.sequence, entry.study = "", study
        return entries
    studies = _by_study(entries)
    if guessed and not is_manifest:
        studies = _without_unnamed(studies, notes)
    order = in_usual_order({entry.sequence for entry in entries})
    if all(len({entry.sequence for entry in study}) == 1 for study in studies):
        kept = {id(entry) for study in studies for entry in study}
        return [entry for entry in entries if id(entry) in kept]
    return [e for study in studies for e in sorted(study, key=lambda e: order.index(e.sequence))]


def _name_sequences(entries: list[Entry]) -> None:
    """Take sequences from the names of volumes, and from folders that are not classes."""
    images = []
    for entry in entries:
        kind = kind_of(entry.file)
        if kind == "image" and entry.subject:
            images.append(entry)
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


def _separate_repeats(entries: list[Entry], guessed: bool) -> None:
    """Where one study cannot hold all of a visit's files, split it by the rest of their names."""
    for study in _by_study(entries):
        files = {(entry.sequence, entry.file) for entry in study if entry.sequence}
        repeats = len(files) > len({sequence for sequence, _ in files})
        # With no ID, or with two labels, only names that match are one study.
        is_unsure = not study[0].subject or len({(e.label, e.split) for e in study}) > 1
        if repeats and all(parts_of(entry.path)[-1].startswith("sub-") for entry in study):
            _number_runs(study)
        elif repeats or (guessed and is_unsure):
            words = [_other_words(entry).split("_") for entry in study]
            common = set(words[0]).intersection(*words)
            for entry, own in zip(study, words, strict=True):
                rest = [word for word in own if word not in common]
                unsure = [entry.label] if guessed and is_unsure and entry.subject else []
                entry.study = "_".join(filter(None, [entry.study, *rest, *unsure]))


def _number_runs(study: list[Entry]) -> None:
    """In BIDS, the first run of each sequence is the study, and the second runs are another."""
    runs: dict[str, dict[str, int]] = defaultdict(dict)
    for entry in study:
        run = runs[entry.sequence].setdefault(entry.file, len(runs[entry.sequence]))
        if run:
            entry.study = f"{entry.study}_repeat{run}".lstrip("_")


def _are_channels(entries: list[Entry], labelled: bool, notes: list[str]) -> bool:
    """Whether sequences that only names gave can be trusted to pick the model's inputs."""
    studies = [{entry.sequence for entry in study} - {""} for study in _by_study(entries)]
    joined = {name for names in studies if len(names) > 1 for name in names}
    for entry in entries:
        if entry.sequence in {*DOUBTFUL_SEQUENCES} - joined:
            entry.sequence = ""
    if joined:
        return True
    names = {entry.sequence for entry in entries}
    if labelled and len(names - {""}) > 1:
        notes.append(
            f"The names mention the sequences {some_of(in_usual_order(names - {''}))}, but no "
            "study has two, so all are one input. A manifest's column sequence keeps them apart."
        )
    return not labelled or len(names) == 1


def _without_unnamed(studies: list[list[Entry]], notes: list[str]) -> list[list[Entry]]:
    """Leave out volumes of no known sequence beside a study's sequences: they may be masks."""
    kept, unnamed = [], []
    for study in studies:
        is_named = any(entry.sequence for entry in study)
        odd = [e for e in study if is_named and not e.sequence and kind_of(e.file) == "volume"]
        kept.append([entry for entry in study if entry not in odd])
        unnamed += [entry.path for entry in odd]
    if unnamed:
        notes.append(
            left_out(unnamed, "of no known sequence")
            + " To use such files, list them in a manifest with the column sequence."
        )
    return kept
