import math

import numpy as np
import pytest
import torch
from scipy.special import expit, rel_entr
from torch._subclasses.fake_tensor import FakeTensorMode

from slicewise_core.nn.autoencoder import Penalties, SparseAutoencoder
from slicewise_core.nn.energy import TopKEnergy, dynamic_alpha
from slicewise_core.nn.novelty import Novelty


def enhance(row, percent):
    winners = sorted(range(len(row)), key=lambda unit: -row[unit])
    winners = winners[: math.ceil(percent * len(row) / 100)]
    losers = [value for unit, value in enumerate(row) if unit not in winners]
    gain = np.mean(losers) * 100 / percent if losers else 0
    return [value + gain if unit in winners else 0 for unit, value in enumerate(row)]


@pytest.mark.parametrize("percent", [1, 7, 40, 55, 80, 100])
@pytest.mark.parametrize("width", [1, 9, 100])
def test_energy_values(percent, width, device):
    rows = np.random.default_rng(width).random((4, width))
    layer = TopKEnergy(percent / 100).eval()
    enhanced = layer(torch.tensor(rows, device=device)).cpu()
    np.testing.assert_allclose(enhanced, [enhance(row, percent) for row in rows])


def test_gradient_reaches_the_losers_through_their_mean():
    row = torch.tensor([[0.9, 0.1, 0.8, 0.3, 0.2]], dtype=torch.float64, requires_grad=True)
    layer = TopKEnergy(0.4)
    layer(row).sum().backward()
    loser = 2 * 2.5 / 3  # two winners, each gaining β times a mean of three
    np.testing.assert_allclose(row.grad[0], [1, loser, 1, loser, loser])
    assert torch.autograd.gradcheck(layer, row)


def test_alpha_travels_in_the_state_dict():
    layer = TopKEnergy(1.0)
    layer.load_state_dict(TopKEnergy(0.6).state_dict())
    assert layer.alpha == 0.6


def test_dynamic_alpha_silences_only_redundant_units_that_carry_the_input():
    inputs = torch.randn(4000, 6, generator=torch.Generator().manual_seed(0))
    half_repeated = torch.cat([inputs[:, :1].expand(-1, 3), inputs[:, 1:4]], 1)
    assert dynamic_alpha(inputs, inputs, inputs) == pytest.approx(1, abs=0.02)
    assert dynamic_alpha(inputs, half_repeated, inputs) == pytest.approx(1 - 6 / 30, abs=0.02)
    assert dynamic_alpha(inputs, half_repeated, 0 * inputs) == 1


def test_autoencoder_loss_has_each_term():
    torch.manual_seed(0)
    layer, inputs = SparseAutoencoder(6, 5, alpha=0.6).double(), torch.randn(8, 6).double()
    w, b, v, c = (each.detach().numpy() for each in layer.parameters())
    hidden = expit(inputs.numpy() @ w.T + b)
    error = np.mean(
        (np.array([enhance(row, 60) for row in hidden]) @ v.T + c - inputs.numpy()) ** 2
    )
    divergence = (rel_entr(0.1, hidden.mean(0)) + rel_entr(0.9, 1 - hidden.mean(0))).sum()
    weights = np.concatenate([w.ravel(), v.ravel()])
    penalty = 0.3 * (weights**2).sum() / 2 + 0.2 * np.abs(weights).sum() + 2 * divergence
    loss = layer.loss(inputs, Penalties(l2=0.3, l1=0.2, sparsity=2, proportion=0.1))
    assert loss.item() == pytest.approx(error + penalty / 6)


def test_layers_stay_on_cuda_without_a_host_sync():
    with FakeTensorMode(), torch.device("cuda"), torch.no_grad():
        layer, inputs = SparseAutoencoder(40, 20, alpha=0.7), torch.zeros(8, 40)
        layer.fit_code_scale(inputs)
        results = layer(inputs), layer.loss(inputs, Penalties(l1=1)), Novelty(40)(inputs)
    assert [(each.device.type, each.ndim) for each in results] == [("cuda", n) for n in (2, 0, 1)]


def test_a_code_is_rescaled_for_the_next_layer():
    torch.manual_seed(0)
    layer, inputs = SparseAutoencoder(12, 9, alpha=1), torch.randn(200, 12)
    layer.fit_code_scale(inputs)
    code = layer(inputs).detach()
    np.testing.assert_allclose(code.mean(0), 0, atol=1e-5)
    assert code.square().mean().item() == pytest.approx(1, rel=1e-4)


def test_novelty_flags_few_usual_rows_and_rows_off_their_subspace():
    torch.manual_seed(0)
    mixing = torch.randn(5, 60)
    usual = torch.randn(3000, 5) @ mixing + 0.1 * torch.randn(3000, 60)
    novelty = Novelty(60)
    novelty.fit(usual[:1000], torch.arange(1000) // 5)
    assert 0.002 < (novelty(usual[1000:]) > 1).float().mean() < 0.04
    # Each column alone looks as usual.
    assert (novelty(usual[1000:] * torch.randn(60).sign()) > 1).float().mean() > 0.95
