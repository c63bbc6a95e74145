"""Opening a source for a `StudyExtractor`: whether it suits, which sequence, and which scans."""

import copy
import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from slicewise_core.data.indexing import Listener
from slicewise_core.data.slices import SliceSet
from slicewise_core.data.source_options import SourceOptions
from slicewise_core.data.studies.listed import BadFile, Remark
from slicewise_core.errors import SlicewiseError
from slicewise_core.features.base import Extractor
from slicewise_core.features.studies import StudyExtractor, listing, refusal

logger = logging.getLogger(__name__)

_TRIED = 7


def suits(extractor: Extractor, slices: SliceSet) -> bool:
    """Whether an extractor of volumes should take over a source that was read as slices.

    Where the source has volumes, it logs the answer and its reason.
    """
    table = slices.table
    volumes = table[table["is_volume"]].drop_duplicates("scan")
    if volumes.empty:
        return False
    name = type(extractor).__name__
    if reason := _reason_against(extractor, slices, volumes.index.to_numpy()):
        logger.warning("Taking slices, since %s cannot measure these volumes: %s.", name, reason)
        return False
    logger.info("Taking whole volumes, with %s; --model.volume_extractor null takes slices.", name)
    return True


def _reason_against(extractor: Extractor, slices: SliceSet, volumes: np.ndarray) -> str:
    table = slices.table
    if len(volumes) < (~table["is_volume"]).sum():
        return "most scans are single slices"
    if slices.options.slices != "all":
        return "--data.read.slices picks some of their slices"
    if table[table["is_volume"]].groupby("scan")["label"].nunique().max() > 1:
        return "their slices have labels of their own"
    if not isinstance(extractor, StudyExtractor):
        return ""
    if len(slices.sequences) > 1:
        if extractor.sequence not in slices.sequences:
            return f"none of their sequences is {extractor.sequence}"
        slices = slices.channel(extractor.sequence)
    tried = slices.subset(volumes[:: -(-len(volumes) // _TRIED)])
    faults = extractor.faults(tried)
    if len(faults) <= len(tried) / 2:
        return ""
    row, reason = next(iter(faults.items()))
    return (
        f"{len(faults)} of {len(tried)} tried fail, such as {tried.table['path'][row]} ({reason})"
    )


def open_for(
    extractors: Sequence[Extractor],
    options: SourceOptions,
    labelled: bool,
    listener: Listener | None = None,
) -> SliceSet:
    """Open a source. Scans that an extractor cannot measure are treated as unreadable ones are."""
    slices = options.open(labelled, listener)
    for extractor in extractors:
        if not isinstance(extractor, StudyExtractor):
            continue
        if len(slices.sequences) > 1:
            if options.sequences or extractor.sequence not in slices.sequences:
                raise SlicewiseError(
                    f"{type(extractor).__name__} takes one sequence, {extractor.sequence}, and not "
                    f"{list(slices.sequences)}. Name it with --data.sequences."
                )
            slices = replace(options, sequences=[extractor.sequence]).open(labelled)
        slices = _without(slices, extractor.faults(slices), options.skip_bad)
        if options.skip_bad and labelled and extractor.as_it_stands() is not extractor:
            # Scans that fail only after it has learned must go before the split. What this copy
            # learns serves only to find them.
            trial = copy.deepcopy(extractor)
            trial.learn(slices)
            slices = _without(slices, trial.faults(slices), skip=True)
    return slices


def _without(slices: SliceSet, faults: dict[int, str], skip: bool) -> SliceSet:
    if not faults:
        return slices
    if len(faults) == len(slices):
        raise SlicewiseError(f"Cannot measure {listing(slices, faults)}")
    if not skip:
        raise refusal(slices, faults)
    logger.warning("Skipping %s", listing(slices, faults))
    paths, subjects = slices.table["path"], slices.table["subject"]
    failures = [BadFile(paths[row], reason) for row, reason in faults.items()]
    remarks = [Remark(paths[row], subjects[row], reason, True) for row, reason in faults.items()]
    kept = slices.subset([row for row in range(len(slices)) if row not in faults])
    return replace(
        kept, failures=[*slices.failures, *failures], remarks=(*slices.remarks, *remarks)
    )
