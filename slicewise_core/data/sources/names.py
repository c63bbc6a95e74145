"""What the words of a path say: whose scan it is, from which visit, and of which sequence."""

import re
from typing import Literal

from slicewise_core.data.readers.formats import suffix_of, without_suffix
from slicewise_core.data.sources.sequences import sequence_named, sequence_word

_IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".jp2", ".tif", ".tiff", ".bmp"}
_IMAGE_SUFFIXES |= {".gif", ".webp", ".pgm", ".ppm", ".heic", ".avif", ".jxl"}
_DICOM_SUFFIXES = {"", ".dcm", ".dicom", ".ima"}

_START, _END = r"(?<![a-z0-9])", r"(?![a-z0-9])"
# The IDs of BIDS, ADNI, OASIS, TCGA, IXI, BraTS since 2023 and UPENN-GBM.
_PUBLIC_ID = re.compile(
    _START + r"(sub-[a-z]*\d[a-z0-9]*|\d{3}_s_\d{4,5}|oas\d_?\d{4}|tcga[_-]\w\w[_-]\w{4}|ixi\d{3}"
    r"|brats-[a-z]+-\d{5}|upenn-gbm-\d{5})" + _END,
    re.IGNORECASE,
)
_NUMBERED_PERSON = re.compile(
    _START + r"(sub|subj|subject|patient|pat|pt|p|participant|case|id)[ _-]?\d+", re.IGNORECASE
)
_DATE = r"(?:19|20)\d\d[_.-]?(?:0[1-9]|1[0-2])[_.-]?[0-3]\d|[0-3]\d-[0-3]\d-(?:19|20)\d\d"
_VISIT = re.compile(
    rf"{_START}(ses-[a-z0-9]+|{_DATE}|baseline|(?:pre|post)[_-]?op|follow[ _-]?up[ _-]?\d*"
    r"|(?:ses|session|visit|tp|timepoint|day|week|month|year)[ _-]?\d+|(?:v|fu|mr)\d{1,2})" + _END,
    re.IGNORECASE,
)
_COLLECTION = re.compile(
    r"(site|cent(er|re)|hospital|scanner|dis[ck]|batch|part|fold|set|cohort)([ _-]?\d+|[ _-]?\w)",
    re.IGNORECASE,
)
_CONTRAST_WORDS = {"c", "ce", "gd", "gad", "pre", "post", "contrast"}

DOUBTFUL_SEQUENCES = ("pd", "fa")
"""These are also diagnoses: Parkinson's disease and Friedreich's ataxia."""


def kind_of(path: str) -> Literal["image", "dicom", "volume"]:
    """What a scan is, as far as its suffix tells."""
    suffix = suffix_of(path)
    if suffix in _IMAGE_SUFFIXES:
        return "image"
    return "dicom" if suffix in _DICOM_SUFFIXES else "volume"


def parts_of(path: str) -> list[str]:
    """The names of a path's folders, and last its file's name without the suffix."""
    return without_suffix(path).split("/")


def words_of(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.casefold())


def id_key(name: str) -> str:
    """What is left of an ID after a spreadsheet or a typist: `P-007` and `p7` give `p-7`."""
    runs = re.findall(r"\d+|[^\W\d_]+", re.sub(r"(?<=\d)\.0+$", "", name).casefold())
    return "-".join((run.lstrip("0") or "0") if run.isdigit() else run for run in runs) or name


def names_a_person(name: str) -> bool:
    """Whether a name holds a public set's ID, or a word such as `patient` with a number."""
    return bool(_PUBLIC_ID.search(name) or _NUMBERED_PERSON.search(name))


def is_a_person(name: str) -> bool:
    """Whether a name is such an ID and no more."""
    return bool(_PUBLIC_ID.fullmatch(name) or _NUMBERED_PERSON.fullmatch(name))


def names_a_collection(name: str) -> bool:
    """Whether a name is that of a site or a batch, such as `site_a` or `disc3`."""
    return bool(_COLLECTION.fullmatch(name))


def names_a_visit(name: str) -> bool:
    return bool(_VISIT.match(name))


def public_id(text: str) -> str:
    match = _PUBLIC_ID.search(text)
    return match[0] if match else ""


def split_visit(name: str) -> tuple[str, str]:
    """A patient folder's ID, and the visit that its name adds.

    >>> split_visit("TCGA_CS_4941_19960909"), split_visit("p07_visit2"), split_visit("p07_b")
    (('TCGA_CS_4941', '19960909'), ('p07', 'visit2'), ('p07_b', ''))
    """
    if match := _PUBLIC_ID.search(name):
        return match[0], name[match.end() :].strip(" _-.")
    person = _NUMBERED_PERSON.search(name)
    if visit := _VISIT.search(name, person.end() if person else 1):
        return name[: visit.start()].rstrip(" _-.") or name, name[visit.start() :]
    return name, ""


def visit_in(names: list[str]) -> str:
    """The first visit or date that these names mention, or ""."""
    return next((match[0] for name in names if (match := _VISIT.search(name))), "")


def subject_token(name: str) -> str:
    """The part of a file's name that may tell whose it is.

    >>> [subject_token(name) for name in ("case07_t1_brain", "A3_visit2", "t1_ann", "flair")]
    ['case07', 'a3', 'ann', '']
    """
    if known := public_id(name):
        return known.casefold()
    kept: list[str] = []
    for word in words_of(split_visit(name)[0]):
        if sequence_word(word) in ("", *DOUBTFUL_SEQUENCES):
            kept.append(word)
        elif has_digit("".join(kept)):
            break
    while has_digit("".join(kept)) and not has_digit(kept[-1]):
        kept.pop()
    return "_".join(kept)


def sequence_of_file(name: str) -> str:
    """The sequence in a file's name, given without its suffix."""
    words = words_of(name)
    if name.startswith("sub-") and (suffix := sequence_word(words[-1])):
        return "t1ce" if suffix == "t1" and "_ce-" in name else suffix
    for index, word in enumerate(words):
        if sequence_word(word) not in ("", *DOUBTFUL_SEQUENCES):
            # Before the sequence, "post" is a visit and not the contrast agent.
            return sequence_named(" ".join([*{"ce", "gd"} & {*words[:index]}, *words[index:]]))
    return sequence_word(words[-1]) if words else ""


def without_sequence(names: list[str]) -> list[str]:
    """The words that the names of one study's sequences have in common."""
    kept = []
    for name in names:
        is_past = False
        for word in words_of(re.sub(r"_ce-[a-zA-Z0-9]+", "", name)):
            is_past = is_past or bool(sequence_word(word))
            if not (sequence_word(word) or (is_past and word in _CONTRAST_WORDS)):
                kept.append(word)
    return kept


def has_digit(text: str) -> bool:
    return any(map(str.isdigit, text))
