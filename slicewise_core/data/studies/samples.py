"""Choosing the sequences, and laying each study's scans on one grid."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from slicewise_core.data.options import ANY_SEQUENCE
from slicewise_core.data.readers.dicom.series import group_by
from slicewise_core.data.readers.placing import voxel_map
from slicewise_core.data.scans import ResampledScan, Scan, Study
from slicewise_core.data.sources.listing import some_of
from slicewise_core.data.sources.sequences import in_usual_order
from slicewise_core.data.studies.listed import Listed, Remarks, canonical, sequence_in_tags
from slicewise_core.data.studies.visits import find_visits, has_several, visit_of
from slicewise_core.errors import SlicewiseError

_HOW_TO_NAME = (
    "put the name in the file's name or in a manifest's sequence column, or name a file's "
    "channels with --data.read.channels"
)


class Sample(NamedTuple):
    """A study, and what its rows are made from.

    Attributes:
        reference: The scan whose grid it has, and whose entries give its rows.
        members: Its scans, in the order of the channels.
        sequences: Their sequences.
        name: Its text in the `scan` column.
        mask: The path of its mask, if that is not the reference's.
    """

    study: Study
    reference: Listed
    members: Sequence[Listed]
    sequences: str
    name: str
    mask: str = ""


def assemble(
    scans: list[Listed], wanted: Sequence[str] | None, labelled: bool, remarks: Remarks
) -> tuple[list[Sample], tuple[str, ...]]:
    """Make samples of scans, and name their channels.

    Args:
        scans: The readable scans.
        wanted: `SourceOptions.sequences`.
        labelled: Whether this is for training, which can go without a study that has none of
            the wanted sequences. A prediction cannot.
        remarks: Told of what is left out.
    """
    visits = find_visits(scans)
    present = {scan.sequence for scan in scans}
    names = tuple(dict.fromkeys(n if n in present else canonical(n) for n in wanted or ()))
    if wanted is None:
        names = _usual_sequences(visits)
    elif not wanted:
        _refuse_several(visits)
    if not names or names == (ANY_SEQUENCE,):
        if len(known := present - {""}) > 1:
            for name in in_usual_order(known):
                remarks.note("Sequences that share the one channel; see --data.sequences", name)
        return list(map(_alone, scans)), ()

    if absent := [name for name in names if name not in present and present != {""}]:
        if labelled:
            raise SlicewiseError(
                f"No scan is {some_of(absent)}. Set --data.sequences to some of "
                f"{some_of(in_usual_order(present - {''}), 20)}."
            )
        for name in absent:
            remarks.note("Sequences that no scan has", name)
    served = {visit_of(scan) for scan in scans if scan.sequence in names}
    takes_unnamed = len(names) == 1 and wanted is not None and (not labelled or present == {""})
    samples: list[Sample] = []
    for visit in visits:
        first = visit[0]
        is_served = visit_of(first) in served
        if not first.sequence and takes_unnamed and not is_served:
            if present != {""}:
                remarks.note(f"Taken as {names[0]}, as their sequence is unknown", first.name)
            samples.append(_alone(first, names[0]))
            continue
        for scan in (scan for scan in visit if scan.sequence not in names):
            if is_served or wanted is None or (labelled and present != {""}):
                kind = f"{scan.sequence} scans" if scan.sequence else "scans of unknown sequence"
                remarks.note(f"Left out, as {kind}; see --data.sequences", scan.name)
            else:
                what = f"it is {scan.sequence}" if scan.sequence else "its sequence is unknown"
                how = "" if scan.sequence else f"; {_HOW_TO_NAME}"
                remarks.fail(scan.entry.path, f"{what}, and {' or '.join(names)} is needed{how}")
        samples += _samples_of(visit, names, labelled, remarks)
    return samples, names


def _usual_sequences(visits: list[list[Listed]]) -> tuple[str, ...]:
    """Those that most studies have. With no studies of several, every scan shares one channel."""
    if not any(map(has_several, visits)):
        names = {visit[0].sequence for visit in visits}
        is_sure = all(visit[0].is_volume or visit[0].subject for visit in visits)
        return tuple(names) if len(names) == 1 and is_sure and "" not in names else ()
    named = {visit_of(visit[0]) for visit in visits if visit[0].sequence}
    studies = {
        visit_of(visit[0]): set[str]()
        for visit in visits
        if visit[0].sequence or visit_of(visit[0]) not in named
    }
    for scan in (scan for visit in visits for scan in visit if scan.sequence):
        studies[visit_of(scan)].add(scan.sequence)
    if 2 * len(named) <= len(studies):
        return ()
    counts = Counter(name for names in studies.values() for name in names)
    least = min(len(studies) // 2 + 1, max(counts.values()))
    return tuple(in_usual_order(name for name, count in counts.items() if count >= least))


def _refuse_several(visits: list[list[Listed]]) -> None:
    for visit in filter(has_several, visits):
        # DICOM series that state neither their visit nor their sequence are not known to be one.
        if all(
            scan.found.file.format == "dicom"
            and not (scan.study or sequence_in_tags(scan.found.header))
            for scan in visit
        ):
            continue
        names = in_usual_order({scan.sequence for scan in visit})
        raise SlicewiseError(
            f"The study of {visit[0].name} has the sequences {some_of(names, 20)}, and the model "
            "does not know which it was trained on. Pick one, as in "
            f'--data.sequences "[{names[0]}]", or treat them all alike with "[{ANY_SEQUENCE}]".'
        )


def _alone(scan: Listed, sequence: str = "") -> Sample:
    own, summary = scan.found.scan, scan.found.summary
    study = Study((own,), (own,) if any(own.masks) else (), summary.grid, summary.stored)
    return Sample(study, scan, (scan,), sequence, scan.name if scan.is_volume else "")


def _samples_of(
    visit: list[Listed], names: tuple[str, ...], labelled: bool, remarks: Remarks
) -> Iterator[Sample]:
    """One sample, or one for each echo, b-value or repeat, with the other sequences beside it."""
    chosen = [same for name in names if (same := [s for s in visit if s.sequence == name])]
    labels = [{use.entry.label for use in scan.uses} for same in chosen for scan in same]
    if labelled and labels and not set.intersection(*labels):
        for scan in visit:
            reason = "the scans of its study have different labels; give each visit a study"
            remarks.fail(scan.entry.path, reason)
        return
    if chosen[1:]:
        chosen = [_in_the_best_plane(same, remarks) for same in chosen]
    count = max(map(len, chosen), default=0)
    if count > 1 and len(chosen) > 1:
        remarks.note("Studies with a sample for each volume of a repeated sequence", visit[0].name)
    for number in range(count):
        members = [same[number if number < len(same) else 0] for same in chosen]
        repeated = [same[number] for same in chosen if len(same) == count]
        yield _on_one_grid(members, repeated, visit, names, remarks)


def _in_the_best_plane(same: list[Listed], remarks: Remarks) -> list[Listed]:
    """Thick slices in another plane would be a smear beside the study's other sequences."""
    kept = list(filter(_is_in_plane, same)) or same
    for scan in (scan for scan in same if scan not in kept):
        remarks.note("Left out, as repeats of a sequence in another plane", scan.name)
    return kept


def _is_in_plane(scan: Listed) -> bool:
    return scan.found.summary.grid.plane_across(0) == scan.found.scan.plane


def _on_one_grid(
    members: list[Listed],
    repeated: list[Listed],
    visit: list[Listed],
    names: tuple[str, ...],
    remarks: Remarks,
) -> Sample:
    reference = _reference(members, repeated)
    onto = reference.found.summary

    def laid(scan: Listed) -> Scan | None:
        own, summary = scan.found.scan, scan.found.summary
        if scan is reference:
            return own
        try:
            matrix = voxel_map(summary.stored, summary.grid, onto.stored, onto.grid)
        except SlicewiseError as error:
            how = (
                f'pick other sequences, or read each alone with --data.sequences "[{ANY_SEQUENCE}]"'
            )
            remarks.fail(scan.entry.path, f"it cannot be laid on {reference.name}: {error}; {how}")
            return None
        return own if matrix is None else ResampledScan(own, matrix, onto.grid.shape)

    placed = {scan: each for scan in members if (each := laid(scan))}
    for scan in (scan for scan, each in placed.items() if isinstance(each, ResampledScan)):
        remarks.note("Resampled onto their study's grid", scan.name)
    by_name = {scan.sequence: scan for scan in placed}
    channels = tuple(placed[by_name[name]] if name in by_name else None for name in names)
    files = tuple(
        None if (scan := by_name.get(name, reference)) is reference else _where(scan)
        for name in names
    )
    # Each mask counts once, as it lies on the best scan that has it.
    masked = [scan for scan in (reference, *placed) if any(scan.found.scan.masks)]
    masked = masked or [s for s in visit if s.sequence not in names and any(s.found.scan.masks)]
    carriers = [same[0] for same in group_by(masked, lambda scan: scan.found.scan.masks)]
    masks = {scan: each for scan in carriers if (each := placed.get(scan) or laid(scan))}
    study = Study(channels, tuple(masks.values()), onto.grid, onto.stored, files)
    name = repeated[0].name if reference.is_volume else ""
    paths = (use.entry.mask for scan in masks if scan is not reference for use in scan.uses)
    mask = next(filter(None, paths), "")
    return Sample(study, reference, list(placed), ",".join(by_name), name, mask=mask)


def _reference(members: list[Listed], repeated: list[Listed]) -> Listed:
    """A scan on the grid that most share; then one in the wanted plane; then the first."""

    def place(scan: Listed) -> tuple[object, ...]:
        grid = scan.found.summary.grid
        return grid.shape, None if grid.affine is None else tuple(grid.affine.round(1).ravel())

    def merit(scan: Listed) -> tuple[int, bool, bool]:
        return sharing[place(scan)], _is_in_plane(scan), scan in repeated

    sharing = Counter(map(place, members))
    return max(members, key=merit)


def _where(scan: Listed) -> tuple[str, str]:
    return scan.uses[0].where(whole=bool(scan.found.frames))
