import io

import numpy as np
import pytest
import torch

from slicewise_core.splitting.record import merge, recognise, remember
from tests.core.splitting.heads import CPU, augment, grouped, scan


def record_of(patients, ids=True):
    """The first three slices of each patient. The last patient served validation only."""
    images = [image for seed in patients for image in scan(seed, 5)[:3]]
    subjects = np.repeat([f"00{seed}" if ids else "" for seed in patients], 3).tolist()
    rows = np.arange(len(images))
    return remember(*grouped(images, subjects), rows, rows < len(rows) - 3)


@pytest.fixture(scope="module")
def record():
    return record_of(range(8))


def ties(record, images, subjects="", **options):
    return recognise(record, *grouped(images, subjects), CPU, **options).tolist()


def test_copies_subjects_and_neighbours_are_told_from_strangers(record):
    turned = augment(scan(1, 5)[0], np.random.default_rng(0))
    images = [scan(0, 5)[0], turned, scan(50, 1)[0], *scan(3, 5)[3:], *scan(51, 2), 0 * turned]
    subjects = ["", "", "2", "", "", "", "", ""]
    expected = ["copy", "copy", "subject", "patient", "patient", "", "", ""]
    assert ties(record, images, subjects) == expected


def test_a_patient_under_another_id_is_recognised(record):
    assert ties(record, scan(3, 5)[3:], "other") == ["patient"] * 2


def test_validation_slices_can_be_left_out(record):
    images = [scan(7, 5)[0], scan(0, 5)[0]]
    assert ties(record, images, ["007", ""], count_validation=False) == ["", "copy"]
    assert ties(record, images) == ["copy", "copy"]


def test_a_record_loads_safely_and_holds_no_id(record):
    file = io.BytesIO()
    torch.save(record, file)
    file.seek(0)
    loaded = torch.load(file, weights_only=True)
    assert not {"003", "3"} & set(loaded["subjects"])
    assert ties(loaded, scan(60, 1), "003") == ["subject"]


def test_records_merge_also_with_one_of_the_first_release(record):
    old = record_of(range(20, 24), ids=False)
    old = {name: old[name] for name in ("fingerprints", "hashes", "fitted")}
    images = [scan(20, 5)[0][:, ::-1], scan(21, 5)[3], scan(60, 1)[0], scan(61, 1)[0]]
    subjects = ["", "", "001", "0030"]
    assert ties(old, images, subjects) == ["copy", "patient", "", ""]
    merged = merge(merge(old, record), record_of([30, 31]))
    assert ties(merged, images, subjects) == ["copy", "patient", "subject", "subject"]


def test_a_volume_is_recognised_by_another_sequence():
    volumes = [np.stack(scan(seed, 6)) for seed in range(8)]
    record = remember(*grouped(volumes), np.arange(48), np.ones(48, bool))
    inverted = np.where(volumes[0] > 0, 255 - volumes[0], 0).astype(np.uint8)
    assert ties(record, [inverted, np.stack(scan(40, 6))]) == ["patient"] * 6 + [""] * 6
