import numpy as np
import pytest
import torch
from scipy.optimize import minimize_scalar
from sklearn.calibration import calibration_curve
from torch.nn.functional import cross_entropy, one_hot

from slicewise_core.errors import SlicewiseError
from slicewise_core.evaluation.calibration import (
    BINS,
    coverage_curve,
    expected_calibration_error,
    fit_temperature,
    reliability_bins,
)


def calibrated(rows=500, classes=4):
    generator = torch.Generator().manual_seed(0)
    logits = 3 * torch.randn(rows, classes, generator=generator, dtype=torch.float64)
    return logits, logits.softmax(dim=1).multinomial(1, generator=generator)[:, 0]


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_the_temperature_minimises_log_loss_at_any_scale(classes, scale, device):
    logits, labels = calibrated(classes=classes)
    best = minimize_scalar(lambda t: cross_entropy(logits / t, labels).item(), bounds=(0.1, 10)).x
    scores = (scale * (logits + 7)).float().to(device).requires_grad_()
    assert fit_temperature(scores, labels.to(device)) / scale == pytest.approx(best, rel=1e-3)


@pytest.mark.parametrize("rows", [1, 8, 300])
def test_no_mistakes_do_not_give_certainty(rows):
    scores, _ = calibrated(rows)
    probabilities = (scores / fit_temperature(scores, scores.argmax(dim=1))).softmax(dim=1)
    assert probabilities.amax(dim=1).mean().item() == pytest.approx((rows + 1) / (rows + 2))


def test_useless_scores_become_flat_but_keep_their_order():
    scores = calibrated()[0].float()
    probabilities = (scores / fit_temperature(scores, scores.argmin(dim=1))).softmax(dim=1)
    assert probabilities.max() < 0.27
    assert torch.equal(probabilities.argmax(dim=1), scores.argmax(dim=1))


def test_rows_that_no_temperature_can_change_are_ignored():
    logits, labels = calibrated()
    certain = one_hot(torch.tensor([0, 1]), 4).log()
    half_ruled_out = torch.tensor([[0.0, 0.5, 0.5, 0.0]]).log()
    scores = torch.cat([logits, certain, half_ruled_out, half_ruled_out])
    temperature = fit_temperature(scores, torch.cat([labels, torch.tensor([0, 2, 0, 1])]))
    assert temperature == pytest.approx(fit_temperature(logits, labels))
    assert fit_temperature(certain, torch.tensor([0, 2])) == 1
    assert fit_temperature(torch.zeros(2, 3), torch.tensor([0, 2])) == 1
    assert fit_temperature(logits[:0], labels[:0]) == 1


def test_scores_that_are_not_numbers_are_refused():
    with pytest.raises(SlicewiseError, match="not numbers"):
        fit_temperature(torch.tensor([[0.0, torch.nan]]), torch.tensor([0]))


def test_bins_and_error_match_scikit_learn():
    rng = np.random.default_rng(0)
    confidence = rng.uniform(0.4, 1.1, 400).clip(max=1)
    correct = (rng.random(400) < 0.8) | (confidence > 0.94)
    correct[np.argmax(confidence)] = False
    accuracy, mean_confidence = calibration_curve(correct, confidence, n_bins=BINS)
    sizes = np.histogram(confidence, BINS, (0, 1))[0]
    sizes = sizes[sizes > 0]
    np.testing.assert_allclose(
        reliability_bins(confidence, correct), [mean_confidence, accuracy, sizes]
    )
    expected = np.average(np.abs(accuracy - mean_confidence), weights=sizes)
    assert expected_calibration_error(confidence, correct) == pytest.approx(expected)


def test_coverage_keeps_equally_sure_slices_together():
    kept, accuracy = coverage_curve(np.array([0.7, 0.9, 0.5, 0.7]), np.array([1, 1, 0, 0]) == 1)
    assert kept.tolist() == [0.25, 0.75, 1]
    assert accuracy.tolist() == pytest.approx([1, 2 / 3, 0.5])
