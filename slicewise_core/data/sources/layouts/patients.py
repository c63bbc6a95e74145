"""Which folders are patients."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from slicewise_core.data.sources.hints import numbering_restarts
from slicewise_core.data.sources.listing import Entry, left_out
from slicewise_core.data.sources.names import (
    has_digit,
    id_key,
    is_a_person,
    kind_of,
    names_a_collection,
    names_a_person,
    names_a_visit,
    parts_of,
    sequence_of_file,
    split_visit,
    subject_token,
    visit_in,
    without_sequence,
)
from slicewise_core.data.sources.sequences import sequence_named
from slicewise_core.data.sources.subjects import is_placeholder

# More numbered folders than this are taken for patients, not classes.
_MOST_NUMBERED_CLASSES = 10
# Below a class, this many folders are taken for patients, not batches or subtypes.
_FEWEST_NUMBERED, _FEWEST_NAMED = 3, 5
_NOT_A_PERSON = re.compile(
    r"(class|label|grade|stage|type|group|level|cdr|series|echo|run|slices?)[\W_]*\d.*|\d+x\d+",
    re.IGNORECASE,
)


def patient_folders(
    levels: Mapping[str, list[str]], files: Mapping[str, list[str]], first: int
) -> dict[str, int]:
    """For each folder in or below a patient's, the level at which the patient's folder is.

    Args:
        levels: Each folder's names from the top down, without wrappers and splits.
        files: The names of each folder's scans.
        first: The first level that may hold patients.
    """
    found: dict[str, int] = {}
    for depth in range(first, max(map(len, levels.values()))):
        contents: dict[str, list[str]] = defaultdict(list)
        parents = defaultdict(set)
        above_people = set()
        for folder, names in levels.items():
            if folder not in found and names[depth:]:
                if any(map(names_a_person, names[depth + 1 :])) and not names_a_person(
                    names[depth]
                ):
                    above_people.add(names[depth])
                contents[names[depth]] += files[folder]
                parents[tuple(names[:depth])].add(names[depth])
        patients = _patients_among(contents, list(parents.values()), is_top=depth == 0)
        patients -= above_people
        for folder, names in levels.items():
            if folder not in found and names[depth:] and names[depth] in patients:
                found[folder] = depth
    return found


def name_subjects(placed: Iterable[tuple[Entry, str]], notes: list[str]) -> None:
    """Fill `subject`, `study` and `hint` from the name of each entry's patient folder."""
    entries, by_class = [], defaultdict(set)
    for entry, folder in placed:
        entry.subject, visit = split_visit(folder)
        names = parts_of(entry.path)
        below = names[names.index(folder) + 1 : None if kind_of(entry.path) == "volume" else -1]
        entry.study = visit or visit_in([name.removeprefix(folder) for name in below])
        entry.hint = id_key(entry.subject)
        by_class[entry.label].add(entry.subject)
        entries.append(entry)
    if not entries:
        return
    notes.append(f"Folders such as {folder} are patients.")
    if numbering_restarts(list(by_class.values())):
        for entry in entries:
            entry.subject = f"{entry.label}/{entry.subject}"
        notes.append(
            "The classes reuse the names of patient folders. Each is a subject of its own, and "
            "those of one name stay on one side of a split."
        )


def name_by_root(name: str, entries: list[Entry]) -> None:
    """If the source is itself a patient's folder, make that the subject of all."""
    subject, _ = split_visit(name)
    stems = (parts_of(entry.path)[-1] for entry in entries)
    others = {id_key(subject_token(stem)) for stem in stems if names_a_person(stem)}
    if is_a_person(subject) and others <= {id_key(subject)}:
        for entry in entries:
            entry.subject, entry.hint = subject, id_key(subject)
            entry.study = visit_in(entry.path.split("/")[:-1])


def without_previews(entries: list[Entry], notes: list[str]) -> list[Entry]:
    """Leave out the pictures that come with a patient's volumes."""
    people = {e.subject for e in entries if e.subject and kind_of(e.path) == "volume"}
    previews = {e.path for e in entries if e.subject in people and kind_of(e.path) == "image"}
    if previews:
        notes.append(left_out(sorted(previews), "as pictures beside a patient's volumes"))
    return [entry for entry in entries if entry.path not in previews]


def prefer_dicom_ids(entries: list[Entry]) -> None:
    """Blank the subjects that folders gave to DICOM files with a real patient ID of their own.

    Two folders may be visits or series of one patient, which only the ID shows.
    """
    dicom = [entry for entry in entries if entry.subject and kind_of(entry.path) == "dicom"]
    examples = {entry.subject: entry for entry in dicom}
    ids = {subject: _patient_id(Path(entry.file)) for subject, entry in examples.items()}
    # One ID for every folder of several classes tells nobody apart.
    if len({*ids.values()}) == 1 and len({entry.label for entry in dicom}) > 1:
        return
    for entry in dicom:
        if not is_placeholder(ids[entry.subject]):
            entry.subject = ""


def _patient_id(file: Path) -> str:
    import pydicom

    try:
        return str(pydicom.dcmread(file, specific_tags=["PatientID"], force=True).PatientID)
    except Exception:  # A damaged file is named when its pixels are read.
        return ""


def _patients_among(
    contents: dict[str, list[str]], siblings: list[set[str]], is_top: bool
) -> set[str]:
    """Which of one level's folders are patients. At the top level, the others are classes."""
    possible = {name for name, files in contents.items() if _may_be_patient(name, files)}
    certain = {n for n in possible if names_a_person(n) or _holds_one_study(n, contents[n])}
    numbered = {name for name in possible if has_digit(name)}
    if 2 * len(certain) > len(contents):
        return possible
    if is_top:
        # Classes such as 01_glioma and 02_normal share no word.
        kinds = Counter("".join(re.findall(r"[^\W\d_]+", n.casefold())[:1]) for n in numbered)
        alike = max(kinds.values(), default=0)
        is_long = all(re.search(r"\d{3}", name) for name in numbered)
        is_enough = is_long or alike > _MOST_NUMBERED_CLASSES
        return numbered if 2 * alike > len(contents) and is_enough else set()
    has_images = any(kind_of(contents[name][0]) == "image" for name in possible)
    folders = sum(len(names & numbered) for names in siblings)
    if 2 * len(numbered) > len(contents):
        is_enough = not has_images or folders >= _FEWEST_NUMBERED * len(siblings)
        return possible if is_enough or all(re.search(r"\d{3}", n) for n in numbered) else certain
    is_distinct = sum(map(len, siblings)) == len(contents) and len(siblings) > 1
    if is_distinct and all(len(names & possible) >= _FEWEST_NAMED for names in siblings):
        return possible
    return certain


def _may_be_patient(name: str, files: list[str]) -> bool:
    if names_a_collection(name) or names_a_visit(name) or _NOT_A_PERSON.fullmatch(name):
        return False
    if sequence_named(name) and not has_digit(subject_token(name)):
        return False
    stems = [parts_of(file)[-1] for file in files if kind_of(file) == "volume"]
    people = {subject_token(stem) for stem in stems if names_a_person(stem)}
    return len(people) < 2 or names_a_person(name)


def _holds_one_study(name: str, files: list[str]) -> bool:
    """Whether it has volumes with no more in their names than a sequence and the folder's."""
    own = without_sequence([name])
    stems = (parts_of(file)[-1] for file in files if kind_of(file) == "volume")
    if name.startswith("sub-"):
        stems = (stem.rpartition("_")[2] for stem in stems if stem.startswith(f"{name}_"))
    plain = [s for s in stems if sequence_of_file(s) and without_sequence([s]) in ([], own)]
    return len(plain) >= min(2, len(files))
