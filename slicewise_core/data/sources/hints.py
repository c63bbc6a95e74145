"""Evidence from names that scans are one person's. It links them, and is never a known ID."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import takewhile

from slicewise_core.data.sources.listing import Entry, some_of
from slicewise_core.data.sources.names import (
    has_digit,
    id_key,
    kind_of,
    names_a_collection,
    names_a_person,
    names_a_visit,
    parts_of,
    public_id,
    subject_token,
    without_sequence,
)

# A token shared by more files than this, on average, is a site's and not a person's.
_MOST_VISITS = 6


def hint_from_paths(entries: list[Entry]) -> None:
    """Give volumes and named sequences that have no subject the subject token of their paths."""
    unknown = [(e, kind_of(e.file)) for e in entries if not (e.subject or e.hint)]
    volumes = [e for e, kind in unknown if kind == "volume" or (kind == "image" and e.sequence)]
    if not volumes:
        return
    levels = zip(*(parts_of(entry.path)[:-1] for entry in volumes), strict=False)
    shared = len(list(takewhile(lambda names: len({*names}) == 1, levels)))
    tokens = _without_visit_numbers([_token(entry, shared) for entry in volumes], volumes)
    by_class, by_split = defaultdict(set), defaultdict(set)
    for entry, token in zip(volumes, tokens, strict=True):
        by_class[entry.label].add(token)
        by_split[entry.split].add(f"{token}/{parts_of(entry.path)[-1]}")
    # AD/1.nii and CN/1.nii are two people, and so are train/1.nii and test/1.nii.
    per_class, per_split = (numbering_restarts([*by.values()]) for by in (by_class, by_split))
    for entry, token in zip(volumes, tokens, strict=True):
        scope = [entry.split] * per_split + [entry.label] * per_class
        entry.hint = "/".join([*scope, id_key(token)])


def link_similar_ids(entries: list[Entry], notes: list[str]) -> None:
    """Give one hint to IDs that differ only in leading zeros, case or punctuation."""
    spellings = defaultdict(list)
    for subject in dict.fromkeys(entry.subject for entry in entries if entry.subject):
        spellings[id_key(subject)].append(subject)
    alike = {key: typed for key, typed in spellings.items() if len(typed) > 1}
    hints = {subject: key for key, typed in alike.items() for subject in typed}
    for entry in entries:
        entry.hint = hints.get(entry.subject, entry.hint)
    if alike:
        notes.append(
            "Some IDs differ only in leading zeros, case or punctuation. They stay as typed, and "
            f"on one side of a split: {some_of((' / '.join(t) for t in alike.values()), 3)}."
        )


def numbering_restarts(parts: Sequence[set[str]]) -> bool:
    """Whether most names of some part are also in another, as when each counts from 1."""
    # A public set's IDs are unique, but two BIDS trees may each start at sub-01.
    counts = Counter(n for names in parts for n in names if "sub-" in n or not public_id(n))
    return any(2 * sum(counts[name] > 1 for name in names) > len(names) for names in parts)


def _token(entry: Entry, shared: int) -> str:
    """The likeliest ID in a path, whose first `shared` folders are everyone's."""
    *folders, name = parts_of(entry.path)[shared:]
    folders = [f for f in folders if not (names_a_collection(f) or names_a_visit(f))]
    folders = [f for f in folders if f != entry.label and without_sequence([f])]
    if person := next(filter(names_a_person, [*folders, name]), ""):
        return subject_token(person)
    tokens = [subject_token(part) for part in (name, *reversed(folders))]
    long = [token for token in tokens if re.search(r"\d{3}", token)]
    if likely := long or list(filter(has_digit, tokens)):
        return likely[0]
    return "/".join(filter(None, [*folders, tokens[0]])) or "."


def _without_visit_numbers(tokens: list[str], entries: list[Entry]) -> list[str]:
    """Cut `a12_1` and `a12_2` to `a12`, if what is left still looks like people."""
    cut = [re.sub(r"(?<=\d)(_[^\W\d_]+)*_\d+$", "", token) for token in tokens]
    people = {*cut}
    is_pure = len({(t, entry.label) for t, entry in zip(cut, entries, strict=True)}) == len(people)
    is_varied = len(people) > 2 and _MOST_VISITS * len(people) >= len({*tokens})
    are_people = len(people) > 1 and all(map(names_a_person, people))
    return cut if are_people or (is_pure and is_varied) else tokens
