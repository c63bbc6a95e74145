"""Measuring outlines, cleaning them up, and reading masks of several labels."""

import nibabel
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy import ndimage

from datamodules.masks import MaskStore
from slicewise_core.data.slices import SliceSet
from slicewise_core.data.stacks import stream_stacks
from slicewise_core.errors import SlicewiseError
from slicewise_core.evaluation.overlap import score_outlines
from slicewise_core.nn.patches import random_patches
from slicewise_core.segmentation.chains import strongest_chain
from slicewise_core.segmentation.outlines import hausdorff_95
from slicewise_core.segmentation.pieces import drop_small_pieces


def blobs(seed):
    return ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(8, 20, 24)), 1.5) > 0.08


@pytest.mark.parametrize("seed", range(3))
def test_hausdorff_agrees_with_distance_transforms(seed):
    one, other, spacing = blobs(seed), blobs(seed + 9), (4.0, 1.0, 0.5)
    edges = [mask ^ ndimage.binary_erosion(mask) for mask in (one, other)]
    distances = [ndimage.distance_transform_edt(~a, spacing)[b] for a, b in (edges, edges[::-1])]
    expected = max(np.percentile(each, 95) for each in distances)
    assert hausdorff_95(one, other, spacing) == pytest.approx(expected)
    assert hausdorff_95(one & False, other, spacing) == np.inf


@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_small_pieces_go_as_scipy_finds_them(share, device):
    volumes = np.stack([blobs(0), blobs(1), blobs(2) & False])
    kept = drop_small_pieces(torch.from_numpy(volumes).to(device), share).cpu().numpy()
    for volume, found in zip(volumes, kept, strict=True):
        numbers, _ = ndimage.label(volume, np.ones((3, 3, 3)))
        sizes = np.bincount(numbers.ravel(), volume.ravel())
        np.testing.assert_array_equal(found, volume & (sizes >= share * sizes.max())[numbers])


def test_empty_slices_and_healthy_patients_never_count_as_a_dice_of_one():
    rows = [("a", 4, 4, 2), ("a", 0, 0, 0), ("a", 2, 0, 0), ("b", 0, 5, 0), ("c", 0, 0, 0)]
    table = pd.DataFrame(rows, columns=["subject", "area", "true_area", "overlap"])
    names = dict.fromkeys(("group", "block", "scan"), table["subject"])
    scores = score_outlines(table.assign(**names, voxel_ml=0.5, hd95=1.0, hd95_unit="mm"))
    assert (scores["dice"], scores["slice_dice"]) == pytest.approx((0.4 / 2, 0.5 / 2))
    assert (scores["marked_share"], scores["volume_error_ml"]) == pytest.approx((1 / 3, 1.75))
    assert (scores["n_missed"], scores["n_lesion_free_subjects"]) == (1, 1)


@pytest.mark.parametrize("count", [10, 60])
def test_a_volume_keeps_its_strongest_chain_and_thin_slices_bridge_a_gap(count, device):
    masks = torch.zeros(count, 8, 8, dtype=torch.bool, device=device)
    masks[[2, 3, 4, 6], :3, :3] = masks[[0, 5, 9], 4:, 4:] = True
    kept = strongest_chain(masks, masks.sum((1, 2)).float(), 0.4)
    assert kept[:, 0, 0].nonzero().flatten().tolist() == [2, 3, 4, 5, 6][: 3 if count == 10 else 5]
    assert not kept[:, 4:].any()
    assert not strongest_chain(masks[4:], masks[4:].sum((1, 2)).float(), 0.4)[:, 4:].any()


def test_a_patch_keeps_image_and_mask_together_and_mostly_holds_the_lesion(device):
    torch.manual_seed(0)
    masks = torch.zeros(200, 1, 64, 48, dtype=torch.uint8, device=device)
    masks[..., 55:58, 2:5] = 1
    images, cut = random_patches(masks.repeat(1, 2, 1, 1) * 7, masks, 16)
    assert images.shape == (200, 2, 16, 16) and images.equal(7 * cut.expand_as(images))
    assert 0.7 < cut.flatten(1).amax(1).float().mean() < 0.9


def pictures(folder, masks):
    for number, mask in enumerate(masks):
        scan = np.random.default_rng(number).integers(256, size=(32, 32), dtype=np.uint8)
        Image.fromarray(scan).save(folder / f"{number}.png")
        Image.fromarray(np.resize(np.uint8(mask), (32, 32))).save(folder / f"m{number}.png")
    rows = "".join(f"{number}.png,m{number}.png\n" for number in range(len(masks)))
    (folder / "list.csv").write_text(f"path,mask\n{rows}")
    return SliceSet.open(folder / "list.csv", labelled=False)


@pytest.mark.parametrize(
    ("masks", "labels", "outputs"),
    [
        ([[0, 255], [0, 1]], [1], [[0, 1], [0, 1]]),
        ([[0, 4], [2, 4]], [2, 4], [[0, 2], [1, 2]]),
        ([[1, 255], [0, 1]], [1, 255], [[1, 2], [0, 1]]),
    ],
)
def test_labels_are_the_masks_values_unless_they_only_say_inside(masks, labels, outputs, tmp_path):
    store = MaskStore(pictures(tmp_path, masks), 32, merge_labels=False)
    assert store.labels == labels
    assert store.take(store.neighbours(1))[1][:, 0, :2].tolist() == outputs


def test_soft_masks_are_learned_only_as_one_label(tmp_path):
    slices = pictures(tmp_path, [range(256)])
    with pytest.raises(SlicewiseError, match="merge_labels"):
        MaskStore(slices, 32, merge_labels=False)
    assert MaskStore(slices, 32, merge_labels=True).labels == [1]


@pytest.mark.parametrize("form", ["plain", "float", "one-hot", "nested"])
def test_layers_give_the_same_labels_as_a_plain_mask(form, tmp_path):
    labels = np.zeros((8, 9, 7), np.uint8)
    labels[2:6, 2:7, 2:5], labels[3:5, 3:5, 3] = 1, 2
    layers = {"one-hot": np.eye(3)[labels], "nested": np.stack([labels > 0, labels > 1], -1) * 1.0}
    mask = layers.get(form, labels.astype("f4") if form == "float" else labels)
    for name, values in (("scan", labels * 100), ("mask", mask)):
        nibabel.save(nibabel.Nifti1Image(values, np.eye(4)), tmp_path / f"{name}.nii")
    (tmp_path / "list.csv").write_text("path,mask\nscan.nii,mask.nii\n")
    (stack,) = stream_stacks(SliceSet.open(tmp_path / "list.csv", labelled=False))
    np.testing.assert_array_equal(stack.labels, stack.pixels[:, 0] // 127)
