"""The recipe `unet`, through every command that takes it."""

import json
import shutil

import nibabel
import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import Callback, Trainer

import slicewise
from datamodules import SliceDataModule
from lightning_modules import UNet
from slicewise import SlicewiseError
from slicewise.runs.config import load_config
from slicewise_core.onnx_graph import run_onnx
from slicewise_core.specs import build

BRIEF = {"model.tuning.slices_per_epoch": 8}


def metrics_of(folder, name="metrics.json"):
    return json.loads((folder / name).read_text(encoding="utf-8"))


def labelled(manifest, target, **columns):
    """The same scans in two made-up classes."""
    table = pd.read_csv(manifest)
    for column in ("path", "mask"):
        table[column] = [str(manifest.parent / path) for path in table[column]]
    table["label"] = np.where(table["subject"].str[-1].astype(int) % 2, "odd", "even")
    table.assign(**columns).to_csv(target, index=False)
    return target


def test_a_fit_learns_each_label_with_no_classes(unet_run):
    metrics, patients = metrics_of(unet_run), pd.read_csv(unet_run / "subjects.csv")
    assert metrics["classes"] == ["1", "4"]
    assert metrics["dice"] > 0.8
    assert min(each["dice"] for each in metrics["per_label"].values()) > 0.5
    assert metrics["dice"] == pytest.approx(patients["dice"].mean(), abs=1e-4)
    split = pd.read_csv(unet_run / "split.csv")
    assert split.groupby("group")["split"].nunique().max() == 1
    assert "Worst" in (unet_run / "report.html").read_text(encoding="utf-8")


def test_segment_writes_on_the_scans_own_grid(unet_run, strangers, run, tmp_path):
    source = ("--data.source", strangers)
    status, printed = run(
        "segment", "--ckpt_path", unet_run / "model.ckpt", *source, "--out", tmp_path
    )
    assert status == 0 and "No patient that the model learned from" in printed
    volumes = pd.read_csv(tmp_path / "volumes.csv")
    assert len(volumes) == 6 and volumes["dice"].min() > 0.7
    for row in volumes.itertuples():
        ours, theirs = map(
            nibabel.load, (tmp_path / row.mask, strangers.parent / row.subject / "mask.nii.gz")
        )
        np.testing.assert_allclose(ours.affine, theirs.affine)
        assert set(np.unique(ours.get_fdata())) == {0, 1, 4}
        found, truth = ours.get_fdata() > 0, theirs.get_fdata() > 0
        assert row.millilitres == pytest.approx(found.sum() * 2 * 1.5 * 5 / 1000, abs=1e-4)
        assert row.dice == pytest.approx(
            2 * (found & truth).sum() / (found.sum() + truth.sum()), abs=1e-4
        )


def test_scores_leave_out_the_patients_that_it_learned_from(unet_run, patients, run, tmp_path):
    checkpoint, fitted = unet_run / "model.ckpt", metrics_of(unet_run)
    run(
        "segment", "--ckpt_path", checkpoint, "--data.source", patients, "--out", tmp_path / "masks"
    )
    tested = slicewise.evaluate(checkpoint, patients, out=tmp_path / "test")
    for scores in (metrics_of(tmp_path / "masks", "scores.json"), tested):
        assert scores["dice"] == pytest.approx(fitted["dice"])
        assert (scores["n_subjects"], scores["as_given"]["n_subjects"]) == (fitted["n_subjects"], 8)


def test_crossval_keeps_the_ensemble_of_its_folds(patients, tiny, tmp_path):
    settings = tiny | BRIEF | {"data.folds": 2, "model.merge_labels": True}
    metrics = slicewise.crossval("unet", patients, out=tmp_path / "run", settings=settings)
    assert (metrics["n_subjects"], list(metrics["folds"]), metrics["per_label"]) == (
        8,
        ["0", "1"],
        {},
    )
    segmenter = UNet.load_from_checkpoint(tmp_path / "run/model.ckpt").segmenter
    pixels = torch.randint(256, (2, 6, 32, 32), dtype=torch.uint8)
    votes = [segmenter.logits(pixels / 255, number).softmax(1) for number in range(2)]
    assert not votes[0].allclose(votes[1])
    torch.testing.assert_close(segmenter(pixels, quick=True), (votes[0] + votes[1]) / 2)
    assert (
        slicewise.evaluate(tmp_path / "run/model.ckpt", patients, out=tmp_path / "t")["dice"]
        is None
    )


def test_with_no_test_part_it_ends_on_the_validation_patients_too(patients, tiny, tmp_path):
    settings = tiny | BRIEF | {"data.test_fraction": 0}
    metrics = slicewise.fit("unet", patients, out=tmp_path / "run", settings=settings)
    history = pd.DataFrame(UNet.load_from_checkpoint(tmp_path / "run/model.ckpt").history)
    assert history[history[0] == "network refit"][2].tolist() == ["train_loss"]
    assert metrics["validation"] == {"dice": history[history[2] == "val_dice"][3].iloc[-1]}
    tested = slicewise.evaluate(tmp_path / "run/model.ckpt", patients, out=tmp_path / "test")
    assert tested["dice"] is None and tested["as_given"]["n_subjects"] == 8


def test_a_plain_trainer_fits_resumes_and_predicts(patients, tiny, tmp_path):
    class Save(Callback):
        def on_train_epoch_end(self, trainer, model):
            if not trainer.current_epoch:
                trainer.save_checkpoint(tmp_path / "first.ckpt")

    def fit(*callbacks, ckpt_path=None):
        torch.manual_seed(0)
        model = build(load_config("unet", settings=tiny | BRIEF)["model"])
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = Trainer(accelerator="cpu", max_epochs=2, callbacks=list(callbacks), **quiet)
        trainer.fit(model, SliceDataModule(patients), ckpt_path=ckpt_path)
        return trainer, model

    trainer, whole = fit(Save())
    _, resumed = fit(ckpt_path=tmp_path / "first.ckpt")
    torch.testing.assert_close(list(resumed.parameters()), list(whole.parameters()))
    (scores,) = trainer.test(whole, SliceDataModule(patients), verbose=False)
    assert set(scores) == {"test_loss", "test_dice"}
    assert torch.cat(trainer.predict(whole, SliceDataModule(patients))).shape == (48, 32, 32)


def test_the_exported_file_gives_the_checkpoints_probabilities(unet_run, tmp_path):
    result = slicewise.export(unet_run / "model.ckpt", out=tmp_path / "unet.onnx")
    assert result["classes"] == ["background", "1", "4"]
    pixels = torch.randint(256, (1, 6, 32, 32), dtype=torch.uint8)
    (found,) = run_onnx((tmp_path / "unet.onnx").read_bytes(), {"pixels": pixels})
    expected = UNet.load_from_checkpoint(unet_run / "model.ckpt")(pixels).detach()
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_sweep_ranks_by_dice(patients, tiny, tmp_path):
    settings = tiny | BRIEF | {"model.tuning.epochs": 1}
    sweep = tmp_path / "sweep.yaml"
    sweep.write_text("config: unet\nparameters: {model.least_piece: {values: [0, 1]}}")
    result = slicewise.sweep(sweep, patients, out=tmp_path / "out", trials=1, settings=settings)
    assert result.trials["dice"][0] == pytest.approx(result.metrics["validation"]["dice"])


def test_radiomics_keeps_its_segmenter_and_ignores_given_masks(unet_run, strangers, tmp_path):
    shutil.copytree(unet_run, tmp_path / "unet")
    settings = {
        "model.extractor.unet": str(tmp_path / "unet/model.ckpt"),
        "model.extractor.levels": 0,
    }
    source = labelled(strangers, tmp_path / "with.csv")
    metrics = slicewise.fit("radiomics-3d", source, out=tmp_path / "run", settings=settings)
    assert "as_given" not in metrics and not any("segmenter" in note for note in metrics["notes"])
    shutil.rmtree(tmp_path / "unet")
    bare = labelled(strangers, tmp_path / "without.csv", mask="")
    checkpoint = tmp_path / "run/model.ckpt"
    given, found = (
        slicewise.features(source=each, checkpoint=checkpoint, out=each.with_suffix(".parquet"))
        for each in (source, bare)
    )
    pd.testing.assert_frame_equal(given, found)
    masks = (
        nibabel.load(each).get_fdata() > 0 for each in sorted(strangers.parent.glob("*/mask*"))
    )
    volumes = [15 * mask.sum() for mask in masks]
    np.testing.assert_allclose(found["flair_original_shape_VoxelVolume"], volumes, rtol=0.4)


def test_a_segmenter_that_saw_the_test_patients_is_noticed(unet_run, patients, tmp_path):
    settings = {"model.extractor.unet": str(unet_run / "model.ckpt"), "model.extractor.levels": 0}
    source = labelled(patients, tmp_path / "list.csv")
    metrics = slicewise.crossval(
        "radiomics-3d", source, out=tmp_path / "run", settings=settings | {"data.folds": 2}
    )
    assert (metrics["n_slices"], metrics["as_given"]["n_slices"]) == (
        metrics_of(unet_run)["n_subjects"],
        8,
    )
    assert any("the segmenter's training data" in note for note in metrics["notes"])


def test_the_wrong_kind_of_input_is_named(unet_run, phantoms, tiny, tmp_path):
    with pytest.raises(SlicewiseError, match="no scan has one"):
        slicewise.fit("unet", phantoms, out=tmp_path / "run", settings=tiny)
    with pytest.raises(SlicewiseError, match="slicewise segment"):
        slicewise.load(unet_run / "model.ckpt")
