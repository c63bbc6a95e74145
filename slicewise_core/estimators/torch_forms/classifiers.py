"""The forms of linear classifiers, support vector machines, naive Bayes and perceptrons."""

import copy
from itertools import combinations
from typing import Any

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from sklearn import linear_model
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.naive_bayes import GaussianNB
from sklearn.neural_network import MLPClassifier
from sklearn.svm import SVC, LinearSVC
from torch import Tensor

from slicewise_core.estimators.kernels import InverseMultiquadricSVC
from slicewise_core.estimators.patients import PatientLDA
from slicewise_core.estimators.torch_forms.registry import Form, constant, form_of, no_form

_ACTIVATIONS: dict[str, Form] = {
    "identity": lambda values: values,
    "logistic": torch.sigmoid,
    "relu": lambda values: values.clamp(min=0),
    "tanh": torch.tanh,
}
_GAMMA_PROBES = 16


def to_probabilities(scores: Tensor) -> Tensor:
    """The softmax of (B, K) scores. A single column is the log-odds of the second class."""
    both = torch.cat([torch.zeros_like(scores), scores], 1) if scores.shape[1] == 1 else scores
    return both.softmax(1)


@form_of(linear_model.RidgeClassifier, linear_model.SGDClassifier, LinearSVC)
def _margins(classifier: Any) -> Form:
    if isinstance(classifier, linear_model.SGDClassifier) and hasattr(classifier, "predict_proba"):
        raise no_form(classifier, "loss")
    weights, offset = constant(np.atleast_2d(classifier.coef_).T), constant(classifier.intercept_)
    return lambda rows: rows @ weights + offset


@form_of(linear_model.LogisticRegression, LinearDiscriminantAnalysis, PatientLDA)
def _linear(classifier: Any) -> Form:
    margins = _margins(classifier)
    return lambda rows: to_probabilities(margins(rows))


@form_of(GaussianNB)
def _naive_bayes(bayes: GaussianNB) -> Form:
    means, spreads = constant(bayes.theta_), constant(2 * bayes.var_)
    base = constant(np.log(bayes.class_prior_) - np.log(bayes.var_).sum(axis=1) / 2)
    return lambda rows: (base - ((rows[:, None] - means).square() / spreads).sum(2)).softmax(1)


@form_of(MLPClassifier)
def _perceptron(network: MLPClassifier) -> Form:
    layers = list(
        zip(*(map(constant, each) for each in (network.coefs_, network.intercepts_)), strict=True)
    )

    def predict(rows: Tensor) -> Tensor:
        for weights, offset in layers[:-1]:
            rows = _ACTIVATIONS[network.activation](rows @ weights + offset)
        return to_probabilities(rows @ layers[-1][0] + layers[-1][1])

    return predict


@form_of(SVC)
def _svc(svc: SVC) -> Form:
    if hasattr(svc, "predict_proba"):
        raise no_form(svc, "probability")
    if svc.kernel not in ("linear", "poly", "rbf", "sigmoid"):
        raise no_form(svc, "kernel")
    products, gamma, decide = _products(svc), constant(_gamma(svc)), _decision(svc)
    return lambda rows: decide(_kernel(svc, products(rows), gamma))


@form_of(InverseMultiquadricSVC)
def _inverse_multiquadric(svc: InverseMultiquadricSVC) -> Form:
    distances = _squared_distances(svc.rows_[svc.svc_.support_])
    c, decide = constant(svc.c_), _decision(svc.svc_)
    return lambda rows: decide((c / (distances(rows) + c)).sqrt())


def _squared_distances(vectors: np.ndarray) -> Form:
    doubled, lengths = constant(2 * vectors.T), constant(np.square(vectors).sum(axis=1))
    return lambda rows: rows.square().sum(1, keepdim=True) - rows @ doubled + lengths


def _products(svc: SVC) -> Form:
    """What the kernel multiplies by gamma, for each row and support vector."""
    if svc.kernel == "rbf":
        return _squared_distances(svc.support_vectors_)
    vectors = constant(svc.support_vectors_.T)
    return lambda rows: rows @ vectors


def _kernel(svc: SVC, products: Tensor, gamma: Tensor) -> Tensor:
    if svc.kernel == "linear":
        return products
    if svc.kernel == "rbf":
        return (-gamma * products).exp()
    shifted = gamma * products + svc.coef0
    return shifted**svc.degree if svc.kernel == "poly" else shifted.tanh()


def _gamma(svc: SVC) -> float:
    """scikit-learn does not publish what `scale` came to, so find what gives its margins."""
    if svc.gamma != "scale" or svc.kernel == "linear":
        return 1 / svc.n_features_in_ if isinstance(svc.gamma, str) else svc.gamma
    vectors = svc.support_vectors_
    probes = vectors[:: max(len(vectors) // _GAMMA_PROBES, 1)]
    in_pairs = copy.copy(svc).set_params(decision_function_shape="ovo")
    expected = constant(in_pairs.decision_function(probes)).view(len(probes), -1)
    products, margins = _products(svc)(constant(probes)), _pair_margins(svc)

    def error(power: float) -> float:
        found = margins(_kernel(svc, products, constant(10.0**power)))
        return float((found - expected).square().sum())

    # By its definition, it lies near the same measure of the support vectors.
    powers = np.linspace(-4, 4, 161) - np.log10(vectors.shape[1] * vectors.var() or 1)
    near = min(powers, key=error)
    step = minimize_scalar(
        lambda step: error(near + step), bounds=(-0.05, 0.05), options={"xatol": 1e-12}
    )
    return 10.0 ** (near + step.x)


def _pair_margins(svc: SVC) -> Form:
    """From kernel values to a margin for each pair of classes, in libsvm's layout."""
    owners = np.repeat(np.arange(len(svc.classes_)), svc.n_support_)
    columns = [
        svc.dual_coef_[second - 1] * (owners == first) + svc.dual_coef_[first] * (owners == second)
        for first, second in combinations(range(len(svc.classes_)), 2)
    ]
    weights, offset = constant(np.transpose(columns)), constant(svc.intercept_)
    return lambda kernel: kernel @ weights + offset


def _decision(svc: SVC) -> Form:
    """From kernel values to `decision_function`: each class's wins, and its margins for a tie."""
    margins, own = _pair_margins(svc), np.eye(len(svc.classes_))
    if len(own) == 2:
        return margins
    if svc.decision_function_shape != "ovr":
        raise no_form(svc, "decision_function_shape")
    firsts, seconds = (constant(each) for each in zip(*combinations(own, 2), strict=True))

    def decide(kernel: Tensor) -> Tensor:
        pairs = margins(kernel)
        won, sums = (pairs >= 0).double(), pairs @ (firsts - seconds)
        return won @ firsts + (1 - won) @ seconds + sums / (3 * (sums.abs() + 1))

    return decide
