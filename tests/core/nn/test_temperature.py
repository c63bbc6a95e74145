import pytest
import torch
from scipy.optimize import minimize_scalar
from torch.nn.functional import cross_entropy, one_hot

from slicewise_core.errors import SlicewiseError
from slicewise_core.nn.temperature import fit_temperature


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


def test_leads_that_are_only_rounding_set_no_temperature():
    assert fit_temperature(torch.tensor([[-1e-39, 1e-39]]), torch.tensor([1])) == 1
