from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import Trainer
from PIL import Image

import slicewise
from datamodules import SliceDataModule
from slicewise_core.data.phantoms import draw_subject
from slicewise_core.errors import SlicewiseError

LINEAR = {
    "model": {
        "class_path": "lightning_modules.EstimatorHead",
        "init_args": {
            "extractor": {"class_path": "slicewise_core.features.fesae.FESAEFeatures"},
            "steps": [
                {"class_path": "sklearn.preprocessing.StandardScaler"},
                {"class_path": "sklearn.linear_model.LogisticRegression"},
            ],
        },
    }
}


@pytest.fixture(scope="module")
def heads(tmp_path_factory):
    """40 heads of 8 slices. In every second one, two slices show a tumour."""
    folder, rows = tmp_path_factory.mktemp("heads"), []
    for head in range(40):
        drawn = {
            label: draw_subject(label, 8, 48, np.random.default_rng(head))
            for label in ("normal", "tumour")
        }
        for level in range(8):
            label = "tumour" if head % 2 and level in (3, 4) else "normal"
            Image.fromarray(drawn[label][level]).save(path := folder / f"{head}_{level}.png")
            rows.append((str(path), label, f"p{head}", head))
    return pd.DataFrame(rows, columns=["path", "label", "subject", "head"])


def saved(table, path):
    table.drop(columns="head", errors="ignore").to_csv(path, index=False)
    return path


def fitted(table, folder, config=LINEAR, **settings):
    metrics = slicewise.fit(
        config, saved(table, folder / "a.csv"), out=folder / "run", settings=settings
    )
    return slicewise.load(folder / "run" / "model.ckpt"), metrics


@pytest.fixture(scope="module")
def model(heads, tmp_path_factory):
    return fitted(heads.query("head < 30"), tmp_path_factory.mktemp("verdicts"))[0]


def test_two_lesion_slices_decide(model, heads, tmp_path):
    subjects = model.predict_subjects(saved(heads.query("head >= 30"), tmp_path / "new.csv"))
    assert subjects["prediction"].tolist() == ["normal", "tumour"] * 5
    first = [Path(each).name for each in subjects["deciding_slices"][1].split("; ")[:2]]
    assert sorted(first) == ["31_3.png", "31_4.png"]


def test_unfamiliar_slices_do_not_vote(model):
    head = draw_subject("normal", 6, 48, np.random.default_rng(99))
    noise = np.random.default_rng(0).integers(0, 255, (13, 48, 48), np.uint8)
    volumes = [head, np.concatenate([head, noise[:3]]), np.concatenate([head, noise])]
    clean, some, most = model.predict_subjects(volumes).to_dict("records")
    assert some["unfamiliar_slices"] == clean["unfamiliar_slices"] + 3 and some["slices"] == 9
    assert some["prediction"] == clean["prediction"] == "normal"
    assert most["prediction"] == most["deciding_slices"] == "" and np.isnan(most["p_tumour"])


def test_study_labels_alone_teach_which_slices_show_the_lesion(heads, tmp_path):
    train = heads.query("head < 30")
    by_study = train.assign(label=np.where(train["head"] % 2, "tumour", "normal"))
    model, metrics = fitted(by_study, tmp_path)
    assert model.recipe.focal == ["tumour"] and metrics["subjects"]["accuracy"] == 1
    assert "Read the score by subject" in (tmp_path / "run" / "report.html").read_text("utf-8")
    new = heads.query("head >= 30")
    predicted = model.predict(saved(new, tmp_path / "new.csv")).set_index("path")["prediction"]
    assert (predicted[new["path"]].to_numpy() == new["label"]).mean() > 0.95


def test_heads_on_the_features_that_found_the_lesions_get_no_vote(heads, tmp_path):
    cnn = {"class_path": "slicewise_core.features.network.SmallCNN", "init_args": {"size": 32}}
    network = {"class_path": "lightning_modules.FineTune", "init_args": {"extractor": cnn}}
    members = {"linear": LINEAR["model"], "network": network}
    stack = {"model": {"class_path": "lightning_modules.Stack", "init_args": {"members": members}}}
    by_study = heads.assign(label=np.where(heads["head"] % 2, "tumour", "normal"))
    recipe = fitted(by_study, tmp_path, stack, **{"trainer.max_epochs": 4})[0].recipe
    assert recipe.focal == ["tumour"] and recipe.weights[0] == 0 < recipe.weights[1]


def test_a_named_pooling_is_kept_in_the_checkpoint(heads, tmp_path):
    model, metrics = fitted(heads, tmp_path, **{"model.pooling": "attention"})
    assert model.recipe.pooling.kind == "attention" and metrics["subjects"]["roc_auc"] == 1
    assert (metrics["subjects"]["n_left_out"], metrics["subjects"]["n_subjects"]) == (0, 8)
    scored = pd.read_csv(tmp_path / "run" / "subjects.csv").set_index("subject")
    again = model.predict_subjects(tmp_path / "a.csv").set_index("subject").loc[scored.index]
    np.testing.assert_allclose(again["p_tumour"], scored["p_tumour"], atol=1e-5)


def test_a_released_checkpoint_takes_the_mean():
    folder = Path(__file__).parents[2] / "checkpoints"
    model = slicewise.load(folder / "format-1-fesae.ckpt")
    volume = np.stack([Image.open(each) for each in sorted(folder.glob("slices/*/*.png"))])
    slices = model.predict(volume).query("not unfamiliar").filter(like="p_")
    assert len(slices) > 1
    np.testing.assert_allclose(
        model.predict_subjects(volume)[slices.columns], [slices.mean()], 1e-5
    )


@pytest.mark.parametrize("config", [LINEAR, "fesae"], ids=["linear", "fesae"])
def test_covariates_decide_where_images_cannot(heads, tmp_path, config):
    table = heads[heads["path"].str.contains("_[01].png")]
    is_old = table["head"] // 2 % 2 == 1
    table = table.assign(
        label=np.where(is_old, "dementia", "control"),
        age=(50 + 25 * is_old + table["head"] / 8).where(table["head"] != 5),
        sex=np.where(table["head"] % 3, "F", "m"),
    )
    settings = {"data.covariates": ["Age", "sex"], "trainer.max_epochs": 2}
    model, metrics = fitted(table, tmp_path, config, **settings, **{"data.test_fraction": 0.4})
    areas = {name: part["roc_auc"] for name, part in metrics["inputs"].items()}
    assert areas["images alone"] < 0.85 < min(areas["covariates alone"], metrics["roc_auc"])
    assert "Covariates alone" in (tmp_path / "run" / "report.html").read_text("utf-8")

    trainer = Trainer(logger=False, enable_progress_bar=False, devices=1)
    batches = trainer.predict(model.recipe, SliceDataModule(tmp_path / "a.csv"))
    expected = model.predict(tmp_path / "a.csv").filter(like="p_")
    np.testing.assert_allclose(torch.cat(batches), expected, atol=1e-5)
    with pytest.raises(SlicewiseError, match="no covariate 'Age'"):
        model.predict(table["path"].iloc[0])
