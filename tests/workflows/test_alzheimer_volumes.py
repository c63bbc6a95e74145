"""`alzheimer` takes whole volumes where it can, and slices where it cannot."""

import logging

import numpy as np
import pandas as pd
import pytest
from lightning.pytorch import Trainer

import slicewise
from datamodules import SliceDataModule
from slicewise.runs.config import load_config
from slicewise.runs.job import Job
from slicewise_core.data.phantoms import write_phantoms
from slicewise_core.features.brain import BrainFeatures
from slicewise_core.features.morphometry import RegionalTissue, extractors
from slicewise_core.specs import build
from tests.core.features.t1_heads import PD, draw, save, scan

SMALL = {"model.volume_extractor.template_scans": 3}


def manifest(path, rows):
    pd.DataFrame(rows).to_csv(path, index=False)
    return path


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    """Ten T1 slabs in two folds, lying each its own way; and a PD scan."""
    folder, rng, rows = tmp_path_factory.mktemp("heads"), np.random.default_rng(0), []
    for number in range(10):
        size = rng.uniform(0.9, 1.1) + 0.6 * (number % 2)
        pose = {"degrees": rng.uniform(-1, 1, 3) * (3, 3, 10), "shift": rng.uniform(-4, 4, 3)}
        path = save(folder / f"{number}.nii", scan(draw(ventricles=size, **pose), seed=number))
        label = ("control", "dementia")[number % 2]
        rows.append({"path": path, "label": label, "subject": f"s{number}", "fold": number // 5})
    other = save(folder / "other.nii", scan(draw(), PD))
    return rows, rows[0] | {"path": other, "subject": "other"}


@pytest.fixture(scope="module")
def fitted(cohort, tmp_path_factory):
    """The checkpoint of a plain Trainer's fit on six of the scans."""
    folder = tmp_path_factory.mktemp("fitted")
    model = build(load_config("alzheimer", settings=SMALL)["model"])
    data = SliceDataModule(
        manifest(folder / "m.csv", cohort[0][:6]), test_fraction=0, val_fraction=0
    )
    trainer = Trainer(accelerator="cpu", logger=False, enable_checkpointing=False, max_epochs=1)
    trainer.fit(model, datamodule=data)
    trainer.save_checkpoint(folder / "model.ckpt")
    return folder / "model.ckpt"


def test_each_fold_makes_a_template_of_its_own_training_scans(cohort, tmp_path, monkeypatch):
    taught, learn = [], RegionalTissue.learn

    def spy(self, slices):
        taught.append(set(slices.table["fold"]))
        learn(self, slices)

    monkeypatch.setattr(RegionalTissue, "learn", spy)
    source = manifest(tmp_path / "m.csv", cohort[0])
    settings = SMALL | {"data.val_fraction": 0, "trainer.accelerator": "cpu"}
    metrics = slicewise.crossval("alzheimer", source, out=tmp_path / "run", settings=settings)
    assert taught == [{"1"}, {"0"}]
    assert metrics["n_slices"] == 10 and metrics["accuracy"] == 1


def test_a_checkpoint_holds_the_template_and_marks_what_it_cannot_measure(
    fitted, cohort, tmp_path, monkeypatch
):
    rows, other = cohort
    source = manifest(tmp_path / "m.csv", [*rows[6:], other])
    table = slicewise.predict(fitted, source, out=tmp_path / "p.csv")
    assert table["prediction"][:4].tolist() == [row["label"] for row in rows[6:]]
    assert "no brighter than its cortex" in table["error"][4] and pd.isna(table["prediction"][4])

    monkeypatch.setattr(extractors, "find_brain", None)  # The cache serves from here on.
    source = manifest(tmp_path / "good.csv", rows[6:8])
    regional = slicewise.features(source=source, checkpoint=fitted)
    totals = slicewise.features("alzheimer", source)
    assert list(totals)[4:] == ["csf_ml", "grey_ml", "white_ml", "brain_ml", "brain_fraction"]
    pd.testing.assert_frame_equal(regional[totals.columns], totals)
    assert "grey_left_front_upper_outer_ml" in regional

    ranking = slicewise.explain(fitted, source, out=tmp_path / "why").ranking
    assert ranking["feature"][0].startswith("csf_share") and ranking["importance"][0] > 0


def served(source, **settings):
    job = Job(load_config("alzheimer", source, SMALL | settings))
    return type(job.new_model().extractor), job.data


def test_a_scan_that_fails_stops_a_fit_unless_it_is_skipped(cohort, tmp_path):
    source = manifest(tmp_path / "m.csv", [*cohort[0][:3], cohort[1]])
    with pytest.raises(slicewise.SlicewiseError, match=r"other\.nii: it lacks T1"):
        _ = served(source)[1].slices
    slices = served(source, **{"data.skip_bad": True})[1].slices
    assert len(slices) == 3 and slices.failures[0].path.endswith("other.nii")


def test_of_several_sequences_the_t1_is_taken(cohort, tmp_path):
    t1 = cohort[0][0] | {"sequence": "t1"}
    source = manifest(tmp_path / "m.csv", [t1, t1 | {"path": cohort[1]["path"], "sequence": "pd"}])
    extractor, data = served(source)
    assert extractor is RegionalTissue and data.slices.sequences == ("t1",)


def test_other_sources_are_taken_as_slices_with_a_reason(cohort, phantoms, tmp_path, caplog):
    t1, other = manifest(tmp_path / "1.csv", cohort[0]), manifest(tmp_path / "2.csv", [cohort[1]])
    pages = write_phantoms(tmp_path / "pages", subjects=1, slices=9, size=32, volumes=True)
    for source, settings, reason in [
        (phantoms, {}, ""),
        (t1, {"model.volume_extractor": None}, ""),
        (t1, {"data.read.slices": "50%"}, "picks some"),
        (other, {}, "no brighter"),
        (pages, {}, "no voxel size"),
    ]:
        caplog.clear()
        with caplog.at_level(logging.WARNING):
            extractor, data = served(source, **settings)
        assert extractor is BrainFeatures and not data.read.volumes
        assert reason in caplog.text and bool(reason) == ("Taking slices" in caplog.text)
