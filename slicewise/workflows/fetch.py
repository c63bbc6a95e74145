"""Downloading public data sets."""

import tempfile
import zipfile
import zlib
from pathlib import Path
from typing import NamedTuple

from slicewise_core.errors import SlicewiseError

KAGGLE = "https://www.kaggle.com"

_MAX_UNPACKED_BYTES = 20 * 2**30
_NO_LICENCE = "Not known to us; read the data set's page"


class PublicSet(NamedTuple):
    """A data set on Kaggle.

    Attributes:
        handle: Its `owner/name`.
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
        return f"{KAGGLE}/datasets/{self.handle}"


PUBLIC_SETS = {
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
    "dementia": PublicSet(
        "tourist55/alzheimers-dataset-4-class-of-images",
        "Four stages of dementia, with many slices of each unnamed subject",
        "Kaggle user tourist55",
        "Quoted as ODbL",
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
            _unpack(_download(public, Path(scratch)), public, unpacked)
            if folder.exists():  # It may be the working directory, so it stays.
                for child in unpacked.iterdir():
                    child.rename(folder / child.name)
            else:
                unpacked.rename(folder)
    except OSError as error:
        raise SlicewiseError(f"Cannot write {out}: {error.strerror or error}") from error
    return Fetched(folder, folder / public.source, public.credit, public.licence, public.page)


def _download(public: PublicSet, scratch: Path) -> Path:
    import pooch
    import requests

    archive = scratch / "download.zip"
    # Kaggle serves the latest version, so no checksum is fixed. The archive has its own CRCs.
    url = f"{KAGGLE}/api/v1/datasets/download/{public.handle}"
    try:
        pooch.HTTPDownloader(chunk_size=2**20, timeout=60)(url, str(archive), None)
    except requests.RequestException as error:
        answer = error.response
        cause = "the connection failed" if answer is None else f"HTTP {answer.status_code}"
        raise _refusal(public, cause) from error
    return archive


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
