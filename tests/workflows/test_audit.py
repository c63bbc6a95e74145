import json

import nibabel
import numpy as np
import pandas as pd
import pydicom
import pytest
import torch
from PIL import Image, ImageOps
from scipy.ndimage import gaussian_filter

from slicewise.workflows.audit import audit
from slicewise_core.audit import probes
from slicewise_core.audit.audit import short_audit
from slicewise_core.data.slices import SliceSet
from slicewise_core.splitting.groups import assign_groups
from slicewise_core.splitting.splits import holdout

CPU = torch.device("cpu")


def scan(seed, count=1, width=0.75):
    y, x = np.mgrid[-1:1:64j, -1:1:64j]
    texture = gaussian_filter(np.random.default_rng(seed).normal(size=(count, 64, 64)), 1.5)
    brain = (130 + 35 * texture / texture.std()).clip(0, 255)
    return (brain * (np.hypot(y / 0.9, x / width) < 1)).astype(np.uint8)


def save(folder, name, pixels):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.asarray(pixels)).save(folder / name)


def run(source, out):
    return audit(SliceSet.open(source), out, device=CPU)


def labelled(images, labels):
    slices = SliceSet.from_arrays(images)
    slices.table["label"] = list(labels)
    return slices


def test_planted_leaks_are_found_and_the_manifest_closes_them(tmp_path):
    data, out = tmp_path / "data", tmp_path / "out"
    for seed in range(24):
        part, label = "Testing" if seed < 6 else "Training", "ab"[seed % 2]
        for index, pixels in enumerate(scan(seed, 3)):
            moved = "Training" if (seed, index) == (2, 0) else part
            save(data, f"{moved}/{label}/{seed}_{index}.png", pixels)
    save(data, "Training/a/same.png", scan(0, 3)[1])
    save(data, "Training/a/mirror.png", ImageOps.mirror(Image.fromarray(scan(1, 3)[1])))
    save(data, "Training/a/black.png", np.zeros((64, 64), np.uint8))
    save(data, "Training/b/negative.png", 255 - scan(99)[0])

    result = run(data, out)
    assert json.loads((out / "audit.json").read_text(encoding="utf-8")) == result
    assert result["status"] == "leaks"
    assert "8 of 17 test slices" in result["verdict"]
    assert result["copies"] == {
        "distinct": 74,
        "identical": 1,
        "near": 1,
        "conflicting_images": 1,
        "subjects_sharing": 0,
    }
    assert result["odd"] == {"blank": 1, "bright border": 1}
    found = {
        kind: [(pair["test"]["path"], pair["train"]["path"]) for pair in pairs]
        for kind, pairs in result["offenders"]["overlap"]["split"].items()
    }
    assert found["identical"] == [("Testing/a/0_1.png", "Training/a/same.png")]
    assert found["near_copy"] == [("Testing/b/1_1.png", "Training/a/mirror.png")]
    page = (out / "report.html").read_text(encoding="utf-8")
    assert page.index(result["verdict"]) < page.index("Training/a/mirror.png")

    slices = SliceSet.open(out / "manifest.csv")
    split = holdout(
        slices, assign_groups(slices, CPU), test_fraction=0.2, val_fraction=0, grouped=True, seed=0
    )
    assert (len(slices), len(split.test), len(split.dropped)) == (76, 17, 3)
    assert not any(split.summary["crossing"].values())


def test_a_split_through_every_patient_is_left_out_of_the_manifest(tmp_path):
    for seed in range(20):
        for index, pixels in enumerate(scan(seed, 4)):
            part = "train" if index else "test"
            save(tmp_path, f"data/{part}/{'ab'[seed % 2]}/{seed}_{index}.png", pixels)
    result = run(tmp_path / "data", tmp_path / "out")
    manifest = pd.read_csv(tmp_path / "out/manifest.csv")
    assert manifest.columns.tolist() == ["path", "label", "group"]
    assert manifest["group"].nunique() == 20
    assert result["scores"]["random_split"]["accuracy"] > 0.9
    assert result["scores"]["grouped_split"]["accuracy"] < 0.7
    assert any("on a random split" in finding for finding in result["findings"])


@pytest.mark.parametrize("shortcut", ["Header", "Outline", None])
def test_only_a_planted_shortcut_is_reported(shortcut, tmp_path):
    images = [
        scan(seed, width=0.5 if seed % 2 and shortcut == "Outline" else 0.75)[0]
        for seed in range(80)
    ]
    if shortcut == "Header":
        images[1::2] = [image.repeat(2, 0).repeat(2, 1) for image in images[1::2]]
    result = audit(labelled(images, "ab" * 40), tmp_path, device=CPU)
    named = [finding.split()[0] for finding in result["findings"] if "shortcut" in finding]
    assert result["status"] == ("caution" if shortcut else "clean")
    assert named[:1] == ([shortcut] if shortcut else [])


def test_covariates_and_scanner_tags_are_scored_but_ids_and_paths_are_not(tmp_path):
    rng, sick = np.random.default_rng(0), np.arange(80) >= 40
    slices = labelled([scan(seed)[0] for seed in range(80)], np.where(sick, "b", "a"))
    ages = [f"{age:.1f}".replace(".", ",") for age in rng.normal(60 + 20 * sick, 6)]
    columns = {
        "age": ["NA", *ages[1:]],
        "sex": rng.choice(["F", "M"], 80),
        "site_id": rng.choice([1, 3, 5, 7], 80) + sick,
        "scanner_model": np.where(sick, "Trio", "Avanto"),
        "scanner_field": "1.5",
        **dict.fromkeys(["RID", "Unnamed: 0", "Scan No"], range(80)),
        "folder": np.where(sick, "b/scan.nii.gz", "a/scan.nii.gz"),
        "comment": [f"seen by {number}" for number in range(80)],
    }
    slices.covariates = pd.DataFrame(columns).astype(str)
    result = audit(slices, tmp_path, device=CPU)
    scores = result["scores"]
    found = {name: probes.is_shortcut(score) for name, score in scores["covariates"].items()}
    assert found == {"age": True, "sex": False, "site_id": True}
    assert (scores["scanner"]["columns"], scores["scanner"]["accuracy"]) == (["scanner_model"], 1)
    assert "covariates and scanner tags give the class away" in result["verdict"]
    assert "The column &#39;age&#39;" in (tmp_path / "report.html").read_text(encoding="utf-8")
    short = short_audit(slices, assign_groups(slices, CPU))
    assert short["scores"]["covariates"] == scores["covariates"]


def test_the_short_form_samples_a_large_set(monkeypatch):
    monkeypatch.setattr(probes, "MAX_SLICES", 20)
    images = [scan(seed)[0].repeat(1 + seed % 2, 0) for seed in range(40)]
    slices = labelled([*images, images[0]], "ab" * 20 + "b")
    result = json.loads(json.dumps(short_audit(slices, assign_groups(slices, CPU))))
    assert 15 <= result["scores"]["headers"]["slices"] <= 20
    assert result["findings"][0].startswith("Header shortcut")
    assert "The copies of 1 image bear conflicting labels." in result["findings"]


@pytest.mark.parametrize("labels", ["a", "aaa", "ab", "aabb", "aabbc"])
def test_tiny_sets_get_a_caution(labels, tmp_path):
    images = [scan(seed)[0] for seed in range(len(labels))]
    result = audit(labelled(images, labels), tmp_path, device=CPU)
    assert "too few classes or patients" in result["verdict"]


def test_volumes_masks_folds_and_markup_survive_the_round_trip(tmp_path):
    labels = ["<script>alert(1)</script>", "=1+1"]
    for seed in range(4):
        volume = scan(min(seed, 2), 3).T
        for name, values in ((f"{seed}.nii", volume), (f"mask{seed}.nii", volume // 128)):
            nibabel.save(nibabel.Nifti1Image(values, np.eye(4)), tmp_path / name)
    rows = [(f"{n}.nii", labels[n % 2], f"mask{n}.nii", n % 2) for n in range(4)]
    pd.DataFrame(rows, columns=["path", "label", "mask", "fold"]).to_csv(tmp_path / "in.csv")

    result = run(tmp_path / "in.csv", tmp_path / "out")
    assert result["overlap"]["fold"]["identical"] == 6
    assert "<script>" not in (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert ",=1+1" not in (tmp_path / "out/manifest.csv").read_text(encoding="utf-8")
    before, after = (
        SliceSet.open(tmp_path / name).table for name in ("in.csv", "out/manifest.csv")
    )
    kept = ["file", "slice", "label", "mask", "pixel_hash", "subject"]
    pd.testing.assert_frame_equal(after[kept], before[kept])
    assert after["subject"].eq("").all()
    assert pd.read_csv(tmp_path / "out/manifest.csv")["group"].nunique() == 3


def save_series(folder, volume, patient, sequence):
    series = pydicom.uid.generate_uid()
    for index, pixels in enumerate(volume):
        file = pydicom.Dataset()
        file.set_pixel_data(pixels, "MONOCHROME2", 8)
        file.SOPClassUID, file.Modality = pydicom.uid.MRImageStorage, "MR"
        file.PatientID, file.StudyInstanceUID = f"P{patient}", f"1.2.{patient}"
        file.SeriesInstanceUID, file.SeriesDescription = series, sequence
        file.ImageOrientationPatient, file.PixelSpacing = [1, 0, 0, 0, 1, 0], [1, 1]
        file.ImagePositionPatient = [0, 0, 5 * index]
        file.save_as(folder / f"{patient}-{sequence}-{index}.dcm", enforce_file_format=True)


@pytest.mark.parametrize("layout", ["nifti", "dicom", "dicom in one folder"])
def test_studies_of_several_sequences_read_back_as_the_same_set(tmp_path, layout):
    for patient in range(4):
        for number, sequence in enumerate(["T1", "FLAIR"]):
            folder, volume = tmp_path / "data" / "ab"[patient % 2], scan(2 * patient + number, 3)
            if layout != "dicom in one folder":
                folder = folder / f"patient{patient}" / sequence
            folder.mkdir(parents=True, exist_ok=True)
            if layout == "nifti":
                nibabel.save(nibabel.Nifti1Image(volume.T, np.eye(4)), folder / f"{sequence}.nii")
            else:
                save_series(folder, volume, patient, sequence)
    run(tmp_path / "data", tmp_path / "out")
    before, after = (SliceSet.open(tmp_path / name) for name in ("data", "out/manifest.csv"))
    assert (len(after), after.sequences) == (12, ("t1", "flair"))
    kept = ["key", "label", "subject", "study"]
    pd.testing.assert_frame_equal(after.table[kept], before.table[kept])


def test_ids_are_said_to_share_an_image_only_if_they_do():
    slices = labelled([scan(seed)[0] for seed in (0, 0, 1, 2, 3, 4)], "aaabbb")
    slices.table["subject"] = ["x", "y", "z", "007", "7", "w"]
    slices.table["hint"] = ["", "", "", "7", "7", ""]
    findings = " ".join(short_audit(slices, assign_groups(slices, CPU))["findings"])
    assert "2 subject IDs share an image" in findings and "looks the same: 2." in findings
