"""An audit's numbers as plain sentences."""

from typing import Any

from slicewise_core.audit.probes import (
    MAX_COVARIATES,
    Score,
    covariate_scores,
    is_inflated,
    is_shortcut,
    worst_shortcuts,
)

Audit = dict[str, Any]

_HELD_OUT = {"split": ("test slices", "training"), "fold": ("slices", "another fold")}
_SHORTCUTS = {
    "headers": (
        "Header shortcut: width, height and file size alone give",
        "If the classes were stored differently, a model may learn the source instead.",
    ),
    "outline": (
        "Outline shortcut: the head's outline alone gives",
        "If the classes differ in plane, level or framing, a model may learn that instead.",
    ),
}


def findings(audit: Audit) -> list[str]:
    """What a reader should know, worst first. The last sentence says where groups came from."""
    causes = [*_leaks(audit), *_shortcuts(audit), *_confounds(audit["scores"]), *_flaws(audit)]
    return [*causes, _provenance(audit["groups"])]


def verdict(audit: Audit) -> tuple[str, str]:
    """Return a status (`leaks`, `caution` or `clean`) and a sentence or two."""
    scores = audit["scores"]
    clues = {
        "file headers": [scores["headers"]],
        "outlines": [scores["outline"]],
        "covariates": [*scores["covariates"].values(), scores["all_covariates"]],
        "scanner tags": [scores["scanner"]],
    }
    shortcuts = [name for name, found in clues.items() if any(map(is_shortcut, found))]
    given_away = " and ".join(shortcuts)
    also = f" Besides, {given_away} give the class away, which no split cures." * bool(shortcuts)
    for column, overlap in audit["overlap"].items():
        is_certain = overlap["leaking"] > overlap["inferred"]
        if is_certain or overlap["inferred"] > 0.05 * overlap["test_slices"]:
            what, where = _HELD_OUT[column]
            return "leaks", (
                f"Do not trust a score on the given {column}: {overlap['leaking']:,} of "
                f"{overlap['test_slices']:,} {what} share an image or, it seems, a patient with "
                f"{where}.{also}"
            )
    if is_inflated(audit["scores"]["random_split"], audit["scores"]["grouped_split"]):
        return "leaks", f"A random split inflates the score on this set: split by group.{also}"
    if shortcuts:
        return "caution", f"A high score may mean little here: {given_away} give the class away."
    if any(overlap["leaking"] for overlap in audit["overlap"].values()):
        return "caution", "A few held-out slices look as if their patient is also in training."
    if audit["copies"]["conflicting_images"]:
        return "caution", "Some images bear conflicting labels: correct them before training."
    score = audit["scores"]["grouped_split"]
    if score is None or score["interval"][1] - score["interval"][0] > 0.3:
        return "caution", "There are too few classes or patients for a score to mean much."
    if audit["groups"]["groups"] < audit["slices"]:
        return "clean", "No leak or shortcut was found, provided that splits keep groups whole."
    return "clean", "No leak or shortcut was found."


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _leaks(audit: Audit) -> list[str]:
    sentences = []
    for column, overlap in audit["overlap"].items():
        what, where = _HELD_OUT[column]
        kinds = {
            "identical": "a pixel-identical copy",
            "near_copy": "a near-copy",
            "subject": "a slice of the same subject"
            + ", or of an ID grouped with it," * bool(audit["groups"]["merged_subjects"]),
            "inferred": "a slice that looks like the same patient's",
        }
        parts = [f"{text} for {overlap[kind]:,}" for kind, text in kinds.items() if overlap[kind]]
        if parts:
            sentences.append(
                f"Of the {overlap['test_slices']:,} {what} as given, {where} holds "
                f"{'; '.join(parts)}."
            )
    random, grouped = (audit["scores"].get(name) for name in ("random_split", "grouped_split"))
    if is_inflated(random, grouped):
        sentences.append(
            f"One quick model scores {random['balanced_accuracy']:.0%} balanced accuracy on a "
            f"random split, but {grouped['balanced_accuracy']:.0%} on unseen groups."
        )
    return sentences


def _shortcuts(audit: Audit) -> list[str]:
    return [
        f"{clue} {_describe_score(audit['scores'][name])}. {meaning}"
        for name, (clue, meaning) in _SHORTCUTS.items()
        if is_shortcut(audit["scores"].get(name))
    ]


def _confounds(scores: dict[str, Any]) -> list[str]:
    sentences = [
        f"Confound: {name} alone can score {_describe_score(score)}."
        for name, score in worst_shortcuts(covariate_scores(scores)).items()
    ]
    if sentences:
        sentences[-1] += (
            " Unless a column was derived from the images or the diagnosis, match the classes on "
            "it, or a model may learn it instead."
        )
    if skipped := scores["covariates_skipped"]:
        sentences.append(
            f"Only the first {MAX_COVARIATES} covariates were scored, and {skipped:,} were not."
        )
    return sentences


def _describe_score(score: Score) -> str:
    text = f"{score['balanced_accuracy']:.0%} balanced accuracy (chance is {score['chance']:.0%})"
    if score["classes"] == 2:
        return text
    easiest = score["easiest_class"]
    return f"{text}, and {easiest['balanced_accuracy']:.0%} for {easiest['name']} against the rest"


def _flaws(audit: Audit) -> list[str]:
    copies, groups, odd = audit["copies"], audit["groups"], audit["odd"]
    sentences = []
    if copies["conflicting_images"]:
        images = _count(copies["conflicting_images"], "image")
        sentences.append(f"The copies of {images} bear conflicting labels.")
    if copies["identical"] or copies["near"]:
        sentences.append(
            f"The {audit['slices']:,} slices hold {_count(copies['distinct'], 'distinct image')}. "
            f"The rest are copies: {copies['identical']:,} identical, {copies['near']:,} nearly so."
        )
    if sharing := copies["subjects_sharing"]:
        sentences.append(
            f"{sharing:,} subject IDs share an image with another ID, so they are grouped with it."
        )
    if linked := groups["merged_subjects"] - sharing:
        sentences.append(
            f"Subject IDs that share no copy with another, but are grouped with one for their "
            f"spelling, a given group or a slice that looks the same: {linked:,}."
        )
    if groups["links_refused_for_size"]:
        sentences.append(
            "A chain of similar slices was cut so that the set can be split, so one patient may "
            "be in two groups. Give subject IDs to be sure."
        )
    if odd:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in odd.items())
        sentences.append(f"Blank or odd images: {reasons}.")
    sizes = {name: counts["slices"] for name, counts in audit["classes"].items()}
    if max(sizes.values()) >= 3 * min(sizes.values()):
        sentences.append(
            f"The classes range from {min(sizes.values()):,} to {max(sizes.values()):,} slices, "
            "so read balanced accuracy, not accuracy."
        )
    if few := [name for name, counts in audit["classes"].items() if counts["groups"] < 5]:
        sentences.append(f"Fewer than 5 groups are too few to score: {', '.join(few)}.")
    if audit["skipped_files"]:
        sentences.append(f"Left out as unreadable: {_count(len(audit['skipped_files']), 'file')}.")
    return sentences


def _provenance(groups: dict[str, int]) -> str:
    if not groups["slices_without_subject"]:
        ids, count = _count(groups["known_subjects"], "ID"), _count(groups["groups"], "group")
        return f"Every slice has a subject ID: {ids} in {count}."
    return (
        f"No subject ID is known for {_count(groups['slices_without_subject'], 'slice')}. Their "
        f"files and pixels suggest {_count(groups['inferred_groups'], 'group')}; slices of one "
        "patient that lie far apart, or in other planes, can still fall into different groups."
    )
