"""Extractors of whole volumes, from files to predictions."""

import nibabel
import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import Trainer
from sklearn.linear_model import LogisticRegression

import slicewise
from datamodules import SliceDataModule
from lightning_modules import EstimatorHead
from slicewise_core.data.options import ReadOptions, View
from slicewise_core.data.phantoms import draw_subject, write_phantoms
from slicewise_core.data.slices import SliceSet
from slicewise_core.errors import SlicewiseError
from slicewise_core.features.radiomics import Radiomics3D

AFFINE = np.diag([0.8, 1.1, 1.5, 1])
WHOLE = ReadOptions(volumes=True)
QUICK = ("--model.extractor.levels", 0)


def save(values, path, orientation=((0, 1), (1, 1), (2, 1))):
    image = nibabel.Nifti1Image(values.T.astype(np.int16), AFFINE)
    nibabel.save(image.as_reoriented(np.array(orientation)), path)


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    """20 subjects with two sequences, but for the first, and a mask whose size gives the class."""
    folder, rng, rows = tmp_path_factory.mktemp("volumes"), np.random.default_rng(0), []
    for number in range(20):
        head = draw_subject("tumour", 6, 32, rng)
        mask = np.zeros_like(head)
        mask[1:5, 10 : 14 + 8 * (number % 2), 12:20] = 1
        save(mask, folder / f"{number}-mask.nii")
        for sequence, values in [("t1", head), ("flair", head // 2 + 40 * mask)][: number + 1]:
            save(values, folder / (path := f"{number}-{sequence}.nii"))
            label = ("small", "large")[number % 2]
            rows.append((path, label, f"s{number}", sequence, f"{number}-mask.nii"))
    table = pd.DataFrame(rows, columns=["path", "label", "subject", "sequence", "mask"])
    table.to_csv(folder / "manifest.csv", index=False)
    return folder / "manifest.csv"


@pytest.mark.parametrize("orientation", [((0, -1), (1, -1), (2, 1)), ((2, 1), (0, -1), (1, 1))])
@pytest.mark.parametrize("plane", ["axial", "sagittal"])
def test_a_volume_comes_turned_one_way_or_as_it_is_stored(orientation, plane, tmp_path):
    values = np.random.default_rng(0).integers(0, 999, (7, 9, 8))
    save(values, path := tmp_path / "scan.nii", orientation)
    slices = SliceSet.open(path, options=ReadOptions(plane, volumes=True), labelled=False)
    file = nibabel.load(path)
    for stored, expected, spacing in [
        (False, values, (1.5, 1.1, 0.8)),
        (True, file.get_fdata().T, file.header.get_zooms()[::-1]),
    ]:
        view = View(None, raw=True, volumes=True, stored_axes=stored)
        (batch,) = slices.batches(view)
        np.testing.assert_array_equal(batch.pixels, expected[None, None])
        np.testing.assert_allclose(slices.spacing(view), [spacing], rtol=1e-6)


def test_features_has_a_row_per_study_in_millimetres(manifest):
    table = slicewise.features("radiomics-3d", manifest).set_index("subject")
    assert len(table) == 20 and table.filter(regex="^t1_").shape[1] == 851
    assert table.loc["s1", "flair_original_shape_VoxelVolume"] == pytest.approx(384 * 1.32)
    assert table.filter(regex="^flair_").loc["s0"].isna().all()


def test_slices_are_measured_in_millimetres_unless_the_config_is_older(manifest):
    older = {"model": {"extractor": {"class_path": "slicewise_core.features.radiomics.Radiomics"}}}
    older = {
        "model": {"class_path": "lightning_modules.EstimatorHead", "init_args": older["model"]}
    }
    for config, pixel in [("radiomics-svm", 0.88), (older, 1)]:
        table = slicewise.features(config, manifest, settings={"data.sequences": ["t1"]})
        assert table["original_shape2D_PixelSurface"].max() == pytest.approx(96 * pixel)


def test_a_fit_says_once_that_pictures_are_measured_in_pixels(run, tmp_path):
    source = write_phantoms(tmp_path, subjects=6, slices=1, size=32, classes=["normal", "tumour"])
    options = ("--data.source", source, "--out", tmp_path / "run")
    status, printed = run("fit", "--config", "radiomics-svm-paper", *QUICK, *options)
    assert status == 0 and printed.count("Lengths are in pixels") == 1


def test_the_commands_count_each_volume_once(manifest, run, tmp_path):
    data = ("--data.source", manifest)
    for command in ("fit", "crossval"):
        status, printed = run(
            command, "--config", "radiomics-3d", *QUICK, *data, "--out", tmp_path / command
        )
        assert status == 0 and "20 whole volumes" in printed
    scored = pd.read_csv(tmp_path / "crossval/predictions.csv")
    assert len(scored) == 20 and (scored["prediction"] == scored["label"]).mean() > 0.9

    model = ("--ckpt_path", tmp_path / "fit/model.ckpt")
    assert run("predict", *model, *data, "--out", tmp_path / "new.csv")[0] == 0
    assert len(pd.read_csv(tmp_path / "new.csv")) == 20
    status, printed = run("explain", *model, *data, "--out", tmp_path / "maps")
    assert status == 0 and "no heat maps" in printed
    assert len(pd.read_csv(tmp_path / "maps/feature_ranking.csv")) > 100


def test_a_plain_trainer_reads_volumes_because_the_view_asks(manifest, tmp_path):
    trainer = Trainer(max_epochs=1, accelerator="cpu", logger=False, default_root_dir=tmp_path)
    recipe = EstimatorHead(Radiomics3D(levels=0), [LogisticRegression(max_iter=1000)])
    trainer.fit(recipe, datamodule=(data := SliceDataModule(manifest)))
    assert len(data.slices) == 20
    assert len(torch.cat(trainer.predict(recipe, datamodule=SliceDataModule(manifest)))) == 20

    opened = SliceDataModule(manifest)
    assert len(opened.slices) == 120
    with pytest.raises(SlicewiseError, match=r"read\.volumes true"):
        trainer.fit(recipe, datamodule=opened)


def test_what_is_not_a_whole_volume_is_refused(manifest, tmp_path):
    pictures = write_phantoms(tmp_path, subjects=1, slices=1, size=32)
    with pytest.raises(SlicewiseError, match="only single slices"):
        slicewise.features("radiomics-3d", pictures)
    with pytest.raises(SlicewiseError, match="measured whole"):
        slicewise.features("radiomics-3d", manifest, settings={"data.read.slices": "2:4"})

    first, second = (manifest.with_name(f"{number}-t1.nii") for number in (0, 1))
    rows = [f"{first},a,0", f"{first},b,1", f"{second},a,", "normal/normal-000_0.png,a,"]
    pictures.write_text("\n".join(["path,label,slice", *rows]))
    slices = SliceSet.open(pictures, options=WHOLE, on_bad="skip")
    assert len(slices) == 1
    assert [reason.split(",")[0] for _, reason in slices.failures] == [
        "its slices differ in label",
        "it is one slice",
    ]
