"""Which scans are different sequences of the same thing.

A source gives repeats of a sequence a study each. It cannot do so for DICOM, whose studies and
sequences are in the tags.
"""

from collections.abc import Hashable, Sequence
from pathlib import Path

from slicewise_core.data.readers.dicom.series import group_by
from slicewise_core.data.studies.listed import Listed


def find_visits(scans: Sequence[Listed]) -> list[list[Listed]]:
    """Group the scans that form one sample. A scan of unknown sequence stays alone."""
    groups = group_by(scans, lambda scan: _sample_key(scan) if scan.sequence else scan)
    return [part for group in groups for part in _tell_apart(group)]


def visit_of(scan: Listed) -> Hashable:
    """Equal for the scans of one person's visit, as far as that is known."""
    header = scan.found.header
    if scan.subject:
        return scan.subject, scan.study
    if header.study:
        return "", header.patient, scan.study
    return "", scan.entry.hint or scan.found.family, scan.study


def has_several(scans: Sequence[Listed]) -> bool:
    return len({scan.sequence for scan in scans}) > 1


def _sample_key(scan: Listed) -> Hashable:
    """Scans that are listed, labelled or split slice by slice join only those that are alike."""
    cells = {
        (use.entry.slice, *(use.found.frames or ()), use.entry.label, use.entry.split)
        for use in scan.uses
    }
    by_slice = scan.entry.slice or len({cell[-2:] for cell in cells}) > 1
    grid, place = scan.found.summary.grid, None
    # Neither a lone slice nor a stack with gaps can be resampled.
    if grid.affine is not None and grid.dicom and not (scan.is_volume and grid.placed):
        place = (*grid.affine[:3, 3].round(), grid.shape[0])
    return visit_of(scan), scan.is_volume, place, frozenset(cells) if by_slice else scan.entry.split


def _tell_apart(scans: list[Listed]) -> list[list[Listed]]:
    """Where a sequence is there twice, an anonymiser may have given several visits one UID."""
    if has_several(scans):
        if not _repeats(scans):
            return [scans]
        for parts in (group_by(scans, _folder), group_by(scans, lambda s: _folder(s).parent)):
            if not any(map(_repeats, parts)) and all(map(has_several, parts)):
                return parts
        if scans[0].is_volume and scans[0].subject:
            return [scans]
    return group_by(scans, lambda scan: scan.found.family)


def _folder(scan: Listed) -> Path:
    return Path(scan.entry.file).parent


def _repeats(scans: list[Listed]) -> bool:
    """The volumes of one file or series, such as its echoes, count as one."""
    families = {(scan.sequence, scan.found.family) for scan in scans}
    return len(families) > len({scan.sequence for scan in scans})
