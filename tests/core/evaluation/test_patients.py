import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch._subclasses import FakeTensorMode

from slicewise_core.evaluation.patients.attention import fit_attention
from slicewise_core.evaluation.patients.bags import labelled_bags
from slicewise_core.evaluation.patients.fusion import Patients, fit_fusion
from slicewise_core.evaluation.patients.lesions import fit_finder
from slicewise_core.evaluation.patients.pooling import choose_pooling
from slicewise_core.evaluation.subjects import voters
from slicewise_core.nn.pooling import Pooling

RULES = {
    "mean": {},
    "top-k": {"share": 0.25, "negative": 0, "offset": 0.4},
    "top-k without a negative class": {"share": 0.25},
    "attention": {"negative": 0, "projection": torch.linspace(-1, 1, 30).sin().view(5, 6)},
}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def everyone(rows):
    return torch.ones(len(rows), dtype=torch.bool)


def two_classes(odds):
    return torch.stack([1 / (1 + odds), odds / (1 + odds)], 1)


def studies(count, lesion_slices, strength, slices=20):
    """Codes in which every second study shows its class in some slices."""
    owners = torch.arange(count).repeat_interleave(slices)
    shown = (owners % 2 == 1) & (torch.arange(len(owners)) % slices < lesion_slices)
    codes = torch.randn(len(owners), 8) + 0.5 * torch.randn(count, 8)[owners]
    codes[:, 0] += strength * shown
    return codes, labelled_bags(owners, owners % 2, everyone(owners), 0), owners, shown


@pytest.mark.parametrize("name", RULES)
def test_order_repeats_and_silent_slices_change_no_verdict(name):
    pooling = Pooling(name.split()[0], temperature=1.3, **RULES[name])
    for count in (4, 7, 30):
        slices = (3 * torch.randn(count, 3)).softmax(1), torch.randn(count, 4)
        verdict, weights = pooling(*slices, everyone(slices[0]))
        assert weights.sum() == pytest.approx(1) and verdict.sum() == pytest.approx(1)
        rows = torch.randperm(5 * count) % count
        repeated, _ = pooling(*(each[rows] for each in slices), everyone(rows))
        torch.testing.assert_close(repeated, verdict)
        more = [torch.cat([each, torch.rand_like(each)]) for each in slices]
        same, weights = pooling(*more, torch.arange(2 * count) < count)
        torch.testing.assert_close(same, verdict)
        assert not weights[count:].any()


@pytest.mark.parametrize("name", RULES)
def test_pooling_stays_on_cuda(name):
    pooling = Pooling(name.split()[0], **RULES[name])
    with FakeTensorMode(allow_non_fake_inputs=True):
        slices = (torch.empty(6, width, device="cuda") for width in (3, 4))
        verdict, weights = pooling(*slices, torch.ones(6, dtype=torch.bool, device="cuda"))
    assert verdict.is_cuda and (verdict.shape, weights.shape) == ((3,), (6,))


def test_top_k_is_the_summed_odds_of_the_top_quarter_over_all_slices():
    odds = torch.tensor([0.5, 9, 0.2, 3, 1, 0.1])
    verdict, weights = Pooling("top-k", 0.25, 0)(two_classes(odds), odds, everyone(odds))
    assert verdict[1] / verdict[0] == pytest.approx((9 + 3 / 2) / 6, rel=0.01)
    assert weights.argsort(descending=True)[:2].tolist() == [1, 3]


@pytest.mark.parametrize("count", [10, 40, 160])
def test_a_small_lesion_is_found_and_healthy_slices_do_not_add_up(count):
    pooling = Pooling("top-k", 0.25, 0)
    healthy = (1.5 * torch.randn(200, count) - 4).exp()
    sick = torch.cat([healthy[:, 3:], torch.full((200, 3), 200.0)], 1)
    for odds, rate in ((healthy, 0), (sick, 1)):
        evidence = two_classes(odds.flatten()).view(200, count, 2)
        logits, _ = pooling.pool(evidence, torch.ones(200, count, dtype=torch.bool))
        assert logits.argmax(1).float().mean() == pytest.approx(rate, abs=0.02)


def test_healthy_slices_of_patients_stand_in_for_healthy_subjects():
    owners, labels = torch.tensor([0] * 5 + [1] * 2), torch.tensor([0, 2, 2, 2, 0, 1, 2])
    bags = labelled_bags(owners, labels, everyone(owners), 0)
    assert bags.labels.tolist() == [2, 2, 0] and bags.weights.tolist() == [0.5, 0.5, 1]
    assert [row[row >= 0].tolist() for row in bags.rows] == [[0, 1, 2, 3, 4], [0, 4, 2], [0, 4]]


@pytest.mark.parametrize(("lesion_slices", "strength", "kind"), [(2, 9, "top-k"), (20, 2, "mean")])
def test_validation_subjects_choose_the_rule(lesion_slices, strength, kind):
    codes, bags, *_ = studies(200, lesion_slices, strength)
    probabilities = two_classes((2 * codes[:, 0] + codes[:, 1] - strength).exp())
    pooling = choose_pooling("auto", 0, bags, probabilities)
    assert (pooling.kind, pooling.subjects) == (kind, 200)
    verdicts = pooling.calibrated(pooling.pool(probabilities[bags.rows], bags.votes)[0]).softmax(1)
    accuracy = float((verdicts.argmax(1) == bags.labels).float().mean())
    assert accuracy > 0.9 and verdicts.amax(1).mean() == pytest.approx(accuracy, abs=0.04)


def test_attention_learns_from_study_labels_and_wins_where_slices_say_nothing():
    head = Pooling("attention", 1, 0, fit_attention(*studies(40, 2, 6)[:2], 2, 0))
    codes, bags, _, shown = studies(40, 2, 6)
    logits, weights = head.pool(head.attend(codes)[bags.rows], bags.votes)
    assert roc_auc_score(bags.labels, logits[:, 1]) > 0.97
    assert shown[bags.rows.gather(1, weights.argmax(1, keepdim=True))][bags.labels == 1].all()
    undecided = torch.full((len(codes), 2), 0.5)
    assert choose_pooling("auto", 0, bags, undecided, head.attend(codes)).kind == "attention"


def test_lesion_slices_are_found_from_study_labels():
    codes, bags, owners, shown = studies(40, 3, 6)
    kept = owners % 2 == 1
    kept[fit_finder(codes, bags, owners, 1, 0).healthy_rows(codes, bags)] = False
    assert kept[shown].float().mean() > 0.95 and shown[kept].float().mean() > 0.8


@pytest.mark.parametrize("strength", [0, 1, 6], ids=["nothing", "faint", "plain"])
def test_what_every_slice_shows_is_no_lesion(strength):
    codes, bags, owners, _ = studies(40, 20, strength)
    assert fit_finder(codes, bags, owners, 1, 0) is None


def test_a_subject_needs_a_third_of_its_slices_to_be_familiar():
    owners, unfamiliar = np.repeat([0, 1, 2], 4), np.tile([False, True, True, True], 3)
    blank = np.isin(np.arange(12), [5, 8, 9, 10, 11])
    assert np.flatnonzero(voters(owners, unfamiliar, blank)).tolist() == [4]


def test_a_covariate_that_only_explains_the_images_noise_helps():
    def draw(count):
        labels, age = torch.arange(count) % 2, torch.randn(count, 1)
        atrophy = labels + age[:, 0] + 0.3 * torch.randn(count) - 0.5
        return Patients(age, labels, torch.arange(count)), torch.stack([0 * atrophy, atrophy], 1)

    fusion = fit_fusion([], 2, draw(200)[0], *draw(200))
    test, images = draw(500)
    alone, both = fusion.alone(test.inputs), fusion(images, test.inputs)
    areas = [roc_auc_score(test.labels, each.diff()) for each in (alone, images, both)]
    assert areas[0] < 0.56 and areas[1] < 0.8 and areas[2] > 0.97
