"""Finding the files that a manifest names loosely: no folder, no suffix, or another case."""

import os
import stat
import unicodedata
from collections import defaultdict
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from slicewise_core.data.readers.formats import without_suffix
from slicewise_core.data.sources.folders import looks_like_mask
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
        matches = self._endings.get(ending, [])
        if len(matches) > 1:
            matches = self._endings.get(f"{_comparable(label)}/{ending}", matches)
        # A missing image must not be replaced by its mask, nor the other way round.
        if len(matches) > 1 or not (is_mask or looks_like_mask(name)):
            matches = [path for path in matches if looks_like_mask(path) == is_mask]
        if len(matches) > 1:
            raise SlicewiseError(f"{name} could be {some_of(matches, 3)}; write its whole path")
        return str(self.root / matches[0]) if matches else exact, False

    @cached_property
    def _endings(self) -> dict[str, list[str]]:
        """The scans under the root, by every ending of their paths, with and without suffix."""
        endings = defaultdict(list)
        for path in scans_under(self.root):
            parts = _comparable(path).split("/")
            for start in range(len(parts)):
                ending = "/".join(parts[start:])
                for key in {ending, without_suffix(ending)}:
                    endings[key].append(path)
        return endings


def _comparable(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
