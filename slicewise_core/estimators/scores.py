"""Comparable class scores from any classifier."""

import numpy as np
from scipy.special import softmax

from slicewise_core.estimators.pipeline import Estimator

# Trees and neighbours give probabilities of exactly 0, whose logarithm no temperature can move.
FLOOR = 1e-4


def class_logits(classifier: Estimator, X: np.ndarray, n_classes: int) -> np.ndarray:
    """Give (N, n_classes) logits for labels 0..K-1, with -inf for a class that it never saw."""
    if hasattr(classifier, "predict_proba"):
        scores = np.log(classifier.predict_proba(X).astype(np.float64) + FLOOR)
    else:
        scores = classifier.decision_function(X)
        if scores.ndim == 1:
            scores = np.outer(scores, [-0.5, 0.5])
    logits = np.full((len(X), n_classes), -np.inf)
    logits[:, classifier.classes_] = scores
    return logits


def class_probabilities(classifier: Estimator, X: np.ndarray, n_classes: int) -> np.ndarray:
    """Give (N, n_classes) probabilities: the classifier's own, or the softmax of its scores."""
    if not hasattr(classifier, "predict_proba"):
        return softmax(class_logits(classifier, X, n_classes), axis=1)
    probabilities = np.zeros((len(X), n_classes))
    probabilities[:, classifier.classes_] = classifier.predict_proba(X)
    return probabilities
