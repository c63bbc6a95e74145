import numpy as np
import pytest
import torch

from slicewise_core.explain.importance import MOST_TRIALS, correlated_groups, rank_features
from slicewise_core.explain.log_odds import log_odds
from slicewise_core.nn.novelty import Novelty


def rank(features, weights, rows=slice(None)):
    """The ranking for a linear model with these log-odds of the class `yes`."""
    training = Novelty(features.shape[1]).to(features.device)
    training.fit(features, torch.zeros(len(features), dtype=torch.long))
    scored = []

    def logits(values):
        scored.append(len(values))
        return torch.stack([0 * values[:, 0], values @ weights.to(values)], 1)

    names = [f"f{column}" for column in range(features.shape[1])]
    return rank_features(logits, features[rows], training, names, ["no", "yes"]), sum(scored)


@pytest.fixture
def features(device):
    """Ten near-copies of one signal, the last five negated; three signals; and a constant."""
    torch.manual_seed(0)
    copies = torch.randn(300, 1) * torch.tensor([1] * 5 + [-1] * 5) + 0.1 * torch.randn(300, 10)
    return (torch.cat([copies, torch.randn(300, 3), torch.zeros(300, 1)], 1) + 5).to(device)


WEIGHTS = torch.tensor([0.1] * 5 + [-0.1] * 5 + [0.5, -0.2, 0, 3])


def test_correlated_features_count_together(features):
    table, _ = rank(features, WEIGHTS)
    assert set(table["feature"][:10]) == {f"f{column}" for column in range(10)}
    assert table["feature"][10:12].tolist() == ["f10", "f11"]
    assert table["group"].tolist() == [1] * 10 + [2, 3, 4, 5]

    terms = (features - features.mean(0)).cpu() * WEIGHTS
    together = terms[:, :10].sum(1).abs().mean().item()
    assert table["importance"][0] == pytest.approx(together, abs=1e-4)
    table = table.set_index("feature").loc[[f"f{column}" for column in range(14)]]
    np.testing.assert_allclose(table["alone"], terms.abs().mean(0), atol=1e-4)
    assert table["high_favours"].tolist() == ["yes"] * 5 + ["no"] * 5 + ["yes", "no", "", ""]


def test_one_slice_is_enough(features):
    table, _ = rank(features, WEIGHTS, rows=[3])
    expected = 0.5 * (features[3, 10] - features[:, 10].mean()).abs().item()
    assert table.set_index("feature")["importance"]["f10"] == pytest.approx(expected, abs=1e-4)


def test_thousands_of_columns_take_bounded_work_and_the_used_one_leads():
    torch.manual_seed(0)
    weights = torch.zeros(3000)
    weights[2777] = 1
    table, scored = rank(torch.randn(200, 3000), weights)
    assert table["feature"][0] == "f2777"
    assert len(table) == 3000 and table["alone"].count() == MOST_TRIALS
    assert scored < 40_000


def test_groups_are_numbered_without_gaps():
    loadings = np.random.default_rng(0).normal(0, 0.15, (2500, 32))
    assert set(correlated_groups(loadings)) == set(range(MOST_TRIALS))


def test_log_odds_do_not_saturate():
    logits = torch.tensor([[1.0, 2, 0], [200, 0, -torch.inf]])
    expected = [logits[0].softmax(0)[1].logit(), 200]
    np.testing.assert_allclose(log_odds(logits, torch.tensor([1, 0])), expected, rtol=1e-5)
