import numpy as np
import pytest
import torch
from sklearn.metrics import pair_confusion_matrix

from slicewise_core.data.phantoms import draw_subject
from slicewise_core.splitting.blocks import join_look_alikes
from tests.core.splitting.heads import group


def precision_and_recall(truth, found):
    (_, false), (missed, right) = pair_confusion_matrix(truth, found)
    return right / max(right + false, 1), right / (right + missed)


@pytest.fixture(scope="module")
def far_apart():
    """Three slices of each of 40 heads, too far apart to be neighbours."""
    rng = np.random.default_rng(0)
    images = [image for _ in range(40) for image in draw_subject("tumour", 24, 64, rng)[11::6]]
    return images, np.repeat(np.arange(40), 3)


def test_blocks_hold_slices_of_a_patient_that_groups_miss(far_apart, device):
    images, truth = far_apart
    grouping = group(images, device=device)
    precision, recall = precision_and_recall(truth, grouping.blocks)
    assert recall > precision_and_recall(truth, grouping.groups)[1] + 0.1
    assert precision > 0.3
    assert precision_and_recall(grouping.groups, grouping.blocks)[1] == 1
    assert grouping.summary["largest_block"] <= len(images) / 10


def test_a_known_subject_keeps_a_block_of_its_own(far_apart):
    images, truth = far_apart
    subjects = np.array([f"s{patient}" if patient % 2 else "" for patient in truth], dtype=object)
    grouping = group(images, subjects)
    assert (grouping.blocks == grouping.groups)[subjects != ""].all()


@pytest.mark.parametrize("seed", range(3))
def test_unrelated_rows_mostly_stay_apart(seed):
    measurements = torch.randn(300, 400, generator=torch.Generator().manual_seed(seed))
    assert len(join_look_alikes(measurements, np.arange(300), np.zeros(300, bool))) < 60


def test_rows_of_one_group_or_of_equal_values_join_nothing():
    unknown = np.zeros(50, bool)
    assert len(join_look_alikes(torch.randn(50, 30), np.zeros(50), unknown)) == 0
    assert len(join_look_alikes(torch.zeros(50, 30), np.arange(50), unknown)) == 0
