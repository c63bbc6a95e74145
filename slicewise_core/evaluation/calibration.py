"""Measuring whether probabilities mean what they say."""

from typing import NamedTuple

import numpy as np
import torch

BINS = 15


class Reliability(NamedTuple):
    """The mean confidence, accuracy and size of each confidence bin that is not empty."""

    confidence: np.ndarray
    accuracy: np.ndarray
    size: np.ndarray


def confidence_bins(confidence: np.ndarray) -> np.ndarray:
    """Number each confidence by its bin among `BINS` of equal width."""
    return np.digitize(confidence, torch.linspace(0, 1, BINS + 1, dtype=torch.float64)[1:-1])


def reliability_bins(confidence: np.ndarray, correct: np.ndarray) -> Reliability:
    _, bins, sizes = np.unique(confidence_bins(confidence), return_inverse=True, return_counts=True)
    return Reliability(
        np.bincount(bins, confidence) / sizes, np.bincount(bins, correct) / sizes, sizes
    )


def expected_calibration_error(confidence: np.ndarray, correct: np.ndarray) -> float:
    """The gap between confidence and accuracy in each bin, averaged by the bins' sizes."""
    from torchmetrics.functional.classification import binary_calibration_error

    # torchmetrics would give a confidence of exactly 1 a bin of its own.
    below_one = torch.tensor(confidence, dtype=torch.float64).clamp(max=np.nextafter(1, 0))
    return binary_calibration_error(below_one, torch.tensor(correct).long(), n_bins=BINS).item()


def coverage_curve(confidence: np.ndarray, correct: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The share kept, ascending, and its accuracy, for every threshold on confidence.

    Equally sure slices are kept or set aside together, so the order of the rows plays no part.
    """
    _, levels, sizes = np.unique(-confidence, return_inverse=True, return_counts=True)
    kept = sizes.cumsum()
    return kept / len(confidence), np.bincount(levels, correct).cumsum() / kept
