"""What a BIDS tree holds besides its structural scans."""

import re

from slicewise_core.data.sources.listing import left_out

_BIDS_FILE = re.compile(r"(?:^|/)(sub-[a-zA-Z0-9]+)/(?:[^/]+/)*\1_[^/]+$")
_NOT_RAW = re.compile(r"(?:^|/)(?:derivatives|sourcedata)/")
_NOT_STRUCTURAL = re.compile(r"/(?:func|fmap|pet|meg|eeg|ieeg|micr|figures)/[^/]+$")
_NOT_DATA = re.compile(r"(?:^|/)(?:derivatives|sourcedata|stimuli|code|docs?)/")


def without_by_products(paths: list[str], notes: list[str]) -> list[str]:
    """Of a BIDS tree, keep the raw structural scans. Any other tree stays whole."""
    if not any(_BIDS_FILE.search(path) for path in paths if "sub-" in path):
        return paths
    has_raw = any(_BIDS_FILE.search(path) and not _NOT_RAW.search(path) for path in paths)
    kept = [path for path in paths if not (has_raw and _NOT_DATA.search(path))]
    kept = [path for path in kept if not _NOT_STRUCTURAL.search(path)] or kept
    if others := sorted({*paths} - {*kept}):
        notes.append(left_out(others, "of the BIDS tree, as derived or not structural"))
    return kept
