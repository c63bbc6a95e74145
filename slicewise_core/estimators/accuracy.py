"""Balanced accuracy, without scikit-learn's cost per call."""

import numpy as np


def mean_recall(hits: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Compute balanced accuracy from counts, over the classes that occur.

    Args:
        hits: (..., K) right answers per class.
        sizes: (..., K) rows per class.
    """
    occurs = sizes > 0
    classes = occurs.sum(axis=-1)
    return (hits / np.where(occurs, sizes, 1)).sum(axis=-1) / np.where(classes, classes, np.nan)


def balanced_accuracy(y: np.ndarray, predicted: np.ndarray) -> float:
    """Compute the mean recall of the classes in `y`.

    Args:
        y: True class numbers.
        predicted: Predicted class numbers.
    """
    return float(mean_recall(np.bincount(y, weights=y == predicted), np.bincount(y)))
