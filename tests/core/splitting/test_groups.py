import io
import json

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from sklearn.metrics import adjusted_rand_score
from torch._subclasses.fake_tensor import FakeTensorMode

from slicewise_core.data.phantoms import write_phantoms
from slicewise_core.data.slices import SliceSet
from slicewise_core.splitting import linking
from slicewise_core.splitting.fingerprints import agree, interior, textures
from slicewise_core.splitting.groups import assign_groups
from slicewise_core.splitting.matching.nearest import nearest
from tests.core.splitting.heads import CPU, X, Y, augment, cohort, group, scan


def as_jpeg(image):
    content = io.BytesIO()
    image.save(content, format="JPEG", quality=50)
    return Image.open(content)


EDITS = {
    "identical": lambda image: image,
    "jpeg": as_jpeg,
    "resized": lambda image: image.resize((150, 80)),
    "mirrored": ImageOps.mirror,
    "flipped": ImageOps.flip,
    "turned": lambda image: image.rotate(180),
    "clipped": lambda image: image.point(lambda level: min(1.5 * level, 255)),
    "lifted": lambda image: image.point(lambda level: min(level + 60, 255)),
}


def edited(pixels, name):
    return np.asarray(EDITS[name](Image.fromarray(pixels)))


@pytest.mark.parametrize(("patients", "count", "step"), [(12, 6, 1), (5, 32, 1), (20, 4, 2)])
def test_neighbours_give_the_patient_away(patients, count, step, device):
    images, truth = cohort(patients, count, step)
    grouping = group(images, device=device)
    assert adjusted_rand_score(truth, grouping.groups) == 1
    assert json.loads(json.dumps(grouping.summary))["inferred_groups"] == patients


def test_a_missing_slice_does_not_cut_a_patient():
    images, truth = cohort(10, 9)
    kept = [row for row in range(len(images)) if row % 9 != 4]
    assert adjusted_rand_score(truth[kept], group([images[row] for row in kept]).groups) == 1


def test_a_scan_and_a_hint_stay_whole_and_are_no_ids():
    slices = SliceSet.from_arrays(cohort(6, 1)[0])
    slices.table["subject"] = ["", "", "", "", "007", "7"]
    slices.table["scan"] = ["a", "a", "", "", "", ""]
    slices.table["hint"] = ["", "a", "a", "", "7", "7"]
    grouping = assign_groups(slices, CPU)
    assert adjusted_rand_score([0, 0, 0, 1, 2, 2], grouping.groups) == 1
    assert grouping.groups[0].startswith("inferred-")
    assert grouping.summary["known_subjects"] == 2


def test_unrelated_slices_stay_apart():
    assert group(cohort(60, 1)[0]).summary["groups"] >= 55


def test_order_autocast_and_deterministic_mode_change_nothing(device):
    images, _ = cohort(8, 5)
    images += [edited(images[3], "jpeg"), images[7]]
    expected = group(images, device=device)
    order = np.random.default_rng(0).permutation(len(images))
    torch.use_deterministic_algorithms(True)
    try:
        with torch.autocast(device.type, dtype=torch.bfloat16):
            shuffled = group([images[row] for row in order], device=device)
    finally:
        torch.use_deterministic_algorithms(False)
    assert shuffled.groups.tolist() == expected.groups[order].tolist()
    assert shuffled.blocks.tolist() == expected.blocks[order].tolist()
    assert shuffled.copies.tolist() == expected.copies[order].tolist()


@pytest.mark.parametrize("edit", EDITS)
def test_a_copy_joins_two_subjects_and_likeness_does_not(edit, device):
    images, truth = cohort(5, 2, step=2)
    grouping = group([*images, edited(images[2], edit)], [*map(str, truth), "9"], device)
    assert grouping.groups.tolist() == [*map(str, truth), "1"]
    assert grouping.copies[-1] == grouping.copies[2]
    assert grouping.summary["distinct_images"] == len(images)
    assert grouping.summary["merged_subjects"] == 2


@pytest.mark.parametrize("seed", range(2))
def test_augmented_copies_are_found_and_strangers_are_not(seed):
    rng = np.random.default_rng(seed)
    images, truth = cohort(12, 1)
    grouping = group([augment(image, rng) for _ in range(4) for image in images])
    assert adjusted_rand_score(np.tile(truth, 4), grouping.copies) == 1


def test_many_copies_of_few_pictures_are_not_cut_like_a_chain():
    rng = np.random.default_rng(0)
    images = [augment(image, rng) for image in cohort(2, 1)[0] for _ in range(40)]
    assert adjusted_rand_score(np.repeat([0, 1], 40), group(images).copies) == 1


def test_an_augmented_copy_joins_two_subjects():
    images, _ = cohort(4, 1)
    copy = augment(images[1], np.random.default_rng(0))
    assert group([*images, copy], list("abcde")).groups.tolist() == list("abcdb")


def test_sequences_and_visits_of_a_head_are_one_group_and_registered_strangers_are_not(device):
    volumes = [np.stack(scan(seed, 6)) for seed in range(12)]
    inverted = np.where(volumes[0] > 0, 255 - volumes[0], 0).astype(np.uint8)
    turned = np.stack([np.asarray(Image.fromarray(image).rotate(9)) for image in volumes[1][1:]])
    slices = SliceSet.from_arrays([*volumes, inverted, turned])
    grouping = assign_groups(slices, device)
    first_rows = slices.table.drop_duplicates("scan").index
    assert adjusted_rand_score([*range(12), 0, 1], grouping.groups[first_rows]) == 1
    assert grouping.summary["known_subjects"] == 0


def test_a_second_run_reads_the_cache_and_a_new_id_is_not_ignored(tmp_path, monkeypatch):
    slices = SliceSet.open(write_phantoms(tmp_path, subjects=3, slices=4))
    first = assign_groups(slices, CPU)
    assert first.summary["distinct_images"] == len(slices)
    slices.table["subject"] = "one"
    assert set(assign_groups(slices, CPU).groups) == {"one"}

    monkeypatch.setattr(linking, "link", None)
    again = assign_groups(SliceSet.open(tmp_path / "manifest.csv"), CPU)
    assert (again.groups.tolist(), again.summary) == (first.groups.tolist(), first.summary)


def test_copies_do_not_take_the_places_of_neighbours():
    images, truth = cohort(6, 4)
    copies = [edited(image, name) for name in EDITS for image in images]
    assert adjusted_rand_score(np.tile(truth, len(EDITS)), group(copies).groups) == 1


@pytest.mark.parametrize(
    "filler",
    [0 * X, 200 * (np.hypot(X, Y) < 0.2), 100 * (X + 1)],
    ids=["black", "speck", "gradient"],
)
def test_blank_slices_weld_nobody(filler):
    images = [image for seed in range(4) for image in [*scan(seed, 2), filler.astype(np.uint8)]]
    subjects = np.repeat(list("abcd"), 3).tolist()
    assert group(images, subjects).groups.tolist() == subjects
    hidden = group(images).groups
    assert len(set(hidden[::3])) == 4
    assert not set(hidden[::3]) & set(hidden[2::3])


def test_a_crowd_of_look_alikes_is_not_copies():
    rng = np.random.default_rng(0)
    template = scan(0, 1)[0]
    images = [template + rng.normal(0, 3, template.shape) for _ in range(40)]
    assert group(images, [str(number) for number in range(40)]).summary["groups"] == 40


def test_slices_without_an_id_join_their_patient_but_never_bridge_two():
    images, truth = cohort(8, 6)
    subjects = [
        f"s{patient}" if row % 2 and patient < 6 else "" for row, patient in enumerate(truth)
    ]
    groups = group(images, subjects).groups
    assert adjusted_rand_score(truth, groups) == 1
    assert groups[0] == "s0"

    thick, _ = cohort(8, 6, step=2)
    subjects = ["a", "", "", "", "", "b", *[""] * 42]
    assert set(group(thick, subjects).groups[:6]) == {"a", "b"}


@pytest.mark.parametrize("between", [1, 8], ids=["neighbours", "near-copies"])
def test_a_chain_does_not_swallow_the_set(between):
    keys = np.array(scan(0, 160 // between + 1), dtype=np.float64)
    shares = np.arange(between)[:, None, None, None] / between
    images = list(np.concatenate((1 - shares) * keys[:-1] + shares * keys[1:]))
    summary = group(images).summary
    assert summary["largest_group"] <= len(images) / 4
    assert summary["links_refused_for_size"] > 0


@pytest.mark.parametrize("count", [1, 2, 3])
def test_tiny_and_empty_sets(count):
    assert group(cohort(count, 1)[0]).summary["groups"] == count
    assert group([np.zeros((8, 8))] * count).summary["groups"] == count


def test_the_device_kernels_never_wait_for_the_host():
    with FakeTensorMode():
        prints = torch.empty(40, 1024, dtype=torch.uint8, device="cuda")
        view = textures(prints)
        assert nearest([view, view], 8)[1].shape == (40, 8)
        assert agree(prints, prints, (0.9, 0.99)).shape == (2, 40)
        assert interior(view > 0).device.type == "cuda"
