"""Which scans are different sequences of the same thing."""

import re
from collections.abc import Hashable, Sequence

from slicewise_core.data.readers.dicom.series import group_by
from slicewise_core.data.readers.formats import without_suffix
from slicewise_core.data.sources.sequences import sequence_word
from slicewise_core.data.studies.listed import Listed


def find_visits(scans: Sequence[Listed]) -> list[list[Listed]]:
    """Group the scans that form one sample. A scan of unknown sequence stays alone."""
    groups = group_by(scans, lambda scan: _sample_key(scan) if scan.sequence else scan)
    return [part for group in groups for part in _pair_up(group)]


def visit_of(scan: Listed) -> Hashable:
    """Equal for the scans of one person's visit, as far as that is known."""
    if scan.subject:
        return scan.subject, scan.study
    if scan.found.header.study:
        return scan.entry.hint, scan.study, scan.found.header.patient
    # With no ID, only names that differ in nothing but the sequence show that two scans belong
    # together. For pictures that is too little: t1/001.png and t2/001.png may be anyone's.
    if scan.is_volume or scan.entry.hint:
        return scan.entry.hint, scan.study, _stem(scan)
    return (scan.found.family,)


def has_several(scans: Sequence[Listed]) -> bool:
    return len({scan.sequence for scan in scans}) > 1


def _sample_key(scan: Listed) -> Hashable:
    """Scans that are labelled or split slice by slice join only those that are so alike."""
    cells = {
        (use.entry.slice, *(use.found.frames or ()), use.entry.label, use.entry.split)
        for use in scan.uses
    }
    by_slice = scan.entry.slice or len({cell[-2:] for cell in cells}) > 1
    affine = None if scan.is_volume else scan.found.summary.grid.affine
    place = None if affine is None else tuple(affine[:3, 3].round())
    entry = scan.entry
    return visit_of(scan), scan.is_volume, place, frozenset(cells) if by_slice else entry.split


def _pair_up(scans: list[Listed]) -> list[list[Listed]]:
    """Where a sequence is there twice, names or folders may tell which scans go together."""
    if not has_several(scans):
        return group_by(scans, lambda scan: scan.found.family)
    if not _repeats(scans):
        return [scans]
    are_volumes = scans[0].is_volume
    for key in (_stem, lambda scan: _folders(scan)[:-1], lambda scan: _folders(scan)[:-2]):
        parts = group_by(scans, key)
        enough = all if are_volumes and scans[0].subject else any
        if not any(map(_repeats, parts)) and enough(map(has_several, parts)):
            return parts
    if are_volumes and (scans[0].subject or len({_folders(scan)[:-2] for scan in scans}) == 1):
        return [scans]
    return group_by(scans, lambda scan: scan.found.family)


def _repeats(scans: list[Listed]) -> bool:
    """The volumes of one file or series, such as its echoes, count as one."""
    families = {(scan.sequence, scan.found.family) for scan in scans}
    return len(families) > len({scan.sequence for scan in scans})


def _folders(scan: Listed) -> tuple[str, ...]:
    return tuple(scan.entry.path.split("/"))


def _stem(scan: Listed) -> tuple[str, ...]:
    """The words of a scan's path, but for the names of sequences."""
    path = scan.entry.path.rpartition("/")[0] if scan.found.frames else scan.entry.path
    words = re.findall(r"[^\W_]+", without_suffix(path).lower())
    return tuple(word for word in words if word != scan.sequence and not sequence_word(word))
