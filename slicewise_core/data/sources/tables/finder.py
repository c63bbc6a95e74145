"""Finding the files that a manifest names loosely: no folder, no suffix, or another case."""

import os
import stat
import unicodedata
from collections import defaultdict
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from slicewise_core.data.readers.formats import without_suffix
from slicewise_core.data.sources.layouts.masks import looks_like_mask
from slicewise_core.data.sources.listing import scans_under, some_of
from slicewise_core.errors import SlicewiseError


class Finder:
    """Resolves names against a manifest's folder, which is searched only if a name needs it."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._real_root = root.resolve()

    def find(self, name: str, label: str, is_mask: bool) -> tuple[str, bool]:
        """An absolute path, which may not exist, and whether it is a folder."""
        # Behind a link, `..` is the parent of the folder that the manifest really lies in.
        exact = os.path.normpath((self._real_root if ".." in name else self.root) / name)
        with suppress(OSError, ValueError):
            return exact, stat.S_ISDIR(Path(exact).stat().st_mode)
        ending = _comparable(name).removeprefix("./")
        # A spreadsheet turns 00007 into 7.
        alike = set() if is_mask else self._without_zeros(ending)
        matches = [] if any("/" not in path for path in alike) else self._endings.get(ending, [])
        if len(matches) > 1:
            matches = self._endings.get(f"{_comparable(label)}/{ending}", matches)
        # A missing image must not be replaced by its mask, nor the other way round.
        if len(matches) > 1 or not (is_mask or looks_like_mask(name)):
            matches = [path for path in matches if looks_like_mask(path) == is_mask]
        if len(matches) > 1:
            raise SlicewiseError(f"{name} could be {some_of(matches, 3)}; write its whole path")
        if matches:
            return str(self.root / matches[0]), False
        alike = {path for path in alike if "/" not in path} or alike
        if len(alike) == 1:
            place = self.root / next(iter(alike))
            return str(place), place.is_dir()
        return exact, False

    @cached_property
    def _scans(self) -> list[str]:
        return list(scans_under(self.root))

    def _without_zeros(self, name: str) -> set[str]:
        """The folders and scans whose names are this number with zeros in front."""
        return self._padded.get(name.lstrip("0"), set()) if name.isdigit() else set()

    @cached_property
    def _padded(self) -> dict[str, set[str]]:
        places = defaultdict(set)
        for path in self._scans:
            for depth, name in enumerate(without_suffix(path).split("/")):
                if name.isdigit() and name[0] == "0" and name[1:] and not looks_like_mask(path):
                    places[name.lstrip("0")].add("/".join(path.split("/")[: depth + 1]))
        return places

    @cached_property
    def _endings(self) -> dict[str, list[str]]:
        """The scans under the root, by every ending of their paths, with and without suffix."""
        endings = defaultdict(list)
        for path in self._scans:
            parts = _comparable(path).split("/")
            for start in range(len(parts)):
                ending = "/".join(parts[start:])
                for key in {ending, without_suffix(ending)}:
                    endings[key].append(path)
        return endings


def _comparable(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
