import pytest
import torch
from skimage.measure import label, regionprops

from slicewise_core.nn.augmentation import Augmentation


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def discs(height, width, device="cpu"):
    rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    disc = (rows - 20) ** 2 + (columns - 24) ** 2 < 64
    return disc.expand(32, 1, -1, -1).to(device)


def test_a_flip_alone_mirrors_about_half_and_changes_nothing_else(device):
    images = torch.rand(64, 2, 12, 20, device=device)
    changed, _ = Augmentation(strength=0)(images)
    same, mirrored = ((changed - x).abs().amax((1, 2, 3)) < 1e-5 for x in (images, images.flip(-1)))
    assert (same ^ mirrored).all() and 16 < mirrored.sum() < 48


@pytest.mark.parametrize("size", [None, 40])
def test_masks_move_with_their_images_and_keep_their_labels(size, device):
    masks = discs(48, 64, device).to(torch.uint8) * 3
    images, moved = Augmentation(strength=2)(masks / 3, masks, size)
    assert moved.dtype == torch.uint8 and moved.unique().tolist() == [0, 3]
    assert len(moved.unique(dim=0)) > 10
    assert ((images > 0.5) != (moved > 0)).sum() < 0.05 * (moved > 0).sum()


def test_a_disc_stays_round_in_a_frame_that_is_not_square():
    _, moved = Augmentation(strength=3)(torch.zeros(32, 1, 48, 96), discs(48, 96))
    shapes = [regionprops(label(each[0].numpy()))[0] for each in moved]
    assert max(each.axis_major_length / each.axis_minor_length for each in shapes) < 1.12


def test_neighbours_change_alike_and_a_missing_sequence_stays_blank(device):
    images = torch.zeros(64, 4, 16, 16, device=device)
    images[:, :2] = 0.3
    changed, _ = Augmentation(False, 0, scanner=1, sequence_dropout=0.5, depth=2)(images)
    assert not changed[:, 2:].any() and changed[:, :2].amax((1, 2, 3)).all()
    assert changed.min() >= 0 and changed.max() <= 1
    means = changed.mean((2, 3))
    assert (means[:, 0] - means[:, 1]).abs().max() < 0.01 < means[:, 0].std()
