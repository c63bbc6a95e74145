"""Measure how often the 95% intervals hold the truth, on simulated patients.

python scripts/check_intervals.py --trials 2000
"""

import argparse
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import softmax
from sklearn import metrics

from slicewise_core.evaluation.intervals import estimate
from slicewise_core.evaluation.outcomes import Outcomes
from slicewise_core.evaluation.scores import class_rates, overall_rates


@dataclass(frozen=True)
class Population:
    """Patients, and a model's scores for their slices.

    Attributes:
        mix: How common each class is. The last is the rarest.
        skill: How far the true class's score leads, in standard deviations of the noise.
        slices: The median number of slices of a patient.
        spread: The standard deviation of the logarithm of that number.
        shared: The share of the noise that a patient's slices have in common.
        size_penalty: Skill lost per standard deviation of size, so that large patients are harder.
        failures: The share of patients whom the model takes for another class, and surely so.
        mixed: Whether a patient's slices differ in class.
        folds: The number of models, each with a bias of its own.
    """

    mix: tuple[float, ...] = (0.5, 0.5)
    skill: float = 1.5
    slices: int = 8
    spread: float = 0.8
    shared: float = 0.6
    size_penalty: float = 0
    failures: float = 0
    mixed: bool = False
    folds: int = 1

    def draw(self, n_groups: int, rng: np.random.Generator) -> Outcomes:
        """A test set in which every class occurs."""
        n_classes, size = len(self.mix), rng.normal(size=n_groups)
        counts = np.maximum(1, (self.slices * np.exp(self.spread * size)).round().astype(int))
        groups = np.repeat(np.arange(n_groups), counts)
        labels = rng.choice(n_classes, len(groups) if self.mixed else n_groups, p=self.mix)
        labels = labels if self.mixed else labels[groups]
        if len(np.unique(labels)) < n_classes:
            return self.draw(n_groups, rng)
        skill = np.where(rng.random(n_groups) < self.failures, -self.skill, self.skill)
        logits = (
            (skill - self.size_penalty * size)[groups, None] * np.eye(n_classes)[labels]
            + self.shared**0.5 * rng.normal(size=(n_groups, n_classes))[groups]
            + (1 - self.shared) ** 0.5 * rng.normal(size=(len(groups), n_classes))
            + np.log(self.mix) / self.skill
        )
        predicted, folds = logits.argmax(axis=1), groups % self.folds
        logits[:, 0] += folds
        return Outcomes(labels, predicted, softmax(logits, axis=1), groups, groups, folds)

    def truth(self, n_groups: int) -> dict[str, float]:
        """The scores on a very large draw, as scikit-learn gives them."""
        many = replace(self, folds=1).draw(n_groups, np.random.default_rng(1))
        labels, predicted, rare = many.labels, many.predicted, len(self.mix) - 1
        precision, recall, f1, _ = metrics.precision_recall_fscore_support(labels, predicted)
        return {
            "accuracy": metrics.accuracy_score(labels, predicted),
            "balanced_accuracy": recall.mean(),
            "macro_f1": f1.mean(),
            "roc_auc": metrics.roc_auc_score(np.eye(rare + 1)[labels], many.probabilities),
            "class recall": recall[rare],
            "class specificity": metrics.recall_score(labels != rare, predicted != rare),
            "class precision": precision[rare],
            "class f1": f1[rare],
            "class roc_auc": metrics.roc_auc_score(labels == rare, many.probabilities[:, rare]),
        }


POPULATIONS = {
    "One slice each": Population(slices=1, spread=0),
    "Equal groups, independent slices": Population(spread=0, shared=0),
    "Unequal, correlated groups": Population(),
    "Very unequal groups that err as one": Population(spread=1.2, shared=1),
    "Large groups are harder": Population(size_penalty=0.5),
    "Near chance": Population(skill=0.3, shared=0.9),
    "Nearly perfect": Population(skill=3.5),
    "Perfect but for one patient in ten": Population(skill=6, failures=0.1),
    "A rare class": Population(mix=(0.6, 0.35, 0.05), skill=2),
    "Four classes": Population(mix=(0.25,) * 4, skill=2.5),
    "Classes mixed within patients": Population(mix=(0.7, 0.3), mixed=True),
    "Five differently biased folds": Population(folds=5),
}


def measure(
    population: Population, n_groups: int, trials: int, truth: dict[str, float]
) -> dict[str, tuple[float, float]]:
    """For each score, the coverage, and the mean width over the least that would cover 95%."""
    rng, found = np.random.default_rng(n_groups), defaultdict(list)
    for _ in range(trials):
        outcomes = population.draw(n_groups, rng)
        by_class = [class_rates(outcomes, k) for k in range(outcomes.n_classes)]
        rates = overall_rates(outcomes, by_class)
        rates |= {f"class {name}": [rate] for name, rate in by_class[-1].items()}
        for name in truth:
            value, interval = estimate(rates[name])
            if interval:
                found[name].append([value, *interval])
    results = {}
    for name, rows in found.items():
        value, low, high = np.array(rows).T
        needed = np.ptp(np.quantile(value, [0.025, 0.975]))
        covered = (low <= truth[name]) & (truth[name] <= high)
        results[name] = (covered.mean(), (high - low).mean() / max(needed, 1e-9))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000)
    parser.add_argument("--groups", type=int, nargs="+", default=[10, 20, 50, 200, 1000])
    given = parser.parse_args()
    print("The lowest coverage of nine scores, and the relative widths of accuracy and AUC\n")
    print(" | ".join(["Population", *(f"{n:,} groups" for n in given.groups)]))
    for name, population in POPULATIONS.items():
        truth, cells = population.truth(200_000), []
        for n_groups in given.groups:
            results = measure(population, n_groups, given.trials, truth)
            worst = min(results, key=lambda score: results[score][0])
            widths = f"{results['accuracy'][1]:.2f}, {results['roc_auc'][1]:.2f}"
            cells.append(f"{results[worst][0]:.1%} ({worst}) {widths}")
        print(" | ".join([name, *cells]), flush=True)


if __name__ == "__main__":
    main()
