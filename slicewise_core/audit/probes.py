"""Quick models that show how much of a score needs no look at the disease."""

from typing import Any

import numpy as np
import pandas as pd
import torch

from slicewise_core.audit.covariates import encode_covariates
from slicewise_core.data.slices import SliceSet
from slicewise_core.evaluation.intervals import estimate
from slicewise_core.evaluation.outcomes import Outcomes
from slicewise_core.evaluation.scores import class_rates
from slicewise_core.splitting.fingerprints import silhouettes
from slicewise_core.splitting.groups import Grouping
from slicewise_core.splitting.stratify import stratified_parts

MAX_SLICES = 4000
MAX_COVARIATES = 30
_FOLDS = 5
_SHORTCUTS_NAMED = 4
_COMPONENTS = 64

Score = dict[str, Any]


class Probes:
    """Cross-validated scores on one sample of whole blocks.

    Classes with a single block are left out. Where fewer than two remain, every score is `None`.
    """

    def __init__(self, slices: SliceSet, grouping: Grouping, seed: int) -> None:
        labels = slices.table["label"].to_numpy(dtype=object)
        self.rng, self.seed = np.random.default_rng(seed), seed
        rows = _sample(labels, grouping.blocks, self.rng)
        groups_in_class = pd.Series(grouping.blocks[rows]).groupby(labels[rows]).nunique()
        rows = rows[groups_in_class[labels[rows]].to_numpy() > 1]

        self.table, self.prints = slices.table.iloc[rows], grouping.fingerprints[rows]
        self.columns = slices.covariates.iloc[rows]
        self.labels, self.classes = pd.factorize(labels[rows], sort=True)
        self.groups = pd.factorize(grouping.blocks[rows], sort=True)[0]
        self.grouped_folds = stratified_parts(self.labels, self.groups, [1] * _FOLDS, self.rng)

    def headers(self) -> Score | None:
        """Score a forest that is given only width, height and file size."""
        from sklearn.ensemble import RandomForestClassifier

        forest = RandomForestClassifier(
            15,
            min_samples_leaf=3,
            max_features=None,
            class_weight="balanced",
            random_state=self.seed,
        )
        features = self.table[["width", "height", "file_bytes"]].to_numpy(dtype=np.float64)
        return self._score(forest, features, self.grouped_folds)

    def covariates(self) -> dict[str, Any]:
        """Score each of the user's `covariates`, then `all_covariates` and the `scanner` tags.

        The last two name their `columns`, and are `None` where there are too few.
        """
        from sklearn.linear_model import LogisticRegression

        def score(names: list[str]) -> Score | None:
            model = LogisticRegression(class_weight="balanced", max_iter=1000)
            features = np.hstack([encoded[name] for name in names])
            found = self._score(model, features, self.grouped_folds)
            return found and found | {"columns": names}

        encoded = encode_covariates(self.columns, self.groups) if len(self.classes) > 1 else {}
        tags = [name for name in encoded if name.startswith("scanner_")]
        given = [name for name in encoded if name not in tags]
        given, skipped = given[:MAX_COVARIATES], given[MAX_COVARIATES:]
        return {
            "covariates": {name: score([name]) for name in given},
            "all_covariates": score(given) if len(given) > 1 else None,
            "scanner": score(tags) if tags else None,
            "covariates_skipped": len(skipped),
        }

    def outline(self, device: torch.device) -> Score | None:
        """Score the quick model on the head's filled outline."""
        shapes = silhouettes(self.prints, device).flatten(1).cpu().numpy()
        return self._score(self._quick_model(), shapes.astype(np.float32), self.grouped_folds)

    def thumbnails(self, *, grouped: bool) -> Score | None:
        """Score the quick model on whole thumbnails, under a grouped or a random split."""
        folds = self.grouped_folds
        if not grouped:
            folds = stratified_parts(self.labels, np.arange(len(folds)), [1] * _FOLDS, self.rng)
        return self._score(self._quick_model(), self.prints.astype(np.float32), folds)

    def _quick_model(self) -> Any:
        from sklearn.decomposition import PCA
        from sklearn.pipeline import make_pipeline
        from sklearn.svm import SVC

        svm = SVC(C=10, class_weight="balanced")
        smallest_training_part = len(self.labels) - np.bincount(self.grouped_folds).max(initial=0)
        if smallest_training_part < 4 * _COMPONENTS:
            return svm
        pca = PCA(_COMPONENTS, svd_solver="randomized", iterated_power=2, random_state=self.seed)
        return make_pipeline(pca, svm)

    def _score(self, model: Any, features: np.ndarray, folds: np.ndarray) -> Score | None:
        if len(self.classes) < 2:
            return None
        predicted = np.empty_like(self.labels)
        for fold in np.unique(folds):
            held, labels = folds == fold, self.labels[folds != fold]
            if np.ptp(labels) == 0 or not np.ptp(features[~held], axis=0).any():
                predicted[held] = labels.min()  # there is nothing to learn from
            else:
                predicted[held] = model.fit(features[~held], labels).predict(features[held])
        return self._summarise(predicted)

    def _summarise(self, predicted: np.ndarray) -> Score:
        one_hot = np.eye(len(self.classes))[predicted]
        outcomes = Outcomes(
            self.labels, predicted, one_hot, self.groups, self.groups, 0 * predicted
        )
        by_class = [class_rates(outcomes, k) for k in range(len(self.classes))]
        overall = estimate(rates["recall"] for rates in by_class)
        against_rest = [estimate([rates["recall"], rates["specificity"]]) for rates in by_class]
        easiest = np.argmax([score.value or 0 for score in against_rest])
        return {
            "slices": len(predicted),
            "classes": len(self.classes),
            "chance": 1 / len(self.classes),
            "accuracy": float(outcomes.correct.mean()),
            "balanced_accuracy": overall.value,
            "interval": overall.interval,
            "easiest_class": {
                "name": self.classes[easiest],
                "balanced_accuracy": against_rest[easiest].value,
                "interval": against_rest[easiest].interval,
            },
        }


def covariate_scores(scores: dict[str, Any]) -> dict[str, Score]:
    """An audit's scores from covariates and scanner tags, by what they come from, in words."""
    named = {f"the column {name!r}": score for name, score in scores.get("covariates", {}).items()}
    if together := scores.get("all_covariates"):
        named[f"the {len(together['columns'])} columns together"] = together
    if scanner := scores.get("scanner"):
        tags = ", ".join(name.removeprefix("scanner_") for name in scanner["columns"])
        named[f"the scanner's tags ({tags})"] = scanner
    return named


def imageless_scores(scores: dict[str, Any]) -> dict[str, Score]:
    """`covariate_scores`, and that of the file headers."""
    headers = {"width, height and file size": scores["headers"]} if scores.get("headers") else {}
    return covariate_scores(scores) | headers


def is_shortcut(score: Score | None) -> bool:
    """Tell whether a score lies well above chance, overall or for one class against the rest."""
    if score is None:
        return False
    clear_of_chance = score["interval"][0] > score["chance"] + 0.15 * (1 - score["chance"])
    return bool(clear_of_chance or score["easiest_class"]["interval"][0] > 0.7)


def worst_shortcuts(named: dict[str, Score]) -> dict[str, Score]:
    """The few highest scores that are well above chance, but for those that add nothing.

    Columns together add nothing if one of them scores nearly as much alone.
    """
    flagged = {name: score for name, score in named.items() if is_shortcut(score)}
    alone = {
        score["columns"][0]: score["balanced_accuracy"]
        for score in flagged.values()
        if len(score.get("columns", ())) == 1
    }

    def adds_something(score: Score) -> bool:
        columns = score.get("columns", ())
        best = max((alone.get(name, 0) for name in columns), default=0)
        return len(columns) < 2 or score["balanced_accuracy"] > best + 0.03

    ranked = sorted(flagged.items(), key=lambda item: -item[1]["balanced_accuracy"])
    return dict([item for item in ranked if adds_something(item[1])][:_SHORTCUTS_NAMED])


def is_inflated(random: Score | None, grouped: Score | None) -> bool:
    """Tell whether a random split scores clearly more than a grouped one."""
    if random is None or grouped is None:
        return False
    bar = max(grouped["interval"][1], grouped["balanced_accuracy"] + 0.03)
    return bool(random["balanced_accuracy"] > bar)


def _sample(labels: np.ndarray, groups: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Pick whole groups, so that a random split leaks as it would on the whole set."""
    share = MAX_SLICES / len(labels)
    if share >= 1:
        return np.arange(len(labels))
    rows = np.flatnonzero(stratified_parts(labels, groups, [share, 1 - share], rng) == 0)
    if pd.Series(groups[rows]).groupby(labels[rows]).nunique().min() < _FOLDS:
        rows = np.arange(len(labels))  # few, large groups: thin them all out instead
    return np.sort(rng.permutation(rows)[:MAX_SLICES])
