"""What a run's metrics say that should be read before its score."""

from collections import Counter
from typing import Any

from slicewise_core.audit.probes import Score, imageless_scores, worst_shortcuts
from slicewise_core.report.page import percent

# Of new slices like those in training, about 2% are flagged.
_MANY_UNFAMILIAR = 0.1


def cautions(metrics: dict[str, Any]) -> list[str]:
    """Sentences on a shift from the training data, and on a confound that rivals the model.

    Args:
        metrics: What `evaluate` gave, with the run's `audit` if it has one.
    """
    sentences = []
    scored = metrics if "n_slices" in metrics else metrics.get("as_given", {})
    unfamiliar, count = scored.get("n_unfamiliar", 0), scored.get("n_slices", 0)
    row = metrics.get("row", "slice")
    if unfamiliar > 1 and unfamiliar >= _MANY_UNFAMILIAR * count:
        sentences.append(
            f"{unfamiliar / count:.0%} of the scored {row}s ({unfamiliar:,} of "
            f"{count:,}) are unfamiliar: blank, or unlike the training data. Check "
            "that the sequence, plane and preparation are those that the model learned from."
        )
    rules = scored.get("subjects", {}).get("pooling", [])
    if focal := sorted({name for rule in rules for name in rule["focal"]}):
        sentences.append(
            f"Few slices of a study labelled {' or '.join(map(repr, focal))} seem to show it, so "
            "the model learned to find those. Read the score by subject: that by slice counts a "
            "patient's healthy slices as mistakes."
        )
    headline = scored["subjects"] if focal and scored["subjects"]["accuracy"] else metrics
    interval = headline.get("intervals", {}).get("balanced_accuracy")
    rivals = [
        f"{percent(score['balanced_accuracy'])} from {name}"
        for name, score in worst_shortcuts(baselines(metrics)).items()
        if interval and score["balanced_accuracy"] >= interval[0]
    ]
    if rivals:
        sentences.append(
            f"The model's balanced accuracy, {percent(headline['balanced_accuracy'])}, is not "
            f"clearly above that of simple clues: {'; '.join(rivals)}. It may have learned such a "
            "clue instead of the disease."
        )
    return sentences


def describe_pooling(metrics: dict[str, Any]) -> str:
    """Say how verdicts were reached, if any subject has several slices. Folds can differ."""
    subjects = metrics.get("subjects", {})
    rules = subjects.get("pooling", [])
    if not rules or subjects["n_subjects"] + subjects["n_no_verdict"] == metrics["n_slices"]:
        return ""
    if len(rules) == 1:
        return rules[0]["description"]
    counts = Counter(rule["kind"] for rule in rules)
    chosen = ", ".join(f"{kind} in {count}" for kind, count in counts.most_common())
    return f"Slices are pooled into a verdict by each fold's own rule: {chosen}."


def baselines(metrics: dict[str, Any]) -> dict[str, Score]:
    """The audit's scores that need no image, by what they come from."""
    return imageless_scores(metrics.get("audit", {}).get("scores", {}))
