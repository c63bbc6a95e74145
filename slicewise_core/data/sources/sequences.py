"""One name for each MRI sequence, however a file, a table or a scanner spells it."""

import re
from collections import defaultdict
from collections.abc import Iterable

# Whole words, in lower case. The order is the one in which sequences become channels.
_WORDS = {
    "t1": r"[se]?(?:3d)?t1(?:w|wi|n|pre|weighted)?(?:3d)?|mp2?rage|mpr|(?:ir)?f?spgr|bravo",
    "t1ce": r"t1w?(?:c|ce|gd|gad|post|contrast)|(?:c|ce|gd)t1w?",
    "t2": r"[se]?(?:3d)?t2(?:w|wi|weighted)?(?:3d)?",
    "flair": r"(?:3d|t2w?)?flair(?:3d)?|t2f|darkfluid|tirm",
    "pd": r"pdw?",
    "t2star": r"t2starw?",
    "swi": r"swip?|swan",
    "dwi": r"[se]?dwi|dti|diff|diffusion|tracew?",
    "adc": r"d?adc(?:map)?",
    "fa": r"fa",
    "mra": r"mra|tof|angio",
    "asl": r"p?c?asl",
    "bold": r"bold|fmri",
}
SEQUENCES = tuple(_WORDS)
"""The canonical names, in their usual order."""

_WORD = re.compile("|".join(f"(?P<{name}>{words})" for name, words in _WORDS.items()))
_PHRASES = {
    r"t2\*|t2[\W_]star": " t2star ",
    r"dark[\W_]fluid|da-fl": " flair ",
    r"mp[\W_]rage": " mprage ",
    r"apparent[\W_]diffusion": " adc ",
    r"\+ ?c(?![a-z])|(?<![a-z])c ?\+": " contrast ",
    r"w/o": " without ",
}
_CONTRAST = {"contrast", "post", "postcontrast", "postgad", "ce", "gd", "gad", "gado", "km"}
_NO_CONTRAST = {"pre", "precontrast", "without", "wo", "non", "no"}
# Where a description names several, the derived map or the special contrast is the one meant.
_MOST_SPECIFIC = ("adc", "fa", "dwi", "swi", "t2star", "mra", "asl", "bold", "t1ce")


def sequence_named(text: str) -> str:
    """The canonical name of the sequence that a text mentions, or "" for none or several.

    >>> [sequence_named(text) for text in ("sub-01_T1w", "t2f", "AX T1 SE +C", "localizer")]
    ['t1', 'flair', 't1ce', '']

    Args:
        text: A BIDS suffix, a file's name or a DICOM series description.
    """
    text = text.lower()
    for phrase, word in _PHRASES.items():
        text = re.sub(phrase, word, text)
    words = set(re.findall(r"[a-z0-9]+", text))
    named = {sequence_word(word) for word in words} - {""}
    if specific := [name for name in _MOST_SPECIFIC if name in named]:
        return specific[0]
    if "flair" in named:
        # GE's "T1 FLAIR" is T1-weighted.
        named = {"t1"} if "t1" in named and "t2" not in named else {"flair"}
    if named == {"t1"} and words & _CONTRAST and not words & _NO_CONTRAST:
        return "t1ce"
    return named.pop() if len(named) == 1 else ""


def sequence_word(word: str) -> str:
    """The canonical name if the whole word is a sequence's name, else ""."""
    match = _WORD.fullmatch(word.lower())
    return (match.lastgroup or "") if match else ""


def in_usual_order(names: Iterable[str]) -> list[str]:
    """Sort sequence names: the canonical ones as in `SEQUENCES`, then others by name."""
    return sorted(names, key=lambda n: (SEQUENCES.index(n) if n in _WORDS else len(_WORDS), n))


def canonical_names(studies: Iterable[Iterable[str]]) -> dict[str, str]:
    """Map each typed name to its canonical one, or to itself in lower case if it has none.

    Names that one study tells apart, such as `dwi_b0` and `dwi_b1000`, stay apart.
    """
    names: dict[str, str] = {}
    clashing: set[str] = set()
    for study in studies:
        meanings = defaultdict(set)
        for typed in study:
            if typed not in names:
                names[typed] = sequence_named(typed) or typed.casefold()
            meanings[names[typed]].add(typed.casefold())
        clashing.update(*(alike for alike in meanings.values() if len(alike) > 1))
    return {t: t.casefold() if t.casefold() in clashing else name for t, name in names.items()}
