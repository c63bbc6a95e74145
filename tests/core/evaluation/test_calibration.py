import numpy as np
import pytest
import torch
from sklearn.calibration import calibration_curve

from slicewise_core.evaluation.calibration import (
    BINS,
    coverage_curve,
    expected_calibration_error,
    reliability_bins,
)


def calibrated(rows=500, classes=4):
    generator = torch.Generator().manual_seed(0)
    logits = 3 * torch.randn(rows, classes, generator=generator, dtype=torch.float64)
    return logits, logits.softmax(dim=1).multinomial(1, generator=generator)[:, 0]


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
