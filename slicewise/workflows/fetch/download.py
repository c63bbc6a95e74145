"""Downloading public data sets."""

import logging
import tempfile
import zipfile
import zlib
from pathlib import Path
from typing import NamedTuple

from slicewise.workflows.fetch import cheng
from slicewise_core.errors import SlicewiseError

logger = logging.getLogger(__name__)

KAGGLE = "https://www.kaggle.com"
FIGSHARE = "https://ndownloader.figshare.com"

_MAX_UNPACKED_BYTES = 20 * 2**30
_NO_LICENCE = "Not known to us; read the data set's page"


class PublicSet(NamedTuple):
    """A data set that anyone may download.

    Attributes:
        handle: Its `owner/name` on Kaggle, or its DOI.
        folders: The only folders to unpack, where others would be taken for classes.
        source: What to give as the source, relative to the unpacked folder.
    """

    handle: str
    content: str
    credit: str
    licence: str
    folders: tuple[str, ...] = ()
    source: str = ""

    @property
    def page(self) -> str:
        is_doi = self.handle.startswith("10.")
        return f"https://doi.org/{self.handle}" if is_doi else f"{KAGGLE}/datasets/{self.handle}"


_CHENG = PublicSet(
    "10.6084/m9.figshare.1512427",
    "Glioma, meningioma or pituitary tumour, with patient IDs, masks and folds",
    "Jun Cheng",
    "CC BY 4.0",
    source="manifest.csv",
)
PUBLIC_SETS = {
    "tumor-patients": _CHENG,
    "tumor-type": PublicSet(
        "sartajbhuvaji/brain-tumor-classification-mri",
        "Glioma, meningioma, pituitary or no tumour, in training and testing folders",
        "Bhuvaji, Kadam, Bhumkar, Dedge and Kanchan",
        "Quoted both as MIT and as CC BY-NC-SA 4.0",
    ),
    "tumor-binary": PublicSet(
        "jakeshbohaju/brain-tumor",
        "Tumour or none, labelled in a table",
        "Jakesh Bohaju",
        "Quoted as CC BY-NC-SA 4.0",
        source="Brain Tumor.csv",
    ),
    "br35h": PublicSet(
        "ahmedhamada0/brain-tumor-detection",
        "Tumour or none, in class folders",
        "Ahmed Hamada",
        _NO_LICENCE,
        folders=("yes/", "no/"),
    ),
    "stroke": PublicSet(
        "turkertuncer/multimodal-stroke-image-dataset",
        "Stroke or control, with CT among the MRI: choose the folders before training",
        "Kaggle user turkertuncer",
        _NO_LICENCE,
    ),
    "glioma-masks": PublicSet(
        "mateuszbuda/lgg-mri-segmentation",
        "Lower-grade gliomas with masks, a folder per patient: write a manifest to train on them",
        "Buda, Saha and Mazurowski, from The Cancer Imaging Archive",
        _NO_LICENCE,
        folders=("kaggle_3m/",),
    ),
}


class Fetched(NamedTuple):
    """Where a set now lies, what to give as `--data.source`, and whose work it is."""

    folder: Path
    source: Path
    credit: str
    licence: str
    page: str


def fetch(name: str, out: Path | str) -> Fetched:
    """Download one of `PUBLIC_SETS` and unpack it as `out`, which appears only once complete."""
    if name not in PUBLIC_SETS:
        raise SlicewiseError(f"No data set is named {name!r}. Choose {', '.join(PUBLIC_SETS)}.")
    public, folder = PUBLIC_SETS[name], Path(out).expanduser().resolve()
    try:
        if folder.exists() and (folder.is_file() or any(folder.iterdir())):
            raise SlicewiseError(f"{out} already exists. Give a new or empty folder as --out.")
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder.parent) as scratch:
            unpacked = Path(scratch, "unpacked")
            (_from_figshare if public is _CHENG else _from_kaggle)(public, Path(scratch), unpacked)
            if folder.exists():  # It may be the working directory, so it stays.
                for child in unpacked.iterdir():
                    child.rename(folder / child.name)
            else:
                unpacked.rename(folder)
    except OSError as error:
        raise SlicewiseError(f"Cannot write {out}: {error.strerror or error}") from error
    return Fetched(folder, folder / public.source, public.credit, public.licence, public.page)


def _from_kaggle(public: PublicSet, scratch: Path, target: Path) -> None:
    url = f"{KAGGLE}/api/v1/datasets/download/{public.handle}"
    _unpack(_download(url, public, scratch), public, target)


def _from_figshare(public: PublicSet, scratch: Path, target: Path) -> None:
    for place, number in enumerate(cheng.ARCHIVES, 1):
        logger.info("Downloading part %d of %d", place, len(cheng.ARCHIVES))
        _unpack(_download(f"{FIGSHARE}/files/{number}", public, scratch), public, scratch / "mat")
    folds = _download(f"{FIGSHARE}/files/{cheng.FOLDS}", public, scratch)
    try:
        cheng.convert(scratch / "mat", folds, target)
    except (KeyError, ValueError, OSError) as error:
        raise _refusal(public, f"its files could not be converted ({error})") from error


def _download(url: str, public: PublicSet, scratch: Path) -> Path:
    import pooch
    import requests

    file = scratch / "download"
    # Kaggle serves the latest version, so no checksum is fixed. A zip archive has its own CRCs.
    try:
        pooch.HTTPDownloader(chunk_size=2**20, timeout=60)(url, str(file), None)
    except requests.RequestException as error:
        answer = error.response
        cause = "the connection failed" if answer is None else f"HTTP {answer.status_code}"
        raise _refusal(public, cause) from error
    return file


def _unpack(file: Path, public: PublicSet, target: Path) -> None:
    try:
        with zipfile.ZipFile(file) as archive:
            members = [m for m in archive.infolist() if m.filename.startswith(public.folders or "")]
            if not members:
                raise _refusal(public, "the archive's layout has changed")
            if sum(member.file_size for member in members) > _MAX_UNPACKED_BYTES:
                raise _refusal(public, f"it is past the limit of {_MAX_UNPACKED_BYTES >> 30} GiB")
            archive.extractall(target, members)
    except (zipfile.BadZipFile, zlib.error) as error:
        raise _refusal(public, "the answer was not an intact zip archive") from error


def _refusal(public: PublicSet, cause: str) -> SlicewiseError:
    return SlicewiseError(
        f"Cannot fetch {public.handle}: {cause}. Try again, or download it from {public.page}"
    )
