"""A set of slices: a table that describes them, and their pixels on demand."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple, Self, get_args

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from slicewise_core.data.cache import Cache
from slicewise_core.data.indexing import Listener
from slicewise_core.data.loading import Loader, Slice
from slicewise_core.data.options import STANDARD_SIZE, Channel, Columns, Plane, ReadOptions, View
from slicewise_core.data.readers.geometry import Grid, select_slices
from slicewise_core.data.readers.intensity import to_grey
from slicewise_core.data.scans import ArrayScan, FileScan, Scan, Study, row_key
from slicewise_core.data.sources.listing import Entry, SplitOrigin
from slicewise_core.data.sources.source import list_source
from slicewise_core.data.sources.subjects import compile_pattern
from slicewise_core.data.studies.found import Summary
from slicewise_core.data.studies.listed import BadFile, Remark
from slicewise_core.data.studies.summary import describe
from slicewise_core.data.studies.tables import middle_slice, slice_row, tabulate
from slicewise_core.data.volumes import stream_volumes, volume_spacing
from slicewise_core.errors import SlicewiseError

logger = logging.getLogger(__name__)

__all__ = ["BadFile", "Batch", "SliceSet"]

# With many shapes, unfinished batches may hold this many batches' worth of pixels in all.
_WAITING_BATCHES = 16
_DEFAULT_OPTIONS, _USUAL_COLUMNS, _STANDARD_VIEW = ReadOptions(), Columns(), View()


class Batch(NamedTuple):
    """Row positions (B,), pixels (B, C, H, W), and boolean masks (B, 1, H, W) if there are any."""

    rows: np.ndarray
    pixels: np.ndarray
    masks: np.ndarray | None


@dataclass(eq=False)
class SliceSet:
    """Slices from a source or from arrays. Make one with `open` or `from_arrays`.

    Attributes:
        table: One row per slice of a study; unknown text is "". `path` is as the source names
            it, `file` and `mask` are absolute, and `slice` is the position in a volume. `scan` is
            equal for the rows of one volume or study, and "" for a picture. `hint` is evidence of
            a shared subject, not an ID. `sequences` joins those that the row has with commas.
            `key` identifies the row's content for caches, and `pixel_hash` the uint8 pixels of
            `path` at their own size. `slice_mm`, `row_mm` and `column_mm` are the spacing, or NaN.
            The rest are `label`, `subject`, `study`, `split`, `fold`, `width`, `height`,
            `file_bytes`, `is_volume` and `blank`. With `options.volumes` a study has one row, that
            of its middle slice, which also stands for it in views of slices.
        options: How the files are read.
        split_origin: Where the `split` column came from.
        failures: The files that were skipped.
        cache: The disk cache; `None` for arrays, which leave nothing on disk.
        tables: The manifests and other tables that were read.
        sequences: The name of each channel; empty if no sequence is known.
        covariates: For each row, the source's other columns and the DICOM scanner's tags, as text.
        notes: Sentences on how the source was understood, and on what was left out.
        remarks: The failures, and those notes that are on scans, file by file.
    """

    table: pd.DataFrame = field(repr=False)
    _studies: Sequence[Study] = field(repr=False)
    options: ReadOptions
    split_origin: SplitOrigin = "none"
    failures: list[BadFile] = field(default_factory=list)
    cache: Cache | None = None
    tables: tuple[Path, ...] = ()
    sequences: tuple[str, ...] = ()
    covariates: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)
    notes: tuple[str, ...] = ()
    _files: frozenset[str] = field(default=frozenset(), repr=False)
    remarks: tuple[Remark, ...] = field(default=(), repr=False)
    _channels: dict[str | None, Self] = field(default_factory=dict, init=False, repr=False)
    _loaders: dict[View, Loader] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        if self.covariates.columns.empty:
            self.covariates = pd.DataFrame(index=self.table.index)

    @classmethod
    def open(
        cls,
        source: Path | str,
        *,
        options: ReadOptions = _DEFAULT_OPTIONS,
        columns: Columns = _USUAL_COLUMNS,
        subject_pattern: str | None = None,
        sequences: Sequence[str] | None = None,
        labelled: bool = True,
        on_bad: Literal["raise", "skip"] = "raise",
        listener: Listener | None = None,
    ) -> Self:
        """List a folder, a manifest or one file, and check that every file can be read.

        With `labelled`, every slice has a label, and the blank ends of volumes are left out.
        `sequences` is as in `SourceOptions`.
        `listener` is handed each slice that has to be decoded, from the reading threads.
        """
        _check_options(options)
        pattern = compile_pattern(subject_pattern)
        listing = list_source(source, columns, labelled)
        cache = Cache()
        found = tabulate(listing.entries, options, sequences, pattern, labelled, cache, listener)
        if failures := found.failures:
            files = "1 file" if len(failures) == 1 else f"{len(failures):,} files"
            named = "".join(f"\n  {path}: {reason}" for path, reason in failures)
            if not found.studies:
                raise SlicewiseError(f"Cannot read any file of {source}:{named}")
            if on_bad == "raise":
                raise SlicewiseError(
                    f"Cannot read {files} of {source}:{named}\n"
                    "Repair or remove them, or skip them with --data.skip_bad true."
                )
            logger.warning("Skipping %s:%s", files, named)
        if not found.studies:
            raise SlicewiseError(" ".join([f"{source} has no scan to use.", *found.notes]))
        return cls(
            found.table,
            found.studies,
            options,
            listing.split_origin,
            failures,
            cache,
            listing.tables,
            found.sequences,
            found.covariates,
            (*listing.notes, *found.notes),
            found.files,
            found.remarks,
        )

    @classmethod
    def from_arrays(
        cls, arrays: Sequence[np.ndarray], options: ReadOptions = _DEFAULT_OPTIONS
    ) -> Self:
        """Take (H, W) slices, (H, W, 3 or 4) colour slices or (slices, H, W) volumes.

        Each row's `path` is its array's position, as text.
        """
        _check_options(options)
        rows, studies = [], []
        for number, array in enumerate(arrays):
            scan = ArrayScan(_as_stack(np.asarray(array), options.channel))
            summary, count = Summary.of(scan.decode()), len(scan.values)
            study = Study((scan,), (), summary.grid, summary.stored)
            entry, name = Entry(str(number), file=""), str(number) if count > 1 else ""
            if options.volumes and count == 1:
                raise SlicewiseError("This model takes whole volumes, shaped (slices, H, W).")
            chosen = select_slices(options.slices if count > 1 else "all", count)
            for index in [middle_slice(summary)] if options.volumes else chosen:
                rows.append(slice_row(entry, scan.key, summary, index) | {"scan": name})
                studies.append(study)
        if not rows:
            raise SlicewiseError("There are no slices: give at least one array.")
        return cls(pd.DataFrame(rows), studies, options)

    def __len__(self) -> int:
        return len(self.table)

    def summary(self) -> list[str]:
        """A few short lines on what these slices are, and on what their source's were not."""
        lines = describe(self.table, self._studies, self.sequences, self.options.volumes)
        return [*lines, *self.notes]

    def files_read(self) -> set[Path]:
        """Every scan, mask and table of the source, whether it gave a slice or not."""
        files = {*self._files, *self.table["file"], *self.table["mask"]} - {""}
        return {*map(Path, files), *self.tables}

    def subset(self, rows: ArrayLike) -> Self:
        """The slices at these positions, in this order."""
        positions = self._positions(rows)
        return replace(
            self,
            table=self.table.iloc[positions].reset_index(drop=True),
            covariates=self.covariates.iloc[positions].reset_index(drop=True),
            _studies=[self._studies[row] for row in positions],
        )

    def present(self) -> np.ndarray:
        """(N, C) booleans: which channels each row really has."""
        flags = [[scan is not None for scan in study.channels] for study in self._studies]
        return np.array(flags, bool).reshape(len(self), max(len(self.sequences), 1))

    def channel(self, sequence: str | None = None) -> Self:
        """The same rows with one channel, and with the `key`, `path` and `file` of its scans.

        Args:
            sequence: One of `sequences`; rows that lack it are zeros. `None` gives each row's
                first present sequence.
        """
        if sequence is not None and sequence not in self.sequences:
            raise SlicewiseError(f"The sequences are {list(self.sequences)}, without {sequence}.")
        if len(self.sequences) < 2:
            return self
        if sequence not in self._channels:
            self._channels[sequence] = self._one_channel(sequence)
        return self._channels[sequence]

    @property
    def studies(self) -> Sequence[Study]:
        """What each row is cut from."""
        return self._studies

    def with_studies(self, studies: Sequence[Study]) -> Self:
        """The same rows, cut from other studies on the same grids."""
        keys = {study: study.key for study in set(studies)}
        rows = [row_key(keys[s], i) for s, i in zip(studies, self.table["slice"], strict=True)]
        return replace(self, table=self.table.assign(key=rows), _studies=studies)

    def grid(self, row: int, stored: bool = False) -> Grid:
        """The shape, affine and spacing of a row's study.

        Args:
            row: The row's position.
            stored: Give the axes as the study's file has them, not as (slice, row, column).
        """
        study = self._studies[row]
        return study.stored if stored else study.grid

    def spacing(self, view: View) -> np.ndarray:
        """The (N, 2 or 3) millimetres along each axis of a view; NaN where a file does not say."""
        if view.volumes:
            return np.array([volume_spacing(study, view) for study in self._studies])
        spacing = self.table[["row_mm", "column_mm"]].to_numpy(float)
        sides = self.table[["height", "width"]].to_numpy(float)
        return spacing * (sides / view.size if view.size else 1)

    def batches(
        self, view: View = _STANDARD_VIEW, pixels_per_batch: int = 2**22
    ) -> Iterator[Batch]:
        """Stream every slice once, read ahead in threads.

        A batch's slices share a shape, and all or none have a mask. Batches come in the table's
        order if the view has a size and no masks.
        """
        waiting: dict[tuple[tuple[int, ...], bool], list[Slice]] = {}
        held = 0
        whole = stream_volumes(self._studies, view) if view.volumes else None
        for item in whole or self._loader(view).stream_all():
            kind = (item.pixels.shape, item.mask is None)
            bucket = waiting.setdefault(kind, [])
            bucket.append(item)
            held += item.pixels.size
            if (len(bucket) + 1) * item.pixels.size <= pixels_per_batch:
                if held <= _WAITING_BATCHES * pixels_per_batch:
                    continue
                kind = next(iter(waiting))
            batch = _stack(waiting.pop(kind))
            held -= batch.pixels.size
            yield batch
        yield from map(_stack, waiting.values())

    def pixels(self, rows: ArrayLike, size: int = STANDARD_SIZE) -> np.ndarray:
        """The (N, 1, size, size) uint8 pixels of the first sequence that these rows have."""
        positions = np.array(self._positions(rows), int)
        pixels = np.empty((len(positions), 1, size, size), np.uint8)
        order = positions.argsort()  # A volume's rows come together, so it is decoded once.
        slices = self.channel()._loader(View(size)).stream(positions[order].tolist())
        for index, item in zip(order, slices, strict=True):
            pixels[index] = item.pixels
        return pixels

    def _one_channel(self, sequence: str | None) -> Self:
        narrowed: dict[Study, tuple[Study, str, str, tuple[str, str] | None]] = {}
        for study in set(self._studies):
            first = next(number for number, scan in enumerate(study.channels) if scan)
            number = first if sequence is None else self.sequences.index(sequence)
            scan = study.channels[number]
            one = replace(study, channels=(scan,), masked=_own_mask(study, scan), files=(None,))
            name = self.sequences[number] if scan else ""
            narrowed[study] = one, one.key, name, study.files[number]
        rows = [narrowed[study] for study in self._studies]
        table = self.table
        cells = zip(rows, table["path"], table["file"], strict=True)
        places = [place or own for (*_, place), *own in cells]
        table = table.assign(
            key=[row_key(row[1], index) for row, index in zip(rows, table["slice"], strict=True)],
            sequences=[row[2] for row in rows],
            path=[path for path, _ in places],
            file=[file for _, file in places],
        )
        names = () if sequence is None else (sequence,)
        return replace(self, table=table, _studies=[row[0] for row in rows], sequences=names)

    def _positions(self, rows: ArrayLike) -> list[int]:
        chosen = np.atleast_1d(np.asarray(rows))
        return np.arange(len(self))[chosen].tolist() if chosen.size else []

    def _loader(self, view: View) -> Loader:
        if view not in self._loaders:
            indices = self.table["slice"].tolist()
            self._loaders[view] = Loader(self._studies, indices, self.cache, view)
        return self._loaders[view]


def _check_options(options: ReadOptions) -> None:
    select_slices(options.slices, 1)
    if options.volumes and options.slices != "all":
        raise SlicewiseError("Volumes are measured whole, so leave --data.read.slices at all.")
    for name, choices in (("plane", get_args(Plane)), ("channel", get_args(Channel))):
        if (value := getattr(options, name)) not in choices:
            raise SlicewiseError(f"The {name} must be one of {', '.join(choices)}, not {value!r}.")


def _own_mask(study: Study, scan: Scan | None) -> tuple[Scan, ...]:
    """A scan that has the study's mask itself needs no other scan decoded for it."""
    masks = {each.masks if isinstance(each, FileScan) else each for each in study.masked}
    return (scan,) if isinstance(scan, FileScan) and masks == {scan.masks} else study.masked


def _as_stack(array: np.ndarray, channel: Channel) -> np.ndarray:
    """A (slices, H, W) copy, so that the caller may go on to change the array."""
    if array.ndim not in (2, 3) or not array.size or array.dtype.kind not in "buif":
        raise SlicewiseError(
            "Give a list of numeric arrays shaped (H, W), (H, W, 3) or (slices, H, W); "
            f"one is {array.dtype} and shaped {array.shape}."
        )
    if array.ndim == 3 and array.shape[2] in (1, 3, 4):
        array = array[..., 0] if array.shape[2] == 1 else to_grey(array, channel)
    return np.array(array, ndmin=3, order="C")


def _stack(slices: list[Slice]) -> Batch:
    masks = [item.mask for item in slices if item.mask is not None]
    return Batch(
        np.array([item.row for item in slices]),
        np.stack([item.pixels for item in slices]),
        np.stack(masks)[:, None] if masks else None,
    )
