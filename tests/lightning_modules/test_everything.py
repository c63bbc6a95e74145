"""Models that learn from all the data: fold ensembles, and fits with no test part."""

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import Callback

import slicewise
from datamodules import SliceDataModule
from slicewise_core.evaluation.blending import fit_blend
from slicewise_core.specs import describe


class RowsSeen(Callback):
    def __init__(self):
        self.by_epoch = {}

    def on_train_batch_start(self, trainer, recipe, batch, index):
        key = recipe.stage.title, trainer.current_epoch
        self.by_epoch[key] = self.by_epoch.get(key, 0) + len(batch[1])


def test_with_no_test_part_every_member_ends_on_every_slice(make, trainer, phantoms):
    stack, seen, data = make("stack"), RowsSeen(), SliceDataModule(phantoms, test_fraction=0)
    trainer(callbacks=[seen], max_epochs=2, enable_checkpointing=False).fit(stack, datamodule=data)
    rows = {title: count for (title, _), count in seen.by_epoch.items()}
    assert rows["network"] == rows["fesae finetune"] == len(data.split.train) < 120
    assert rows["network refit"] == rows["fesae finetune refit"] == 120
    assert all(member.refitted for member in stack.listed)


def test_calibration_is_from_before_the_refit(make, trainer, phantoms):
    models = [make("network"), make("network")]
    models[1].refit = False
    for model in models:
        trainer(max_epochs=2).fit(model, datamodule=SliceDataModule(phantoms, test_fraction=0))
    assert [model.refitted for model in models] == [True, False]
    assert models[0].temperature == models[1].temperature
    assert not models[0].output.weight.equal(models[1].output.weight)


def test_a_limit_may_cut_the_refit_out(make, trainer, phantoms):
    model = make("network")
    trainer(max_steps=3).fit(model, datamodule=SliceDataModule(phantoms, test_fraction=0))
    assert model.fitted and not model.refitted


def test_crossval_keeps_its_models_with_weights_from_out_of_fold(make, phantoms, tmp_path):
    settings = {"data.folds": 2, "trainer.max_epochs": 2}
    slicewise.crossval(
        {"model": describe(make("stack"))}, phantoms, out=tmp_path, settings=settings
    )
    model, data = slicewise.load(tmp_path / "model.ckpt"), SliceDataModule(phantoms)
    whole, features = model.recipe, model.features(data.slices)
    folds = pd.read_csv(tmp_path / "split.csv")["fold"].rank(method="dense").to_numpy() - 1
    with torch.no_grad():
        shares = list(zip(whole.listed, features.chunk(2, 1), strict=True))
        votes = torch.stack([stack.votes(share) for stack, share in shares])
        logs = torch.stack([(each.probabilities(share) + 1e-3).log() for each, share in shares])
    weights = fit_blend(votes[folds.astype(int), np.arange(120)], data.labels)
    for stack in whole.listed:
        assert stack.weights.tolist() == pytest.approx(weights.tolist(), abs=1e-3)
    expected = (logs.mean(0) / whole.temperature).softmax(1)
    np.testing.assert_allclose(model.predict(phantoms).filter(like="p_"), expected, atol=1e-4)
    assert whole.operating_point["slices"]["n_groups"] == 10 and whole.pooling.subjects > 30

    scored = slicewise.evaluate(tmp_path / "model.ckpt", phantoms, out=tmp_path / "test")
    assert scored["accuracy"] is None and scored["n_seen_in_training"] == 120
    with pytest.raises(slicewise.SlicewiseError, match="several folds"):
        slicewise.fit("fesae", phantoms, out=tmp_path / "on", init_from=tmp_path / "model.ckpt")


def test_an_ensemble_is_explained_and_exported(make, phantoms, tmp_path):
    settings = {"data.folds": 2, "trainer.max_epochs": 1}
    config, checkpoint = {"model": describe(make("network"))}, tmp_path / "run/model.ckpt"
    slicewise.crossval(config, phantoms, out=checkpoint.parent, settings=settings)
    one = phantoms.parent / "tumour/tumour-000_0.png"
    expected = slicewise.predict(checkpoint, one, report=tmp_path / "pages")
    pages = "".join(each.read_text("utf-8") for each in (tmp_path / "pages").glob("*.html"))
    assert 'alt="heat map"' in pages
    slicewise.explain(checkpoint, one, out=tmp_path / "explained")
    assert (tmp_path / "explained/report.html").exists()
    slicewise.export(checkpoint, out=tmp_path / "model.onnx")
    found = slicewise.predict(tmp_path / "model.onnx", one, out=tmp_path / "onnx.csv")
    np.testing.assert_allclose(found.filter(like="p_"), expected.filter(like="p_"), atol=0.01)
