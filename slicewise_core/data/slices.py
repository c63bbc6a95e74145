"""A set of slices: a table that describes them, and their pixels on demand."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple, Self, get_args

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from slicewise_core.data.cache import Cache, digest
from slicewise_core.data.indexing import Listener, Summary
from slicewise_core.data.loading import Loader, Scan, Slice
from slicewise_core.data.options import STANDARD_SIZE, Channel, Columns, Plane, ReadOptions, View
from slicewise_core.data.readers.geometry import select_slices
from slicewise_core.data.readers.intensity import to_grey
from slicewise_core.data.scans import READER_VERSION, ArrayScan
from slicewise_core.data.sources.listing import Entry, SplitOrigin
from slicewise_core.data.sources.source import list_source
from slicewise_core.data.sources.subjects import assign_subjects, compile_pattern
from slicewise_core.data.tables import BadFile, slice_row, tabulate
from slicewise_core.errors import SlicewiseError

logger = logging.getLogger(__name__)

__all__ = ["BadFile", "Batch", "SliceSet"]

# With many shapes, unfinished batches may hold this many batches' worth of pixels in all.
_WAITING_BATCHES = 16
_DEFAULT_OPTIONS, _USUAL_COLUMNS, _STANDARD_VIEW = ReadOptions(), Columns(), View()


class Batch(NamedTuple):
    """Row positions (B,), pixels (B, 1, H, W), and boolean masks of that shape if there are any."""

    rows: np.ndarray
    pixels: np.ndarray
    masks: np.ndarray | None


@dataclass(eq=False)
class SliceSet:
    """Slices from a source or from arrays. Make one with `open` or `from_arrays`.

    Attributes:
        table: One row per slice; unknown text is "". `path` is as the source names it, `file`
            and `mask` are absolute, and `slice` is the position in a volume. `key` identifies
            the row's content for caches, and `pixel_hash` its uint8 pixels at their own size.
            The rest are `label`, `subject`, `split`, `fold`, `width`, `height`, `file_bytes`,
            `is_volume` and `blank`.
        options: How the files are read.
        split_origin: Where the `split` column came from.
        failures: The files that were skipped.
        cache: The disk cache; `None` for arrays, which leave nothing on disk.
        tables: The manifests and other tables that were read.
    """

    table: pd.DataFrame = field(repr=False)
    _scans: Sequence[Scan] = field(repr=False)
    options: ReadOptions
    split_origin: SplitOrigin = "none"
    failures: list[BadFile] = field(default_factory=list)
    cache: Cache | None = None
    tables: tuple[Path, ...] = ()
    _loaders: dict[View, Loader] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def open(
        cls,
        source: Path | str,
        *,
        options: ReadOptions = _DEFAULT_OPTIONS,
        columns: Columns = _USUAL_COLUMNS,
        subject_pattern: str | None = None,
        labelled: bool = True,
        on_bad: Literal["raise", "skip"] = "raise",
        listener: Listener | None = None,
    ) -> Self:
        """List a folder, a manifest or one file, and check that every file can be read.

        With `labelled`, every slice has a label, and the blank ends of volumes are left out.
        `listener` is handed each slice that has to be decoded, from the reading threads.
        """
        _check_options(options)
        pattern = compile_pattern(subject_pattern)
        listing = list_source(source, columns, labelled)
        cache = Cache()
        table, scans, failures = tabulate(listing.entries, options, cache, labelled, listener)
        if failures:
            files = "1 file" if len(failures) == 1 else f"{len(failures):,} files"
            named = "".join(f"\n  {path}: {reason}" for path, reason in failures)
            if not scans:
                raise SlicewiseError(f"Cannot read any file of {source}:{named}")
            if on_bad == "raise":
                raise SlicewiseError(
                    f"Cannot read {files} of {source}:{named}\n"
                    "Repair or remove them, or skip them with --data.skip_bad true."
                )
            logger.warning("Skipping %s:%s", files, named)
        table["subject"] = assign_subjects(table, pattern)
        table = table.drop(columns=["patient", "volume"])
        return cls(table, scans, options, listing.split_origin, failures, cache, listing.tables)

    @classmethod
    def from_arrays(
        cls, arrays: Sequence[np.ndarray], options: ReadOptions = _DEFAULT_OPTIONS
    ) -> Self:
        """Take (H, W) slices, (H, W, 3 or 4) colour slices or (slices, H, W) volumes.

        Each row's `path` is its array's position, as text.
        """
        _check_options(options)
        rows, scans = [], []
        for number, array in enumerate(arrays):
            scan = ArrayScan(_as_stack(np.asarray(array), options.channel))
            values, summary = scan.values, Summary.of(scan.decode())
            key = digest(READER_VERSION, f"{values.dtype} {values.shape}", values.tobytes())
            is_volume = len(values) > 1
            entry = Entry(str(number), file="", subject=str(number) if is_volume else "")
            for index in select_slices(options.slices if is_volume else "all", len(values)):
                rows.append(slice_row(entry, key, summary, index) | {"scan": entry.subject})
                scans.append(scan)
        if not rows:
            raise SlicewiseError("There are no slices: give at least one array.")
        return cls(pd.DataFrame(rows), scans, options)

    def __len__(self) -> int:
        return len(self.table)

    def files_read(self) -> set[Path]:
        """Every scan, mask and table behind these slices."""
        return {*map(Path, {*self.table["file"], *self.table["mask"]} - {""}), *self.tables}

    def subset(self, rows: ArrayLike) -> Self:
        """The slices at these positions, in this order."""
        positions = self._positions(rows)
        table = self.table.iloc[positions].reset_index(drop=True)
        return replace(self, table=table, _scans=[self._scans[row] for row in positions])

    def batches(
        self, view: View = _STANDARD_VIEW, pixels_per_batch: int = 2**22
    ) -> Iterator[Batch]:
        """Stream every slice once, read ahead in threads.

        A batch's slices share a shape, and all or none have a mask. Batches come in the table's
        order if the view has a size and no masks.
        """
        waiting: dict[tuple[tuple[int, ...], bool], list[Slice]] = {}
        held = 0
        for item in self._loader(view).stream_all():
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
        """The (N, 1, size, size) uint8 pixels at these positions."""
        positions = self._positions(rows)
        pixels = np.empty((len(positions), 1, size, size), np.uint8)
        for index, item in enumerate(self._loader(View(size)).stream(positions)):
            pixels[index, 0] = item.pixels
        return pixels

    def _positions(self, rows: ArrayLike) -> list[int]:
        chosen = np.atleast_1d(np.asarray(rows))
        return np.arange(len(self))[chosen].tolist() if chosen.size else []

    def _loader(self, view: View) -> Loader:
        if view not in self._loaders:
            self._loaders[view] = Loader(self.table, self._scans, self.cache, view)
        return self._loaders[view]


def _check_options(options: ReadOptions) -> None:
    select_slices(options.slices, 1)
    for name, choices in (("plane", get_args(Plane)), ("channel", get_args(Channel))):
        if (value := getattr(options, name)) not in choices:
            raise SlicewiseError(f"The {name} must be one of {', '.join(choices)}, not {value!r}.")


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
        np.stack([item.pixels for item in slices])[:, None],
        np.stack(masks)[:, None] if masks else None,
    )
