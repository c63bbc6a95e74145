"""Every part in docs/classical.md, and every classical recipe, is built, fitted and stored."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from sklearn.linear_model import RidgeClassifier
from sklearn.preprocessing import StandardScaler

from slicewise_core.data.phantoms import CLASSES, draw_subject
from slicewise_core.estimators.pipeline import fit_steps
from slicewise_core.estimators.scores import class_logits
from slicewise_core.estimators.storage import dumps, loads
from slicewise_core.specs import build

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

ROOT = Path(__file__).parents[3]
PAGE = (ROOT / "docs/classical.md").read_text(encoding="utf-8")
RECIPES = {"example": re.search(r"```yaml\n(.+?)```", PAGE, re.DOTALL)[1]} | {
    name: (ROOT / f"configs/{name}.yaml").read_text(encoding="utf-8")
    for name in ("alzheimer", "glcm-stacking", "glcm-stacking-forest", "glcm-stacking-paper")
}


def each_part(heading):
    section = PAGE.split(f"## {heading}\n")[1].split("\n## ")[0]
    names, specs = zip(*re.findall(r"^\| (.+) \| `(.+)` \|$", section, re.MULTILINE), strict=True)
    return pytest.mark.parametrize("spec", [yaml.safe_load(spec) for spec in specs], ids=names)


@pytest.fixture(scope="module")
def heads():
    """One slice each of 4 classes × 24 patients."""
    rng = np.random.default_rng(0)
    slices = [draw_subject(label, 1, 64, rng) for label in CLASSES for _ in range(24)]
    return torch.tensor(np.stack(slices)), np.arange(96) // 24, np.arange(96)


def held_out_accuracy(steps, X, y, groups):
    """Fit on half the patients, store the result, and score it on the others; and back."""
    half, right = np.unique(groups, return_inverse=True)[1] % 2 == 0, 0
    for train in (half, ~half):
        fitted = fit_steps(steps, X[train], y[train], groups[train], seed=0)
        logits = class_logits(fitted, X[~train], 4)
        np.testing.assert_array_equal(class_logits(loads(dumps(fitted)), X[~train], 4), logits)
        right += (logits.argmax(axis=1) == y[~train]).sum()
    return right / len(y)


def check_fit_and_storage(steps, X, y, groups):
    assert held_out_accuracy(steps, X, y, groups) > 0.4  # Chance is 0.25.


def test_noise_does_not_pass(heads):
    _, y, groups = heads
    noise = np.random.default_rng(0).normal(size=(len(y), 50))
    assert held_out_accuracy([RidgeClassifier()], noise, y, groups) < 0.4


@each_part("Extractors")
def test_extractor(spec, heads):
    slices, y, groups = heads
    X = build(spec)(slices).numpy()
    check_fit_and_storage([StandardScaler(), RidgeClassifier()], X, y, groups)


@each_part("Selection and reduction")
def test_transformer(spec, patients):
    check_fit_and_storage([StandardScaler(), build(spec), RidgeClassifier()], *patients)


@each_part("Classifiers")
def test_classifier(spec, patients):
    check_fit_and_storage([StandardScaler(), build(spec)], *patients)


@pytest.mark.parametrize("text", RECIPES.values(), ids=RECIPES)
def test_recipe_on_few_patients(text, heads):
    slices, y, groups = heads
    recipe = build(yaml.safe_load(text)["model"]["init_args"])
    check_fit_and_storage(recipe["steps"], recipe["extractor"](slices).numpy(), y, groups)
